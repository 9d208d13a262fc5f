"""An operator with a condition of its own on its operands, which no clamp or dtype would meet."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ampteach.diagnose.core.calls import Call
from ampteach.diagnose.core.faults import Fault, Kind
from ampteach.diagnose.core.loop.check import Check, at_once, explains
from ampteach.diagnose.core.loop.events import End
from ampteach.diagnose.core.loop.questions import Birth, Worsening
from ampteach.diagnose.core.sites import where_raised
from ampteach.diagnose.core.tensors import HALF

PRECONDITION = Kind(
    "precondition",
    heading="An operator's input does not meet its requirements",
    found_when="An operator gets input that it cannot accept: too few frames for CTC, a negative "
    "target for `kl_div`, a single value for a variance, a label whose logit is masked, a matrix "
    "that a decomposition cannot take, or invalid parameters for a distribution.",
    fix="# See the operator's documentation for what it needs.",
    lesson="07_your_own_model",
)
Words = tuple[str, str] | None  # a cause and a fix
_JITTER = "matrix = matrix.float() + 1e-4 * torch.eye(n)  # and build it in fp32, with autocast off"
_SPLIT = (
    "matrix = matrix + 1e-4 * torch.diag(torch.arange(n))  # makes them distinct\n"
    "# or use only the values, with torch.linalg.eigvalsh or svdvals"
)


def _ctc(call: Call) -> Words:
    given = call.operator.named(call.args, call.kwargs)
    frames, letters = (
        torch.as_tensor(given[k]).tolist() for k in ("input_lengths", "target_lengths")
    )
    targets = given["targets"].cpu()
    rows = targets.split(letters) if targets.ndim == 1 else targets
    for number, (row, available, count) in enumerate(zip(rows, frames, letters, strict=True)):
        repeats = int((row[1:count] == row[: max(count - 1, 0)]).sum())
        if available < count + repeats:
            blanks = f", and {repeats} more for a blank between repeated labels" if repeats else ""
            return (
                f"Example {number} has {available} frames, and CTC needs one for each of its "
                f"{count} labels{blanks}. No alignment exists, so the loss is infinite whatever "
                "the values and the dtype.",
                "F.ctc_loss(..., zero_infinity=True)  # drops such examples\n"
                "# If they are many, filter the data, or downsample the input less.",
            )
    return None


def _spread(call: Call) -> Words:
    result, source = call.results[0], call.args[0]
    if source.numel() != result.numel():
        return None
    return (
        f"{call.name} is taken over one value, and divides by n - 1, which is 0.",
        f"x.{call.name.partition('_')[0]}(dim, correction=0)  # or drop a last batch of one",
    )


def _negative_target(call: Call) -> Words:
    """`kl_div` computes xlogy(target, target)."""
    target = call.args[0]
    if not isinstance(target, Tensor) or target is not call.args[1] or call.gone(target):
        return None
    return (
        "kl_div takes the logarithm of its target, which is negative here, down to "
        f"{target.min().item():.3g}. It expects log-probabilities as its input, but probabilities "
        "as its target.",
        "F.kl_div(input, target, log_target=True)  # if the target is log-probabilities\n"
        "# If it is logits, pass target.softmax(-1).",
    )


def _determinant(call: Call) -> Words:
    return "The matrix is singular, so its determinant has no finite logarithm.", _JITTER


_FORWARD = {
    **dict.fromkeys(("_ctc_loss", "_cudnn_ctc_loss", "ctc_loss"), _ctc),
    **dict.fromkeys(("std", "var", "std_mean", "var_mean"), _spread),
    "xlogy": _negative_target,
    "_linalg_slogdet": _determinant,
}
_DEGENERATE = {
    "LinalgEigh": "eigenvalues",
    "LinalgEig": "eigenvalues",
    "LinalgSvd": "singular values",
}
_RAISED = {  # by a pattern of torch's message
    r"not positive.definite|constraint PositiveDefinite": (
        "This line needs a positive definite matrix, and this matrix is not one.",
        _JITTER,
    ),
    r"(matrix is|is zero, the inversion).*singular": (
        "This line needs an invertible matrix, and this matrix is singular.",
        _JITTER,
    ),
    r"sum of probabilities <= 0": (
        "A row of the probabilities is all 0, so multinomial has nothing to draw.",
        "allowed[:, 0] |= ~allowed.any(-1)  # leave each row a choice\n"
        "p = logits.float().masked_fill(~allowed, -torch.inf).softmax(-1)  # mask before softmax",
    ),
    r"probability entry < 0|constraint Simplex": (
        "These are not probabilities: one is negative, or a row does not add up to 1.",
        "p = logits.float().softmax(-1)  # or give a distribution logits= rather than probs=",
    ),
    r"elements of input should be between 0 and 1": (
        "binary_cross_entropy needs probabilities, and its input is outside 0 to 1.",
        "F.binary_cross_entropy_with_logits(logits, target)  # with no sigmoid before it",
    ),
    r"elements of target should be between 0 and 1": (
        "binary_cross_entropy needs targets from 0 to 1, and one is outside that.",
        "target = (target > 0).float()  # for labels of -1 and 1, or a mask of 0 and 255",
    ),
    r"constraint GreaterThan\(lower_bound=0|expects all elements of std >= 0": (
        "A parameter of this distribution, such as its scale, must be above 0, and is not.",
        "scale = F.softplus(raw.float()) + 1e-6",
    ),
}


class Precondition(Check):
    @explains(Birth)
    def explain(self, birth: Birth) -> Fault | None:
        call, words = birth.call, None
        if call.phase != "backward" and call.name in _FORWARD:
            words = _FORWARD[call.name](call)
        elif call.name == "div" and (
            what := _DEGENERATE.get((call.label or "").partition("Backward")[0])
        ):
            cause = (
                f"The derivative of the decomposition divides by the differences between the {what}"
            )
            words = f"{cause}, and here two of those are equal. No loss scale can help.", _SPLIT
        if words is None:
            return None
        phase = "backward" if call.phase == "backward" else "forward"
        return call.fault(PRECONDITION.name, words[0], fix=words[1], phase=phase)

    @explains(Worsening)
    def masked_label(self, birth: Worsening) -> Fault | None:
        call = birth.call
        if not call.name.startswith("nll_loss") or birth.nan or not birth.earlier.on_purpose:
            return None
        cause = (
            "A label names a class whose logit has been masked to -inf, so its loss is infinite."
        )
        fix = "F.cross_entropy(logits, labels, ignore_index=masked)  # or leave that class unmasked"
        return call.fault(PRECONDITION.name, cause, fix=fix)

    @at_once(End)
    def raised(self, event: End) -> Iterator[Fault]:
        error = event.error
        if not isinstance(error, RuntimeError | ValueError):
            return
        latest = [t for call in list(self.run.recent.calls)[-8:] for t in call.results]
        origin = self.run.origin(latest)
        if (origin and not origin.on_purpose) or re.search(r"\b(nan|inf)\b", str(error)):
            return  # a non-finite value is the cause, and is reported as such
        if not self.run.full and "between 0 and 1" in str(error):
            return  # it says so of a NaN too
        for pattern, (cause, fix) in _RAISED.items():
            if re.search(pattern, str(error)):
                if any(t.dtype in HALF for t in latest):
                    cause += (
                        " A value computed just before was 16-bit. It was not tested whether that "
                        "matters."
                    )
                fault = Fault(PRECONDITION.name, event.when, "forward", where_raised(error), cause)
                yield replace(fault, fix=fix, reached="an exception")
