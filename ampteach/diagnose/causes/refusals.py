"""The exceptions that torch raises about mixed precision, each with its reason and its fix."""

import re
from collections.abc import Iterator
from dataclasses import replace
from traceback import walk_tb
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, at_once
from ampteach.diagnose.core.loop.events import Backward, End, OperatorFailed, Output, StepEnd
from ampteach.diagnose.core.loop.run import Run
from ampteach.diagnose.core.sites import where_raised
from ampteach.diagnose.core.tensors import HALF, NAMES, describe_type, tensors_in

FP16_GRADIENTS = Kind(
    "fp16_gradients",
    heading="GradScaler refuses 16-bit gradients",
    found_when='The scaler raises "Attempting to unscale FP16 gradients", or the corresponding '
    "error for bf16.",
    fix="model.float()  # keep the weights in fp32, and compute under torch.autocast",
    lesson="01_floats_and_scaling",
)
SCALER_MISUSE = Kind(
    "scaler_misuse",
    heading="The GradScaler is used wrongly",
    found_when="The scaler raises an error about the order of its calls, about a closure, or "
    "about missing gradients. Also when the loop stops on an overflow that the scaler would have "
    "skipped.",
    fix="scaler.scale(loss).backward()  # for each micro-batch\n"
    "scaler.unscale_(optimizer)  # only to clip: once, after the last backward()\n"
    "scaler.step(optimizer)  # once for each optimizer\n"
    "scaler.update()  # once, after every optimizer has stepped",
    lesson="01_floats_and_scaling",
)
DTYPE_MISMATCH = Kind(
    "dtype_mismatch",
    heading="An operator is given two dtypes",
    found_when="An operator raises an error because it gets a 16-bit tensor together with a "
    "tensor of another dtype.",
    fix="x = x.to(other.dtype)  # cast one operand on this line; to fp32, if in doubt",
    lesson="01_floats_and_scaling",
)
UNSUPPORTED_DTYPE = Kind(
    "unsupported_dtype",
    heading="An operation does not support 16-bit input",
    found_when="An operator, NumPy or autocast raises an error because it does not support 16-bit "
    "input.",
    fix="with torch.autocast(device.type, enabled=False):\n"
    "    result = ...  # the line above, with .float() on its inputs",
    lesson="01_floats_and_scaling",
)


class _Known(NamedTuple):
    pattern: str
    kind: Kind
    cause: str
    fix: str | None = None


