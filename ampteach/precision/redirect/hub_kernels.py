"""Keeps Hugging Face's `kernels` library from swapping layers for kernels compiled for CUDA.

Transformers asks it to, by default, once a model is on a GPU. It would download code that cannot
run here. Its switch is an environment variable, which it copies into its modules on import.
"""

import os
import sys

from ampteach.precision.redirect.patches import Patches

_SWITCH = "DISABLE_KERNEL_MAPPING"


def install(patches: Patches) -> None:
    patches.callback(_set_switch, os.environ.get(_SWITCH))
    _set_switch("1")


def _set_switch(value: str | None) -> None:
    if value is None:
        os.environ.pop(_SWITCH, None)
    else:
        os.environ[_SWITCH] = value
    for name, module in list(sys.modules.items()):
        if name.startswith("kernels.") and f"_{_SWITCH}" in getattr(module, "__dict__", ()):
            setattr(module, f"_{_SWITCH}", value not in (None, "0"))
