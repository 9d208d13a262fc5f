"""Where a run may write outside the scratch area, and the environment that steers libraries.

Caches and devices are open. Where the working folder and a cache lie one inside the other, the
inner one decides. Experiment loggers are switched off, or sent to the run's temporary folder.
"""

import contextlib
import os
from os.path import realpath
from pathlib import Path

from ampteach.diagnose.bisect.isolation import _torch_private as private
from ampteach.diagnose.bisect.isolation.scratch import Scratch

SHARED_MEMORY = Path("/dev/shm")
_DEVICES = "null zero full *random tty* pts ptmx nvidia* dri kfd dxg accel infiniband gdrdrv"
_CACHE_VARIABLES = """
    HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_DATASETS_CACHE HF_MODULES_CACHE HF_XET_CACHE
    TRANSFORMERS_CACHE SENTENCE_TRANSFORMERS_HOME TIKTOKEN_CACHE_DIR TORCH_HOME TORCH_EXTENSIONS_DIR
    PYTORCH_KERNEL_CACHE_PATH TRITON_CACHE_DIR
"""
_IN_THE_USERS_CACHE = ["huggingface", "torch", "torch_extensions", "matplotlib"]
_ELSEWHERE = {  # where a library writes if its variable is not set
    "TRITON_HOME": "~/.triton",
    "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
    "CUPY_CACHE_DIR": "~/.cupy/kernel_cache",
    "MPLCONFIGDIR": "~/.config/matplotlib" if os.path.isdir("/proc") else "~/.matplotlib",
    "NUMBA_CACHE_DIR": None,  # beside the source
}


class Exemptions:
    """Made before the run's environment is set, since it reads the reader's."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self.environment = _quiet_environment(scratch.temporary)
        home = Path(os.path.expanduser("~"))
        general = _named("XDG_CACHE_HOME") or _made(home / ".cache")
        self.general = [Path(realpath(path)) for path in (general, home / "Library/Caches")]
        inductor = _named("TORCHINDUCTOR_CACHE_DIR") or _made(private.compiler_cache())
        self.environment["TORCHINDUCTOR_CACHE_DIR"] = str(inductor)  # or each run compiles anew
        found = [inductor, *(general / name for name in _IN_THE_USERS_CACHE)]
        found += filter(None, map(_named, _CACHE_VARIABLES.split()))
        for variable, default in _ELSEWHERE.items():
            if path := _named(variable):
                found.append(_made(path / ".triton") if variable == "TRITON_HOME" else path)
            elif default and os.path.isdir(os.path.expanduser(default)):
                found.append(Path(default).expanduser())
            else:
                self.environment[variable] = str(_made(scratch.area / "caches" / variable))
        found += [device for name in _DEVICES.split() for device in Path("/dev").glob(name)]
        found += [SHARED_MEMORY, Path("/proc"), Path(os.devnull)]
        found += filter(os.path.isfile, map(Path, ["/dev/stdout", "/dev/stderr"]))
        self.exempt = [Path(realpath(path)) for path in found if not home.is_relative_to(path)]

    def permit(self, path: Path, checkpoint: bool = False) -> bool:
        """Some programs keep their checkpoints in ~/.cache, and those are no library's cache."""
        if any(map(path.is_relative_to, [self.scratch.area, *self.scratch.allowed])):
            return True
        places = self.exempt if checkpoint else self.exempt + self.general
        if path.is_relative_to(self.scratch.folder) or self.scratch.folder.is_relative_to(path):
            places = [place for place in places if not self.scratch.folder.is_relative_to(place)]
        return any(map(path.is_relative_to, places))

    def for_the_kernel(self) -> list[Path]:
        """Landlock opens only what exists, and cannot close a folder inside an open one."""
        folder = self.scratch.folder
        places = [one for one in self.exempt + self.general if not folder.is_relative_to(one)]
        allowed = [path if path.exists() else path.parent for path in self.scratch.allowed]
        return [self.scratch.area, SHARED_MEMORY, *places, *allowed]


def _quiet_environment(temporary: Path) -> dict[str, str]:
    folders = "TMPDIR TEMP TMP WANDB_DIR COMET_OFFLINE_DIRECTORY CLEARML_CACHE_DIR TRACKIO_DIR"
    return dict.fromkeys(folders.split(), str(temporary)) | {
        "PYTHONDONTWRITEBYTECODE": "1",
        "WANDB_MODE": "disabled",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "MLFLOW_TRACKING_URI": (temporary / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
    }


def _named(variable: str) -> Path | None:
    """A relative path leads into the copy, and needs no exemption."""
    path = Path(os.path.expanduser(os.environ.get(variable, "")))
    return _made(path) if path.is_absolute() else None


def _made(folder: Path) -> Path:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder
