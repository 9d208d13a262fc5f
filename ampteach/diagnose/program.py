"""Run a script or a module in this process, as `python` would."""

import builtins
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import CodeType, ModuleType

from ampteach.errors import UsageError

_replaced_mains: list[ModuleType] = []  # kept, since their code is still running


def run_program(
    target: str,
    arguments: list[str],
    module: bool,
    edit: Callable[[CodeType], CodeType] = lambda code: code,
) -> None:
    sys.argv = [target, *arguments]
    main = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    code = _load_module(target, main) if module else _load_script(target, main)
    # It stays __main__: atexit handlers and threads may still pickle its classes.
    _replaced_mains.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    exec(edit(code), vars(main))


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


def check_module(name: str) -> None:
    """As far as that is possible without running any of it."""
    package = name.partition(".")[0]
    here = PathFinder.find_spec(package, [os.getcwd()]) if package else None
    if not package or (here or importlib.util.find_spec(package)) is None:
        raise UsageError(f"no module {name}; name one that `python -m` can run")


def _load_module(name: str, main: ModuleType) -> CodeType:
    sys.path.insert(0, os.getcwd())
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
