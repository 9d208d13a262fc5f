"""What the tracer asks about a non-finite value. `explains` handlers answer with a Fault.

They are asked about `Damage` in the same way.
"""

from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor, nn

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core import tensors
from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault
from ampteach.diagnose.core.operators import names_in

_GROWING = names_in("exp exp2 expm1 cosh sinh prod cumprod mul add sub sum")
# Each of these is undefined somewhere.
_PARTIAL_FUNCTIONS = names_in("""div reciprocal addcdiv sqrt rsqrt pow log log2 log10 log1p xlogy
    acos asin atanh acosh logit std var std_mean var_mean""")


@dataclass(frozen=True)
class Birth:
    """An operator has made a non-finite result from finite operands."""

    call: Call
    index: int  # of that result
    nan: bool  # and not only inf
    # Sentences for the cause, from a check that has looked into the birth without explaining it.
    remarks: list[str] = field(default_factory=list, kw_only=True)

    @property
    def result(self) -> Tensor:
        return self.call.results[self.index]

    @cached_property
    def wide(self) -> Tensor | None:
        """The same result in the next wider dtype, if the operator could be run again."""
        return self.call.replay(self.index)

    @cached_property
    def finite_when_wide(self) -> bool:
        return self.wide is not None and tensors.finite(self.wide)

    @cached_property
    def out_of_range(self) -> bool:
        """Whether the true result is merely too large, rather than undefined."""
        if self.finite_when_wide:
            return True
        call = self.call
        no_zero = call.name == "pow" and all(
            t.ne(0).all() for t in call.inputs() if not call.gone(t)
        )
        total = self.wide is None and call.name not in _PARTIAL_FUNCTIONS
        return (call.name in _GROWING or no_zero or total) and not self.nan


@dataclass(frozen=True)
class Worsening(Birth):
    """A harmless infinity, such as a mask's -inf, has become +inf or NaN."""

    earlier: Fault  # where that infinity came from

    @cached_property
    def out_of_range(self) -> bool:
        return self.finite_when_wide


@dataclass(frozen=True)
class Comeback:
    """A non-finite value of the forward pass turns up in the derivative of the same operator."""

    call: Call
    earlier: Fault


@dataclass(frozen=True)
class Passage:
    """A deliberate infinity is still in the result of an operator that reduces its tensor."""

    call: Call
    earlier: Fault


@dataclass(frozen=True)
class Arrival:
    """An operator is given a non-finite value that no watched arithmetic has made."""

    call: Call
    nan: bool
    tensor: Tensor | None  # None for a constant, or for data that becomes a tensor here

    @property
    def is_weight(self) -> bool:
        return self.tensor is not None and isinstance(private.base(self.tensor), nn.Parameter)
