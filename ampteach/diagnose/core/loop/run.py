"""What a check may know of the run that is being watched."""

import enum
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault, Moment
from ampteach.diagnose.core.loop.coverage import Coverage
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.readings import Meter
from ampteach.diagnose.core.sites import Casts, Locator, Site, Writers
from ampteach.diagnose.core.tape import Tape
from ampteach.diagnose.core.tensors import HALF, is_plain, local

MOST_NOTES = 30
RECENT_CALLS, RECENT_BYTES = 256, 2**27


class Stage(enum.Enum):
    MONITORING = "readings only, which arrive late"
    TRACING = "every operator too, and readings arrive at once"
    DAMAGED = "the weights are ruined, so only their recovery is looked for"


class Run:
    """The session writes `now`, `stage`, `sampled` and the counts; checks only read them."""

    def __init__(self, full: bool = True, save_to: Path | None = None) -> None:
        self.full, self.save_to = full, save_to
        self.now = Moment()
        self.stage = Stage.TRACING if full else Stage.MONITORING
        self.traced_again_at: int | None = None  # the tick, after steps that were not traced
        self.sampled = True  # whether this step gets the slower checks
        self.attempted = self.applied = 0
        self.gradient_calls = 0  # of torch.autograd.grad
        self.at_minimum = False  # the gradients are 0, because the model has learnt its task
        self.rank: int | None = None
        self.script: str | None = None  # what follows `ampteach watch`, if that runs the loop
        self.framework: str | None = None  # "trainer", "lightning" or "accelerate"
        self.locator, self.meter, self.coverage = Locator(), Meter(), Coverage()
        self.optimizers: WeakKeyDictionary[Optimizer, OptimizerRecord] = WeakKeyDictionary()
        self.notes: dict[str, None] = {}
        self.device_type_of: Callable[[Tensor], str] = lambda tensor: tensor.device.type
        """As the script sees it, which may be on an emulated GPU."""
        # The rest is filled in only while tracing.
        self.origin: Callable[[Sequence[Tensor]], Fault | None] = lambda tensors: None
        """The fault behind the non-finite values in some tensors."""
        self.gradient_origin: Callable[[OptimizerRecord], Fault | None] = lambda optimizer: None
        """The fault behind an optimizer's non-finite gradients. It waits for the device."""
        self.has_learnt: Callable[[list[Call], Tensor], bool] = lambda calls, loss: False
        """Whether the loss of those calls is higher with untrained weights. It waits."""
        self.last_site: dict[str | None, Site] = {}  # of each module's latest forward operator
        self.writers, self.casts = Writers(), Casts()
        self.recent = Tape(RECENT_CALLS, RECENT_BYTES)  # this step's forward calls
        self.exchanged: WeakSet[UntypedStorage] = WeakSet()  # by collectives
        self.onlooker: Callable[..., None] | None = None  # follows the loss scale, at times
        self.unwritten: WeakSet[UntypedStorage] = WeakSet()  # as torch.empty has made them
        self.following: set[object] = set()  # checks that ask for every operator's call

    def note(self, gap: str) -> None:
        """Say in the report what could not be checked."""
        if len(self.notes) < MOST_NOTES:
            self.notes[gap] = None

    @property
    def trains(self) -> bool:
        return bool(self.attempted or self.now.backward_passes or self.optimizers)

    def step_number(self, when: Moment) -> int:
        """The updates attempted before then. Where nothing is trained, the passes of a model."""
        return when.step if self.trains else when.forward_passes

    def models(self) -> list[nn.Module]:
        """Those that are known and alive, without their parts."""
        return [module for module, name in list(self.locator.names.items()) if not name]

    def optimized(self) -> list[Tensor]:
        """The parameters that the optimizers hold."""
        return [p for record in self.optimizers.values() for p in record.parameters()]

    def gradients(self) -> list[Tensor]:
        """Of those, or of the models' parameters while no optimizer is known."""
        weights = self.optimized() or [p for _, p in self.named_parameters()]
        return [gradient for p in weights if (gradient := p.grad) is not None]

    def named_parameters(
        self, model: nn.Module | None = None
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Of one model, or of all that are known and alive."""
        names = self.locator.names
        for module in list(names if model is None else model.modules()):
            for key, parameter in private.own_parameters(module).items():
                if parameter is not None and module in names:
                    yield f"{names[module]}.{key}".lstrip("."), parameter

    def named_weights(self, model: nn.Module | None = None) -> list[tuple[str, Tensor]]:
        """The same, as far as this process can read them."""
        shards = ((name, local(parameter)) for name, parameter in self.named_parameters(model))
        return [(name, shard) for name, shard in shards if shard is not None]

    def name_of(self, weight: Tensor) -> str | None:
        """The name of a parameter, or of the one whose shard this is."""
        named = self.named_parameters()
        return next((n for n, p in named if weight is p or weight is private.local_shard(p)), None)

    def buffer_name(self, tensor: Tensor) -> str | None:
        """The name of the buffer that `tensor` is, or is a view of."""
        for module, prefix in list(self.locator.names.items()):
            for name, buffer in module.named_buffers(recurse=False):
                if is_plain(buffer) and buffer.untyped_storage() is tensor.untyped_storage():
                    return f"{prefix}.{name}".lstrip(".")
        return None

    def at_weight(self, site: Site, weight: Tensor) -> Site:
        """`site`, with the weight's module if the reader's line only calls a framework."""
        name = self.name_of(weight) if site.library else None
        return site if name is None else site._replace(module=name.rpartition(".")[0])

    def upcast_fix(self) -> str:
        """Code that gives the optimizer fp32 weights."""
        if any(p.dtype in HALF and not p.requires_grad for _, p in self.named_parameters()):
            return (
                "for p in model.parameters():  # before the optimizer is built\n"
                "    if p.requires_grad:  # the frozen weights can stay in 16 bits\n"
                "        p.data = p.data.float()  # and compute under autocast"
            )
        return _UPCAST.get(self.framework, _UPCAST[None])


_UPCAST = {
    None: "model.float()  # keep the weights in fp32, and compute under torch.autocast",
    "trainer": "model.float()  # before the Trainer is built; or load with dtype=torch.float32\n"
    "# Set bf16=True or fp16=True in TrainingArguments to compute in 16 bits.",
    "lightning": 'Trainer(..., precision="bf16-mixed")  # or "16-mixed"; no "-true", no .half()',
    "accelerate": "model.float()  # before accelerator.prepare\n"
    'Accelerator(mixed_precision="bf16")  # or "fp16": it computes in 16 bits by itself',
}
