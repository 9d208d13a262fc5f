"""Libraries that ask only once whether there is a GPU. They forget the answer on entry and exit."""

import sys

from ampteach.precision.redirect.patches import Patches

_REMEMBERING = ("transformers.utils.import_utils", "accelerate.utils.imports")


def install(patches: Patches) -> None:
    _forget()
    patches.callback(_forget)


def _forget() -> None:
    for name in _REMEMBERING:
        for value in list(getattr(sys.modules.get(name), "__dict__", {}).values()):
            if hasattr(type(value), "cache_clear"):
                value.cache_clear()
