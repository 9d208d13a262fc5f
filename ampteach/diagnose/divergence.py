"""Tell a run that diverges from one that merely overflows."""

from collections import deque
from dataclasses import replace

from ampteach.diagnose.ledger import Fault
from ampteach.diagnose.sites import Site


class Divergence:
    """Whether updates that were themselves finite have blown the loss or the weights up."""

    def __init__(self) -> None:
        self._starts: dict[Site, list[float]] = {}  # the first losses of each backward() line
        self._losses = (0.0, 0.0)  # at the start, and now
        self._steps_high = 0
        self._norms: deque[list[float]] = deque(maxlen=6)
        self._began_at_zero: set[int] = set()
        self._update: Fault | None = None  # the last one before the loss rose

    def see_loss(self, site: Site, loss: float) -> None:
        start = self._starts.setdefault(site, [])
        if not start or (len(start) < 5 and abs(loss) < 10 * max(start)):
            start.append(abs(loss))
        self._losses = max(*start, 0.1), abs(loss)
        self._steps_high = self._steps_high + 1 if self._rise > 1000 < abs(loss) else 0

    @property
    def _rise(self) -> float:
        return self._losses[1] / (self._losses[0] or 1)

    def see_weights(self, norms: list[float], step: int, site: Site, name: str) -> None:
        if not self._norms or len(norms) != len(self._norms[0]):
            self._norms.clear()
            self._began_at_zero = {i for i, norm in enumerate(norms) if norm < 1e-3}
        self._norms.append(norms)
        if self._update is None or self._rise < 10:
            self._update = Fault("divergence", step, "optimizer", site, "", f"{name}.step")

    def _growth(self) -> float:
        if len(self._norms) < 2:
            return 1
        pairs = enumerate(zip(self._norms[0], self._norms[-1], strict=True))
        return max((b / a for i, (a, b) in pairs if a and i not in self._began_at_zero), default=1)

    def verdict(self, overflowed: bool) -> Fault | None:
        """Less evidence is needed once something has overflowed."""
        rose = self._rise > 10
        if self._update is None or not (rose or overflowed):
            return None
        grew = (growth := self._growth()) > 3
        if not ((rose or grew) if overflowed else (grew or self._steps_high >= 3)):
            return None
        evidence = [
            f"the loss rose from {self._losses[0]:.3g} to {self._losses[1]:.3g} in size"
        ] * rose
        evidence += [f"a weight matrix grew {growth:.3g} times within five updates"] * grew
        cause = (
            f"The updates overshoot: {', and '.join(evidence)}. Their gradients were finite, so "
            "expect the same in fp32. The learning rate is too high for this loss, or a term of "
            "the loss has no bound."
        )
        return replace(self._update, cause=cause)
