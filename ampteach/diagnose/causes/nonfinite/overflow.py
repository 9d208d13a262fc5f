"""A result that is too large for its dtype."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, at_once, explains, when_read
from ampteach.diagnose.core.loop.events import Backward, Differentiated, Operation
from ampteach.diagnose.core.loop.questions import Birth, Worsening
from ampteach.diagnose.core.operators import aten, names_of
from ampteach.diagnose.core.tape import node_calls, storage_id, stretch
from ampteach.diagnose.core.tensors import HALF, NAMES, all_finite, finite, readable
from ampteach.diagnose.experiment.rerun.witness import given_to

OVERFLOW = Kind(
    "overflow",
    heading="A value overflows",
    found_when="A result is larger than the largest number of its dtype. Also when the overflowed "
    "value is used as a divisor, which silently gives 0. In the backward pass it is a finding only "
    "if no reasonable loss scale would avoid it.",
    fix="# Make the operands smaller first (normalise, or scale them before the matmul), or:\n"
    "with torch.autocast(device.type, enabled=False):\n"
    "    result = ...  # the line above, with .float() on its inputs",
    lesson="01_floats_and_scaling",
)
_DERIVATIVE_IN_FP32 = "x = x.float()  # on this line's inputs, so that its derivative is fp32 too"
_EXP = (
    "x = x - x.amax(-1, keepdim=True)  # only if the result is divided by its sum, as in softmax\n"
    "# Otherwise that changes the result. Use logsumexp or softplus where one fits, or compute\n"
    "# x.float().exp(), which is finite for x up to 88, or x.double().exp(), for x up to 709."
)
_DIVISIONS = names_of(aten.div, aten.rsqrt, aten.reciprocal)
_USE_BF16 = {
    None: "# or use bf16 instead of fp16, as it has the range of fp32",
    "trainer": "# or TrainingArguments(..., bf16=True), not fp16: bf16 has the range of fp32",
    "lightning": '# or Trainer(..., precision="bf16-mixed"): bf16 has the range of fp32',
    "accelerate": '# or Accelerator(mixed_precision="bf16"): bf16 has the range of fp32',
}


def _lesson(call: Call) -> str | None:
    module = (call.site.module or "").lower()
    scores = call.name in ("bmm", "baddbmm") or "attention" in call.name or "softmax" in call.name
    in_transformer = "transformers" in Path((call.site.library or [""])[0]).parts
    if scores or in_transformer or "attn" in module or "attention" in module:
        return "09_attention"
    if call.phase != "backward" and (call.name == "convolution" or "batch_norm" in call.name):
        return "04_batchnorm_nan"
    return None


class Overflow(Check):
    _second_order = False  # once gradients have been built into a graph, they look like the rest
    _seeds: frozenset[int] = frozenset()  # the gradients that the loop has passed to backward()

    @at_once(Backward)
    def see_seeds(self, event: Backward) -> None:
        self._seeds = frozenset(storage_id(seed) for seed in event.seeds if readable(seed))

    @at_once(Differentiated)
    def see_gradients(self, event: Differentiated) -> None:
        self._second_order |= any(gradient.requires_grad for gradient in event.results)

    @explains(Birth)
    @explains(Worsening)
    def explain(self, birth: Birth) -> Fault | None:
        if not birth.out_of_range:
            return None
        call, result, wide = birth.call, birth.result, birth.wide
        name, limit = NAMES[result.dtype], torch.finfo(result.dtype).max
        what = "gradient" if call.phase == "backward" else "result"
        cause = f"The {what} overflows {name}, whose largest number is {limit:.5g}."
        peak = 0.0
        if wide is not None:
            lost = wide.abs() > limit if call.gone(result) else ~result.isfinite().to(wide.device)
            good = wide[wide.isfinite() & lost]
            peak = good.abs().max().item() if good.numel() else 0.0
            if good.numel() < lost.sum():
                cause += f" The same operator in {NAMES[wide.dtype]} is not finite either."
            elif peak:
                cause += (
                    f" The same operator in {NAMES[wide.dtype]} is finite and reaches "
                    f"{peak:.3g}, so the cause is the dtype's range, not an undefined operation."
                )
        fault = call.fault(OVERFLOW.name, cause, excess=peak / limit, lesson=_lesson(call))
        fault = replace(fault, may_be_precision=result.dtype == torch.float16)
        if call.phase == "backward" and not self._involves_gradient(call):
            cause = (
                f"A factor of this line's derivative overflows {name} at any loss scale, since it "
                f"is computed from the forward values alone.{cause.partition(f'{limit:.5g}.')[2]}"
            )
            fix = _DERIVATIVE_IN_FP32 if result.dtype in HALF else None
            return replace(fault, cause=cause, fix=self._fix(call, result.dtype) or fix)
        fix = self._fix(call, result.dtype)
        return replace(fault, fix=fix, scale_may_cure=call.phase == "backward")

    def _involves_gradient(self, call: Call) -> bool:
        """False only if every value behind a call in backward is known to be a forward one."""
        if call.node is None or torch.is_grad_enabled() or self._second_order:
            return True
        given = given_to(stretch(node_calls(call), call.results))
        # The first gradient of a pass, autograd's ones or the loop's own, is made before the pass.
        calls = (earlier for earlier in self.run.recent.calls if earlier.name != "ones_like")
        forward = {storage_id(t) for earlier in calls for t in earlier.results} - self._seeds
        return not given or not all(t.requires_grad or storage_id(t) in forward for t in given)

    def _fix(self, call: Call, dtype: torch.dtype) -> str | None:
        if call.name in ("exp", "expm1") and not call.site.library:
            return _EXP
        module = call.site.module
        if not (call.site.library and module and dtype == torch.float16):
            return None
        # The line is a library's, so the reader cannot edit it. A lone layer's large result would
        # overflow in the next one, so the island takes in the block around it.
        layer = call.operator.product and call.name not in ("bmm", "baddbmm") and "." in module
        block = module.rpartition(".")[0] if layer else module
        island = f"ampteach.fixes.fp32_island(model.get_submodule({block!r}))"
        return f"{island}\n{_USE_BF16[self.run.framework]}"

    @when_read(
        Operation,
        operators=lambda operator: operator.name in _DIVISIONS,
        calls=lambda call: call.phase != "backward",
        every_step=True,
    )
    def divided_by(self, operation: Operation) -> Iterator[Fault]:
        """An overflow that a finite call has turned into 0, as a home-made norm layer can."""
        call = operation.call
        divisor = call.args[1 if call.name == "div" else 0]
        fault = self.run.origin([divisor]) if all_finite([operation.peak]) else None
        # For 1 / (1 + exp(x)), 0 is the right answer.
        if not fault or fault.kind != OVERFLOW.name or fault.op in ("exp", "expm1", "cosh"):
            return
        # Clipping divides by the gradients' norm, also on a step that the scaler then skips.
        if not (fault.scale_may_cure or call.gone(divisor) or finite(divisor)):
            yield replace(fault, reached="a divisor, so that the result is silently 0")
