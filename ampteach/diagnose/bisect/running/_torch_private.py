"""Every private torch interface that this folder uses."""

import torch
from torch import nn

from ampteach.diagnose.core._torch_private import MODULE_CALL, current_node, found_infs, scale_of
from ampteach.diagnose.experiment._torch_private import BACKWARD_PASS, modes_off

__all__ = ["BACKWARD_PASS", "MODULE_CALL", "current_node", "found_infs", "modes_off", "scale_of"]

MODULE_CAST = nn.Module._apply.__code__  # what `to`, `half` and `bfloat16` call for each module
MODULE_TO = nn.Module.to.__code__


def import_what_every_run_needs() -> None:
    """Any optimizer imports the compiler, which takes seconds."""
    import torch._dynamo  # noqa: F401


def is_half_autocast(autocast: torch.autocast) -> bool:
    return bool(autocast._enabled) and autocast.fast_dtype != torch.float32
