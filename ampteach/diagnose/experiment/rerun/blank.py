"""Tell a model that has learnt its task from a dead one, when both have a gradient of 0.

The operators that led to the loss are run again, with 0 in place of everything that is trained. A
model that has learnt something does better than that blank one. Behind a dead activation, an empty
mask or a factor of 0, the weights make no difference. A ranking loss without a margin is 0 for the
blank model too, so a loss of exactly 0 is also compared with those of random weights.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.experiment.rerun.shadows import Shadows
from ampteach.diagnose.experiment.rerun.witness import given_to, in_fp32, repeatable
from ampteach.fixes.fp32.nested import widen

MARGIN = 1e-3  # of the loss: far more than two runs in fp32 differ by
DRAWS = 8  # of random weights; one alone may rank the examples rightly by chance


def beats_blank_model(calls: list[Call], loss: Tensor) -> bool:
    """`calls` is the stretch that has made `loss`."""
    # Targets and detached terms stay as they are.
    calls = repeatable([c for c in calls if any(t.requires_grad for t in c.outputs())], loss)
    trained = in_fp32(calls, loss, Shadows()).item()

    def beats(make: Callable[[Tensor], Tensor]) -> bool:
        untrained = Shadows()
        for tensor in given_to(calls):
            if tensor.requires_grad:
                untrained.set(tensor, make(widen(tensor)))
        return in_fp32(calls, loss, untrained).item() > trained + MARGIN * abs(trained)

    generator = torch.Generator().manual_seed(0)  # the loop's random state stays as it is

    def random_like(tensor: Tensor) -> Tensor:
        return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor)

    return beats(torch.zeros_like) or (trained == 0 and any(map(beats, [random_like] * DRAWS)))
