"""`ampteach watch`: run a script or a module as Python would, under `watch`."""

import os
import shlex
import sys
import traceback
from dataclasses import replace
from pathlib import Path

from ampteach.diagnose import program
from ampteach.diagnose.report import Report
from ampteach.diagnose.watch.outlet import Outlet, say
from ampteach.diagnose.watch.session import FaultFound
from ampteach.diagnose.watch.watcher import Options, Watcher
from ampteach.errors import UsageError


def watch_script(
    target: str, arguments: list[str], options: Options, json: Path | None, module: bool = False
) -> int:
    """Print the report however the script ends, and return the script's exit code."""
    if module:
        program.check_module(target)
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
            program.run_program(target, arguments, module)
    except FaultFound:
        return 1
    except SystemExit as error:
        if isinstance(error.code, int | None):
            return error.code or 0
        say(str(error.code), sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, program.__file__):
            frames = frames.tb_next
        say("".join(traceback.format_exception(type(error), error, frames)).rstrip(), sys.stderr)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0
