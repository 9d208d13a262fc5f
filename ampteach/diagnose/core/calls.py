"""One call of an operator, as `watch` or `compare` saw it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ampteach.diagnose.core.faults import Fault, Moment
from ampteach.diagnose.core.operators import Operator
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.core.tensors import (
    HALF,
    describe,
    describe_type,
    flatten,
    has_memory,
    holds_numbers,
    map_nested,
    readable,
    tensors_in,
    widened,
)

SHOWN_OPERANDS = 4
NO_NODE = -100  # the number of a call that belongs to no autograd node


@dataclass(slots=True, eq=False)
class Call:
    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    returned: Any
    site: Site
    phase: str = "forward"  # or input, or backward
    node: Any = None  # the running autograd node, if any
    results: list[Tensor] = field(default_factory=list)  # those that `watch` checks
    number: int = NO_NODE  # the number of this call's autograd node, or of the running one
    when: Moment = field(default_factory=Moment)
    written_since: Callable[[Tensor], bool] | None = None  # set if the call is read late
    previous: "Call | None" = None  # in backward, the last call of the same autograd node
    size: int = 0  # in bytes, of what it keeps alive on a tape

    @property
    def name(self) -> str:
        return self.operator.name

    @property
    def node_name(self) -> str | None:
        """In backward, that of the autograd node."""
        return self.node.name() if self.node and self.phase == "backward" else None

    @property
    def label(self) -> str | None:
        """The operator's name in a report."""
        return self.node_name or {"_to_copy": "cast", "lift_fresh": None}.get(self.name, self.name)

    def arguments(self) -> list[Tensor]:
        """All the tensors that it was given, with indices and masks."""
        return list(filter(holds_numbers, tensors_in([self.args, list(self.kwargs.values())])))

    def outputs(self) -> list[Tensor]:
        """All the tensors that it has made or written."""
        if self.operator.mutable:
            return list(filter(holds_numbers, self.operator.written(self.args, self.kwargs)))
        return list(filter(holds_numbers, tensors_in(self.returned)))

    def operands(self) -> list[Any]:
        given = [value for key, value in self.kwargs.items() if key != "out"]
        return list(flatten([*self.args, *given]))

    def statistics(self) -> list[Tensor]:
        """The running statistics that a training BatchNorm writes, though its schema is silent."""
        if self.name.endswith("batch_norm") and len(self.args) > 5 and self.args[5] is True:
            return list(filter(readable, self.args[3:5]))
        return []

    def inputs(self) -> list[Tensor]:
        """The floating-point tensors that it has computed from."""
        written = self.statistics()
        return [v for v in self.operands() if readable(v) and not any(v is w for w in written)]

    def gone(self, tensor: Tensor) -> bool:
        """Whether a tensor has been freed or written to since the call. Then do not read it."""
        return not has_memory(tensor) or bool(self.written_since and self.written_since(tensor))

    def overwritten(self, tensor: Tensor) -> bool:
        """Whether an input no longer holds what the operator was given."""
        return self.gone(tensor) or (
            self.operator.mutable and any(tensor.data_ptr() == r.data_ptr() for r in self.results)
        )

    def numbers(self) -> list[float]:
        """The constants among the operands, whether given as numbers or as 0-d tensors."""
        plain = [
            v for v in self.operands() if isinstance(v, float | int) and not isinstance(v, bool)
        ]
        scalars = [t for t in self.inputs() if t.ndim == 0 and not t.requires_grad]
        return plain + [t.item() for t in scalars if not self.gone(t)]

    def fault(self, kind: str, cause: str, **more: Any) -> Fault:
        shown = [v for v in self.operands() if isinstance(v, Tensor | float)][:SHOWN_OPERANDS]
        details: dict[str, Any] = {
            "when": self.when,
            "phase": self.phase,
            "op": self.label,
            "operands": [
                describe_type(v) if readable(v) and self.overwritten(v) else describe(v)
                for v in shown
            ],
            "node": self.number,
        }
        return Fault(kind, site=self.site, cause=cause, **(details | more))

    def replay(self, index: int = 0) -> Tensor | None:
        """A result again, computed on copies in the next wider dtype. None if impossible."""
        operator = self.operator
        if operator.mutable or operator.opaque or any(map(self.overwritten, self.inputs())):
            return None
        result = self.results[index]
        wide = torch.float32 if result.dtype in HALF else torch.float64
        on_cpu = wide == torch.float64 and result.is_mps

        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value.is_floating_point:
                return wide
            if isinstance(value, torch.Generator):  # drawing from it would change the run
                return None
            if readable(value):
                return widened(value, wide)
            if on_cpu and isinstance(value, Tensor | torch.device):
                return value.cpu() if isinstance(value, Tensor) else torch.device("cpu")
            return value

        gpus = [] if result.is_cpu or on_cpu else [result.device]
        try:
            with torch.random.fork_rng(gpus, device_type=result.device.type):
                args, kwargs = map_nested((self.args, self.kwargs), widen)
                again = self.operator.op(*args, **kwargs)
            return self.operator.results(self.args, again)[index]
        except (RuntimeError, IndexError, TypeError):
            return None
