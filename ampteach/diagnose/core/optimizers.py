"""What a watch remembers of an optimizer, without keeping it alive."""

import weakref
from typing import Any

from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from ampteach.diagnose.core.tensors import all_local


class OptimizerRecord:
    """Checks key their own memory by this, in a WeakKeyDictionary. Tensors are local shards."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.name = type(optimizer).__name__
        self.live = weakref.ref(optimizer)  # call it for the optimizer, or None if that is gone
        self.is_stock = type(optimizer).step.__module__.startswith("torch.")
        self.attempted = 0
        self.applied = 0  # lags while readings are on their way
        self.never_finite: set[int] = set()  # positions of weights that held, say, -inf all along

    def groups(self) -> list[dict[str, Any]]:
        optimizer = self.live()
        return [] if optimizer is None else optimizer.param_groups

    def parameters(self) -> list[Tensor]:
        """As the optimizer has them, so that they can be told by their identity."""
        return [p for group in self.groups() for p in group["params"]]

    def weights(self) -> list[Tensor]:
        return all_local(self.parameters())

    def first_storage(self) -> UntypedStorage | None:
        """It tells a later optimizer of the same weights. A weak reference to a weight would not
        do, since torch refuses to swap a parameter that has one."""
        return next((weight.untyped_storage() for weight in self.weights()), None)

    def gradients(self) -> list[Tensor]:
        return all_local([g for p in self.parameters() if (g := p.grad) is not None])

    def state(self) -> list[Tensor]:
        return state_tensors(getattr(self.live(), "state", {}))


def state_tensors(state: dict[Any, Any]) -> list[Tensor]:
    parts = (part for part in state.values() if isinstance(part, dict))
    return all_local(value for part in parts for key, value in part.items() if key != "step")