_KNOWN = (
    _Known(
        r"unscale_\(\) has already been called",
        SCALER_MISUSE,
        "unscale_ may be called once for each optimizer between two calls of update(). Here it is "
        "called again: for a second micro-batch, for a second clipping, or since update() was "
        "left out.",
    ),
    _Known(
        r"unscale_\(\) is being called after step\(\)",
        SCALER_MISUSE,
        "unscale_ comes after scaler.step(), with no update() between them. Either it is called "
        "too late in the step, or the last step did not end with update().",
    ),
    _Known(
        r"step\(\) has already been called since",
        SCALER_MISUSE,
        "scaler.step() is called a second time for this optimizer, with no update() in between.",
    ),
    _Known(
        r"No inf checks were recorded for this optimizer",
        SCALER_MISUSE,
        "None of this optimizer's weights has a gradient. Either the loss was computed from other "
        "weights, or the weights are frozen or detached, or zero_grad() was called after "
        "backward().",
        "# If this optimizer is meant to have no gradient on this step, skip its scaler.step().\n"
        "# If it holds old weights, build it after the model's last change:\n"
        "optimizer = type(optimizer)(model.parameters(), lr)",
    ),
    _Known(
        r"No inf checks were recorded prior to update",
        SCALER_MISUSE,
        "update() is called although no scaler.step() came before it, as happens when it runs for "
        "every micro-batch, or when optimizer.step() is called directly.",
    ),
    _Known(
        r"but _(scale|growth_tracker) is None",
        SCALER_MISUSE,
        "This scaler has never scaled a loss: backward() was called on the plain loss, or another "
        "scaler scaled it.",
    ),
    _Known(
        r"Closure use is not currently supported",
        SCALER_MISUSE,
        "GradScaler cannot step an optimizer that evaluates a closure, as LBFGS does.",
        "with torch.autocast(device.type, torch.bfloat16):  # in the closure, with no scaler\n"
        "    loss = ...\noptimizer.step(closure)",
    ),
    _Known(
        r"are unsafe to autocast",
        UNSUPPORTED_DTYPE,
        "Autocast refuses binary_cross_entropy, because its gradient can overflow fp16.",
        "F.binary_cross_entropy_with_logits(logits, targets)  # and drop the sigmoid",
    ),
    _Known(
        r"unsupported ScalarType BFloat16",
        UNSUPPORTED_DTYPE,
        "NumPy has no bf16.",
        "array = tensor.detach().float().cpu().numpy()",
    ),
    _Known(
        r"cuFFT only supports dimensions whose sizes are powers of two",
        UNSUPPORTED_DTYPE,
        "In fp16, a GPU's FFT takes only sizes that are powers of two.",
    ),
    _Known(
        r"does not support bfloat16",
        UNSUPPORTED_DTYPE,
        "This GPU has no bf16.",
        "torch.autocast(device.type, torch.float16)  # with a GradScaler",
    ),
    _Known(
        r"autocast::prioritize|cannot promote a",
        DTYPE_MISMATCH,
        "One tensor is fp16 while autocast uses bf16, or the reverse, and autocast cannot promote "
        "it.",
        "x = x.float()  # or give autocast and the weights the same 16-bit dtype",
    ),
    _Known(
        r"(not implemented for|[Uu]nsupported (input )?(dtype|type|scalar ?type)|[Ll]ow precision "
        r"dtypes not supported|must be either float or double)",
        UNSUPPORTED_DTYPE,
        "torch has no kernel for this operator in 16 bits on this device.",
    ),
)
_GENERAL = _KNOWN[-1]  # it needs a sign that 16 bits are meant
_NARROW = re.compile(r"Half|BFloat16|b?float16")
_MISMATCH = re.compile(
    r"same (dtype|type|scalar type)|should be the same|dtypes? (must |to )?match|mixed dtype|"
    r"expected (scalar type|dtype|\S+ dtype)|Found dtype|dtype .*(equal|match)|must match .*dtype|"
    r"can't be cast to|input must have the type|but (got|found) (dtype|type)",
    re.IGNORECASE,
)
_IN_PLACE = re.compile(r"[Ii]ndex put|index_(add|copy|put)|scatter|masked_scatter|lerp|`end`")


