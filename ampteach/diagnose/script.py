"""`ampteach watch`: run a script or a module as Python would, under `watch`."""

import builtins
import importlib.util
import os
import pkgutil
import shlex
import sys
import traceback
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType

from ampteach.diagnose.outlet import Outlet, say
from ampteach.diagnose.report import Report
from ampteach.diagnose.session import FaultFound
from ampteach.diagnose.watcher import Options, Watcher
from ampteach.errors import UsageError

_replaced_mains: list[ModuleType] = []  # kept, since their code is still running


def watch_script(
    target: str, arguments: list[str], options: Options, json: Path | None, module: bool = False
) -> int:
    """Print the report however the script ends, and return the script's exit code."""
    if module:
        sys.path.insert(0, os.getcwd())
        _check_module(target)
    stdout, outlet = sys.stdout, Outlet(echo=True, json=json and json.absolute())
    processes = _join_torchrun(outlet)
    rank = int(os.environ["RANK"]) if processes > 1 else None
    # The arguments stay out of the report, as they may hold a token.
    words = ["--emulate-cuda"] * options.emulate_cuda + ["-m"] * module + [target]
    script = shlex.join(words) + " ARGS  # your script's own arguments" * bool(arguments)
    own_options = replace(options, fail=False, script=script)  # the merged report decides
    watcher, process = Watcher([], [], own_options, outlet=outlet, rank=rank), os.getpid()
    with options.emulation():
        code = _run(watcher, target, arguments, module)
    if os.getpid() != process:  # the script has forked, and this is the child
        return code

    report = watcher.report()
    try:
        reports = outlet.publish(report)
    except UsageError:
        say(f"\n{report}", stdout)
        raise
    last = len(reports) >= processes and not any(one.running for one in reports)
    if last or code:  # after a failure torchrun ends the other ranks, so none would be the last
        merged = Report.merge(reports)
        say(f"\n{merged}", stdout)
        outlet.finish(merged)
    if last:
        outlet.remove_folder()
    gated = last and (options.fail or options.stop)
    return code or int(gated and any(one.findings for one in reports))


def _join_torchrun(outlet: Outlet) -> int:
    """Returns how many ranks will merge their reports: those that one torchrun has started."""
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # in a folder for this rank and attempt
    if processes == 1 or not error_file:
        return 1
    outlet.folder = Path(error_file).absolute().parent.parent / "ampteach"
    outlet.folder.mkdir(exist_ok=True)
    outlet.first_rank = int(os.environ["RANK"]) - int(os.environ["LOCAL_RANK"])
    return processes


def _run(watcher: Watcher, target: str, arguments: list[str], module: bool) -> int:
    try:
        with watcher:
            sys.argv = [target, *arguments]
            main = ModuleType("__main__")
            vars(main)["__builtins__"] = builtins
            code = _load_module(target, main) if module else _load_script(target, main)
            # It stays __main__: atexit handlers and threads may still pickle its classes.
            _replaced_mains.append(sys.modules["__main__"])
            sys.modules["__main__"] = main
            exec(code, vars(main))
    except FaultFound:
        return 1
    except SystemExit as error:
        if isinstance(error.code, int | None):
            return error.code or 0
        say(str(error.code), sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        say("".join(traceback.format_exception(type(error), error, frames)).rstrip(), sys.stderr)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _load_script(path: str, main: ModuleType) -> CodeType:
    file = os.path.abspath(path)
    archive = pkgutil.get_importer(file)
    if archive and (spec := archive.find_spec("__main__")):  # a zip application
        sys.path.insert(0, file)
        return _load_spec(spec, main)
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    main.__file__ = file
    with open(file, "rb") as stream:
        compiled = pkgutil.read_code(stream)
    return compiled or compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)


def _check_module(name: str) -> None:
    """As far as that is possible without running any of it."""
    package = name.partition(".")[0]
    if not package or importlib.util.find_spec(package) is None:
        raise UsageError(f"no module {name}; name one that `python -m` can run")


def _load_module(name: str, main: ModuleType) -> CodeType:
    spec = importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        name = f"{name}.__main__"
        spec = importlib.util.find_spec(name)
    if spec is None:
        raise SystemExit(f"ampteach: no module {name}; name one that `python -m` can run")
    sys.argv[0] = spec.origin or name
    return _load_spec(spec, main)


def _load_spec(spec: ModuleSpec, main: ModuleType) -> CodeType:
    main.__spec__, main.__loader__, main.__package__ = spec, spec.loader, spec.parent
    main.__file__ = spec.origin
    return spec.loader.get_code(spec.name)  # type: ignore[union-attr]
