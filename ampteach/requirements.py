"""The oldest torch that works. `pip install --no-deps` does not check it, so each entry does."""

import re

OLDEST_TORCH = (2, 10)
_NEEDED = "ampteach needs torch {}.{} or newer".format(*OLDEST_TORCH)


class UnsuitableTorchError(ImportError):
    """torch is missing or too old."""


def require_torch() -> None:
    """Import torch and check its version."""
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise UnsuitableTorchError(
            f"{_NEEDED}, and this Python has no torch; install one from https://pytorch.org"
        ) from None
    _check(torch.__version__)


def require_installed_torch() -> None:
    """The same check, without the seconds that importing torch takes."""
    from importlib import metadata

    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:  # a torch on PYTHONPATH has no metadata
        require_torch()
    else:
        _check(version)


def _check(version: str) -> None:
    # Only two numbers count: a build such as 2.10.0a0+git1234 is a 2.10.
    release = re.match(r"(\d+)\.(\d+)", version)
    if release and (int(release[1]), int(release[2])) < OLDEST_TORCH:
        raise UnsuitableTorchError(
            f"{_NEEDED}, and this is torch {version}; upgrade torch, or install ampteach in an "
            "environment of its own"
        )
