"""A finite result that is far from fp32's, since one operator multiplies a rounding."""

from collections.abc import Iterator

from torch import Tensor, nn

from ampteach.diagnose.core.faults import Fault, Kind, Moment
from ampteach.diagnose.core.loop.check import Check, at_once
from ampteach.diagnose.core.loop.events import Backward, Computed, Forward, Output
from ampteach.diagnose.core.loop.run import RECENT_BYTES, RECENT_CALLS, Run, Stage
from ampteach.diagnose.core.operators import PRODUCTS
from ampteach.diagnose.core.precedence import OF_ONE_ROUNDING
from ampteach.diagnose.core.tape import stretch
from ampteach.diagnose.core.tensors import HALF
from ampteach.diagnose.experiment.distance import GROSS, percent, relative_error
from ampteach.diagnose.experiment.rerun import causes
from ampteach.diagnose.experiment.rerun.witness import Testimony, in_fp32, repeatable, testify

CANCELLATION = Kind(
    "cancellation",
    heading="Catastrophic cancellation amplifies rounding errors",
    found_when="Nearly equal numbers are subtracted, and the result is non-finite or differs from "
    "the fp32 reference by more than 12%.",
    fix=causes.IN_FP32,
    lesson="07_your_own_model",
)
AMPLIFIED_ROUNDING = Kind(
    "amplified_rounding",
    heading="Rounding errors are amplified",
    found_when="The error grows, but by none of the other mechanisms in this table. Only "
    "`compare` reports it.",
    fix=causes.IN_FP32,
    lesson="08_bf16",
)
DIFFERENT_PATH = Kind(
    "different_path",
    heading="The 16-bit run takes a different path from the fp32 run",
    found_when="A decision, such as an argmax, comes out differently in 16 bits, or the code "
    "depends on the dtype. Only `compare` reports it.",
    fix=causes.IN_FP32,
    lesson="07_your_own_model",
)
LARGE = 0.125  # twice what one module may lose in bf16
SHARP = 10  # the least factor by which one operator must multiply the error
REST = 20  # steps between two that are run again; a sampled step must come too
PASSES = 2  # of a model, in each such step


class Cancellation(Check):
    """Runs the forward pass again in fp32, in pieces that the recent calls can hold."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._due = self._passes_left = 0
        self._active = False
        self._products = self._bytes = 0  # since the last piece

    @at_once(Forward)
    def start(self, event: Forward) -> None:
        position = event.when.step if self.run.optimizers else event.when.forward_passes
        traced = event.sampled and self.run.stage is Stage.TRACING
        if traced and position >= self._due:
            self._due, self._passes_left = position + REST, PASSES
        elif position != self._due - REST:
            self._passes_left = 0
        self._active = traced and self._passes_left > 0
        self._passes_left -= self._active
        self._products = self._bytes = 0

    @at_once(Computed, operators=lambda operator: operator.name in PRODUCTS)
    def piece(self, computed: Computed) -> Iterator[Fault]:
        call = computed.call
        if self._active and call.results and call.phase != "backward":
            self._products, self._bytes = self._products + 1, self._bytes + call.size
            # A product stands for about eight calls, and for four times its own bytes.
            if 8 * self._products > RECENT_CALLS or 4 * self._bytes > RECENT_BYTES:
                self._products = self._bytes = 0
                yield from self._judge(call.results[0], call.when, "a layer's result")

    @at_once(Output)
    def output(self, event: Output) -> Iterator[Fault]:
        for tensor in [t for t in event.tensors if t.numel() > 1][:1] if self._active else ():
            yield from self._judge(tensor, event.when, "the model's output")

    @at_once(Backward)
    def loss(self, event: Backward) -> Iterator[Fault]:
        if self._active and event.single:
            yield from self._judge(event.losses[0], event.when, "the loss")
        self._active = False
        self.run.recent.trim()

    def _judge(self, target: Tensor, when: Moment, what: str) -> Iterator[Fault]:
        calls = list(self.run.recent.calls)
        if what == "the loss":  # the model has been judged already
            inside = [n for n, call in enumerate(calls) if call.site.module is not None]
            calls = calls[inside[-1] + 1 if inside else 0 :]
        found = repeatable(stretch(calls, [target]), target)
        if not any(t.dtype in HALF for call in found for t in call.outputs()):
            if what == "the model's output" and not self.run.trains:
                self._due = 0  # a pass in fp32, such as a reference, earns no rest
            return
        if not LARGE < relative_error(target, in_fp32(found, target)) < float("inf"):
            return
        testimony = testify(found, target)
        if testimony is None or not _is_sharp(testimony):
            return
        words = causes.explain(testimony)
        if words.kind in OF_ONE_ROUNDING:  # other checks judge the rest
            cause = (
                f"{words.cause} Without that change, {what} differs from the fp32 reference by "
                f"{percent(testimony.error)}."
            )
            op = causes.operator_name(words.parted)
            site = words.blamed.site
            yield Fault(words.kind, when, "forward", site, cause, op, words.operands, words.fix)


def _is_sharp(testimony: Testimony) -> bool:
    """Whether one operator is to blame, rather than a model that is sensitive throughout."""
    parting, cure = testimony.parting, testimony.cure
    if parting is None or parting.call not in cure or parting.result.numel() == 1:
        return False
    weighted = any(isinstance(t, nn.Parameter) for call in cure for t in call.arguments())
    enough = testimony.error > (GROSS if weighted else LARGE)
    ordinary = parting.inherited < LARGE / 4
    return enough and ordinary and parting.error > max(SHARP * parting.inherited, LARGE / 2)