class Refusals(Check):
    """A refusal that the loop catches and gets over is no finding. A scaler's always is."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._pending: tuple[str, Fault] | None = None
        self._failed_after: object = None  # the last call before it

    @at_once(OperatorFailed)
    def failed(self, event: OperatorFailed) -> Iterator[Fault]:
        fault = Fault("", event.when, "forward", event.site, "", event.name)
        found = self._explain(event.error, fault, list(tensors_in(event.args)))
        if found and event.name == "GradScaler":
            yield found
        elif found:
            self._pending, self._failed_after = (str(event.error), found), self._latest()

    def _latest(self) -> object:
        return self.run.recent.calls[-1] if self.run.recent.calls else None

    @at_once(Output)
    @at_once(Backward)
    @at_once(StepEnd)
    def goes_on(self, event: object) -> None:
        self._pending = self._failed_after = None

    @at_once(End)
    def end(self, event: End) -> Iterator[Fault]:
        error, pending = event.error, self._pending
        if pending and isinstance(error, Exception) and pending[0] in str(error):
            yield pending[1]
        elif isinstance(error, Exception) and error.__traceback__:
            frames = [frame for frame, _ in walk_tb(error.__traceback__)]
            site = self.run.locator.here(frames[-1])._replace(**_line_of(error))
            operands = list(tensors_in(list(frames[-1].f_locals.values())))
            fault = Fault("", event.when, "forward", site, "")
            in_layer = frames[-1].f_globals.get("__name__", "").startswith("torch.nn.")
            if found := self._explain(error, fault, operands, certain=in_layer):
                yield found
        elif pending and error is None and self._latest() is self._failed_after:  # it gave up
            yield pending[1]

    def _explain(
        self, error: Exception, fault: Fault, operands: list[Tensor], certain: bool = True
    ) -> Fault | None:
        """`certain`: the operands are the operator's own, and not just variables near it."""
        message = str(error)
        said = f' torch says: "{message.strip().splitlines()[0][:200]}"' if message.strip() else ""
        shown = [describe_type(t) for t in operands[:4]] if certain else []
        fault = replace(fault, operands=shown, reached="an exception")
        if "unscale FP16 gradients" in message or "non_finite_check_and_unscale" in message:
            return self._half_gradients(fault)
        narrow = _NARROW.search(message) or (certain and any(t.dtype in HALF for t in operands))
        for known in _KNOWN:
            if re.search(known.pattern, message) and (narrow or known is not _GENERAL):
                phase = "loop" if known.kind is SCALER_MISUSE else fault.phase
                site = fault.site._replace(module=None) if phase == "loop" else fault.site
                fault = replace(fault, kind=known.kind.name, phase=phase, site=site)
                return replace(fault, cause=known.cause + said, fix=known.fix)
        floats = {t.dtype for t in operands if t.is_floating_point()}
        about_integers = re.search(r"\b(Long|Int|Byte|Bool|long|unsigned char)\b", message)
        if not _MISMATCH.search(message) or about_integers:
            return None
        if not (narrow or (len(floats) > 1 and floats & set(HALF))):
            return None
        cause, fix, phase = self._mismatch(message, operands, certain)
        return replace(fault, kind=DTYPE_MISMATCH.name, cause=cause + said, fix=fix, phase=phase)

    def _half_gradients(self, fault: Fault) -> Fault | None:
        weights = self.run.optimized()
        weight = next((p for p in weights if p.dtype in HALF and p.grad is not None), None)
        if weight is None:
            return None
        name, cast = self.run.name_of(weight), self.run.casts.of(private.local_shard(weight))
        cause = (
            f"{name or 'A trainable weight'} is {NAMES[weight.dtype]}, and so is its gradient, "
            "which GradScaler refuses to unscale. Trainable weights must stay in fp32: autocast "
            f"makes 16-bit copies by itself.{' This line casts it.' if cast else ''}"
        )
        fix = self.run.upcast_fix()
        if weight.dtype == torch.bfloat16:
            fix += "\n# or drop the GradScaler, which bf16 does not need"
        site = (cast or fault.site)._replace(module=name and name.rpartition(".")[0])
        fault = replace(fault, kind=FP16_GRADIENTS.name, phase="loop", site=site)
        return replace(fault, cause=cause, fix=fix, operands=[describe_type(weight)])

    def _mismatch(
        self, message: str, operands: list[Tensor], certain: bool
    ) -> tuple[str, str | None, str]:
        """A cause, a fix and the phase."""
        node = private.current_node()
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return (
                "A custom backward runs outside autocast, so it combines a 16-bit gradient with "
                "tensors that its forward saved in another dtype.",
                "@torch.amp.custom_fwd(device_type=device.type)  # on forward\n"
                "@torch.amp.custom_bwd(device_type=device.type)  # on backward",
                "backward",
            )
        if node is not None:
            cause = (
                "An operator accepted two different dtypes in the forward pass, but its backward "
                "pass does not."
            )
            return cause, "loss = loss_fn(output.float(), target.float())  # one dtype", "backward"
        if _IN_PLACE.search(message):
            return (
                "The destination and the source have different dtypes. Autocast makes some "
                "results 16-bit, but casts nothing for an operator that writes into a tensor.",
                "source = source.to(destination.dtype)  # before this line",
                "forward",
            )
        weight = next(
            (t for t in map(private.base, operands) if isinstance(t, torch.nn.Parameter)), None
        )
        # Autocast would have cast the weight itself, so that it could not be an operand.
        if weight is None or not certain:
            cause = "This operator needs operands of one dtype, and nothing casts them here."
            return cause, None, "forward"
        cause = (
            f"The weights are {NAMES.get(weight.dtype, weight.dtype)} and the input is not. Either "
            "autocast is off here, or it has no rule for this operator."
        )
        if weight.dtype in HALF:
            fix = (
                f"with torch.autocast(device.type, {weight.dtype}):  # or x = x.to({weight.dtype})"
            )
        else:
            fix = "x = x.float()  # on the input; or move this line into the autocast block"
        return cause, fix, "forward"


def _line_of(error: Exception) -> dict[str, Any]:
    site = where_raised(error)
    return {"file": site.file, "line": site.line} if site.file else {}
