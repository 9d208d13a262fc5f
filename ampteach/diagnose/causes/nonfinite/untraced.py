"""Non-finite values whose birth was not observed."""

from weakref import WeakSet

from torch import UntypedStorage
from torch.autograd.function import BackwardCFunction

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Damage, Fault, Kind
from ampteach.diagnose.core.loop.check import Check, at_once, explains
from ampteach.diagnose.core.loop.events import Backward, BackwardDone, Event, Forward, Output
from ampteach.diagnose.core.loop.questions import Arrival, Birth
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.tensors import hides_non_finite

UNTRACED = Kind(
    "untraced",
    heading="A non-finite value of unknown origin",
    found_when="A non-finite value did damage, but it first appeared on another rank or in code "
    "that was not observed.",
    fix="with ampteach.watch(model, optimizer, level='full'):  # on every rank, from a checkpoint\n"
    "# With save_to=FOLDER, or --save-to, the light level keeps the step to run again.",
    lesson="07_your_own_model",
    fix_under={
        "trainer": "with ampteach.watch(level='full'):\n"
        "    trainer.train(resume_from_checkpoint=True)",
        "lightning": "with ampteach.watch(level='full'):\n"
        "    trainer.fit(model, ckpt_path=last_good_checkpoint)",
    },
)
_LOOK_INSIDE = "# Call the unfused version of it inside ampteach.watch(), to find the operator."


class Untraced(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._in_backward = False  # FSDP moves gradients outside any autograd node
        self._outputs: WeakSet[UntypedStorage] = WeakSet()  # of passes that were not traced

    @at_once(Backward)
    @at_once(BackwardDone)
    @at_once(Forward)
    def keep_track(self, event: Event) -> None:
        self._in_backward = isinstance(event, Backward)

    @at_once(Output)
    def note_outputs(self, event: Output) -> None:
        if self.run.stage is not Stage.TRACING:
            self._outputs.update(tensor.untyped_storage() for tensor in event.tensors)

    @explains(Arrival)
    def from_an_earlier_step(self, arrival: Arrival) -> Fault | None:
        """A hidden state or a cache, from before the tracing began. Bad data will come again."""
        tensor, call = arrival.tensor, arrival.call
        if tensor is None or arrival.is_weight:
            return None
        if call.when.tick != self.run.traced_again_at and (
            tensor.untyped_storage() not in self._outputs
        ):
            return None
        cause = (
            "A non-finite value is already in a tensor that this line uses. It may have been "
            "computed in an earlier step, whose operators were not observed."
        )
        return call.fault(UNTRACED.name, cause, on_purpose=not arrival.nan)

    @explains(Birth)
    def inside_an_opaque_call(self, birth: Birth) -> Fault | None:
        if not birth.call.operator.opaque:
            return None
        cause = "This call has made a non-finite value. What it does inside was not observed."
        backward = birth.call.phase == "backward"
        return birth.call.fault(UNTRACED.name, cause, fix=_LOOK_INSIDE, scale_may_cure=backward)

    @explains(Birth)
    def out_of_an_unread_tensor(self, birth: Birth) -> Fault | None:
        call = birth.call
        if not any(map(hides_non_finite, call.operands())):
            return None
        return _from_unread(call)

    @explains(Arrival)
    def from_elsewhere(self, arrival: Arrival) -> Fault | None:
        call = arrival.call
        if call.phase == "backward" or (self._in_backward and call.node is None):
            cause = "A non-finite gradient arrived from another rank or from unobserved code."
            return call.fault(UNTRACED.name, cause, phase="backward", scale_may_cure=True)
        if arrival.tensor is not None and private.base(arrival.tensor).is_complex():
            return _from_unread(call)
        if arrival.is_weight and self.run.applied:
            cause = (
                "A weight that this line uses is non-finite, and no update that was watched made "
                "it so. It was gathered from another rank, loaded, or written by unobserved code."
            )
            return call.fault(UNTRACED.name, cause, on_purpose=not arrival.nan)
        if arrival.tensor is not None and arrival.tensor.untyped_storage() in self.run.exchanged:
            cause = "A non-finite value is in a tensor that has been exchanged with other ranks."
            return call.fault(UNTRACED.name, cause, on_purpose=not arrival.nan)
        maker = None if arrival.tensor is None else private.base(arrival.tensor).grad_fn
        if isinstance(maker, BackwardCFunction):
            name = maker.name().removesuffix("Backward")
            cause = f"A non-finite value has come out of {name}, whose inside was not observed."
            return call.fault(UNTRACED.name, cause, fix=_LOOK_INSIDE, on_purpose=not arrival.nan)
        return None

    @explains(Damage)
    def without_origin(self, damage: Damage) -> Fault | None:
        if damage.origin:
            return None
        cause = (
            f"A non-finite value reached {damage.reached}. The place where it first appeared was "
            "not observed."
        )
        return Fault(UNTRACED.name, damage.when, damage.phase, damage.site, cause)


def _from_unread(call: Call) -> Fault:
    cause = (
        "A non-finite value has come out of a complex, sparse, nested, 8-bit or distributed "
        "tensor. Operators on such tensors are not checked, so the place where it first appeared "
        "was not observed."
    )
    fix = "assert x.isfinite().all()  # after each earlier line that computes such a tensor"
    return call.fault(UNTRACED.name, cause, fix=fix, scale_may_cure=call.phase == "backward")
