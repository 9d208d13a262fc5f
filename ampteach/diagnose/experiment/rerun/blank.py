"""Tell a model that has learnt its task from a dead one, when both have a gradient of 0.

The operators that led to the loss are run again, with 0 in place of everything that is trained. A
model that has learnt something does better than that blank one. Behind a dead activation, an empty
mask or a factor of 0, the weights make no difference.
"""

import torch
from torch import Tensor

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.experiment.rerun.shadows import Shadows
from ampteach.diagnose.experiment.rerun.witness import given_to, in_fp32, repeatable
from ampteach.fixes.fp32.nested import widen

MARGIN = 1e-3  # of the loss: far more than two runs in fp32 differ by


def beats_blank_model(calls: list[Call], loss: Tensor) -> bool:
    """`calls` is the stretch that has made `loss`."""
    # Targets and detached terms stay as they are.
    calls = repeatable([c for c in calls if any(t.requires_grad for t in c.outputs())], loss)
    blank = Shadows()
    for tensor in given_to(calls):
        if tensor.requires_grad:
            blank.set(tensor, torch.zeros_like(widen(tensor)))
    trained, untrained = (in_fp32(calls, loss, shadows).item() for shadows in (Shadows(), blank))
    return untrained > trained + MARGIN * abs(trained)
