"""What a watch remembers of an optimizer, without keeping it alive."""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from ampteach.diagnose.core.tensors import all_local

NEAR_PEAK = 0.5  # of the highest learning rate


@dataclass
class Rates:
    """The course of an optimizer's highest learning rate, up to the step that is being judged."""

    latest: float = 0.0
    peak: float = 0.0
    base: float = 0.0  # that a scheduler was given
    held: int = 0  # steps at the latest rate
    longest_stair: int = 0  # steps at one rate, from which it has then risen
    has_fallen: bool = False
    resumed: bool = False  # the optimizer or its scheduler was under way before the watch
    highest_setting: float = 0.0  # that either of them was given

    def see(self, rate: float, groups: list[dict[str, Any]]) -> None:
        if rate > self.latest:
            self.longest_stair = max(self.longest_stair, self.held)
        self.has_fallen |= rate < self.latest
        self.held = self.held + 1 if rate == self.latest else 1
        self.latest, self.peak = rate, max(rate, self.peak)
        self.base = max(_settings(groups, "initial_lr"), default=self.base)
        self.highest_setting = max(self.highest_setting, self.base, *_settings(groups, "max_lr"))

    @property
    def has_changed(self) -> bool:
        return self.has_fallen or self.longest_stair > 0

    @property
    def peak_unseen(self) -> bool:
        """It may still be warming up, or the run may have been resumed late in its schedule."""
        if self.resumed and self.peak < NEAR_PEAK * self.highest_setting:
            return True
        on_a_stair = self.held <= 2 * self.longest_stair
        return not self.has_fallen and (on_a_stair or self.peak < NEAR_PEAK * self.base)


def _settings(groups: list[dict[str, Any]], key: str) -> list[float]:
    return [lr for group in groups if isinstance(lr := group.get(key), int | float)]


class OptimizerRecord:
    """Checks key their own memory by this, in a WeakKeyDictionary. Tensors are local shards."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.name = type(optimizer).__name__
        self.live = weakref.ref(optimizer)  # call it for the optimizer, or None if that is gone
        self.is_stock = type(optimizer).step.__module__.startswith("torch.")
        self.attempted = 0
        self.applied = 0  # lags while readings are on their way
        defaults = [getattr(optimizer, "defaults", {})]
        self.rates = Rates(highest_setting=max(_settings(defaults, "lr"), default=0.0))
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
