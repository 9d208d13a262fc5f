"""Every private torch interface that this folder uses."""

import torch
from torch import nn

from ampteach.diagnose.core import _torch_private as core
from ampteach.diagnose.experiment import _torch_private as experiment

MODULE_CALL, current_node, found_infs = core.MODULE_CALL, core.current_node, core.found_infs
inside_functorch, scale_of, unobserved = core.inside_functorch, core.scale_of, core.unobserved
BACKWARD_PASS, modes_off = experiment.BACKWARD_PASS, experiment.modes_off
MODULE_CAST = nn.Module._apply.__code__  # what `to`, `half` and `bfloat16` call for each module
MODULE_TO = nn.Module.to.__code__


def import_what_every_run_needs() -> None:
    """Any optimizer imports the compiler, which takes seconds."""
    import torch._dynamo  # noqa: F401


def is_half_autocast(autocast: torch.autocast) -> bool:
    enabled = getattr(autocast, experiment.AUTOCAST_ENABLED)
    return bool(enabled) and getattr(autocast, experiment.AUTOCAST_DTYPE) != torch.float32
