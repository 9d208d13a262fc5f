"""Which of the modules that lose accuracy matter for the result, and what to say of them.

A suspect is guilty if a fix that covers it has been run and has worked. Once a decision such as an
argmax flips, the two runs compute different things, and their distance says nothing of any layer.
The error is then taken against the fp32 shadows, which follow the 16-bit run's decisions.
"""

import math
from dataclasses import replace

import torch

from ampteach.diagnose.compare.comparison import told
from ampteach.diagnose.compare.layers import Shadowed, Suspect
from ampteach.diagnose.compare.outcome import Outcome
from ampteach.diagnose.compare.search import NEGLIGIBLE, Cure, Search, is_inside
from ampteach.diagnose.compare.trial import Pass, Trial
from ampteach.diagnose.core.faults import Fault, Moment
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.experiment.distance import GROSS, ORDINARY, percent, ratio
from ampteach.diagnose.experiment.rerun.causes import innermost
from ampteach.diagnose.report.data import Finding
from ampteach.diagnose.report.findings import finding_of
from ampteach.errors import UsageError

_OTHER_PATH = 4  # an error this many times what rounding explains has another cause
_AFTER_A_FLIP = 2  # or this many times, if a decision was seen to flip
_MOST_FINDINGS = 20
_SCALES = [2.0**power for power in range(0, 33, 4)]
_USUAL_SCALE = 2.0**16  # GradScaler's first
_TRY_WATCH = "so 16 bits are not the cause. ampteach.watch finds where the value first appears."


class Judge:
    def __init__(self, trial: Trial, reference: Outcome, outcome: Outcome, seen: Shadowed) -> None:
        self.trial, self.reference, self.seen = trial, reference, seen
        self.limit, self.finite = ORDINARY[trial.dtype], reference.is_finite
        self.finite_gradients = all(g.isfinite().all() for g in reference.gradients.values())
        self.error = outcome.forward_error(reference)
        self.gradient_error = self._worst_gradient(outcome) if self.finite_gradients else 0.0
        factor = _AFTER_A_FLIP if seen.flip else _OTHER_PATH
        self._unexplained = self.error > max(self.limit, factor * seen.final_error)
        ids_differ = any(outcome.errors(reference, floats=False).values())
        may_have_parted = seen.before_flip is not None and self.error > self.limit
        self.has_parted = ids_differ or may_have_parted  # some decision differs from fp32's
        # Where the shadows lose track, nothing tells how much of the error rounding explains.
        followed = not (outcome.converted or seen.shadows.unfollowed)
        self.other_path = ids_differ or (self._unexplained and (followed or may_have_parted))
        self._to_cure = self._without_flips(outcome, seen) if self.has_parted else self.error
        self.cure: Cure | None = None
        self.fixed: Outcome | None = None  # the pass with that cure
        self._guilty: list[Suspect] = []
        self._suspects: list[Suspect] = []
        self._backward = False
        self._scale: float | None = None  # the loss scale that is the cure, if one is

    def _worst_gradient(self, outcome: Outcome) -> float:
        """One layer whose gradient is lost would not show in the norm of all."""
        norms = outcome.gradient_norms(self.reference)
        matrices = [ratio(*norms[n]) for n, g in self.reference.gradients.items() if g.ndim > 1]
        return max([outcome.gradient_error(self.reference), *matrices])

    def _without_flips(self, outcome: Outcome, seen: Shadowed) -> float:
        """The error that no flip explains. Until the first flip, the reference is of use too."""
        early = outcome.inner_error(self.reference, seen.before_flip)
        return max(early, seen.final_error, seen.score_error)

    def weigh(self, suspects: list[Suspect]) -> None:
        if not self.finite:
            return
        again = self.trial.in_fp32(Pass()) if self.other_path or self._unexplained else None
        if again and again.output_error(self.reference) > NEGLIGIBLE * self.limit:
            raise UsageError(
                "run gives a different result each time, even in fp32; fetch the batch, and draw "
                "from any generator of your own, before you call compare"
            )
        error = self._to_cure
        self._suspects = [s for s in suspects if not s.backward]
        if not self._suspects and error > self.limit:
            # An error can cross between modules in fp32, where no rounding at the door shows it.
            self.trial.in_16_bits(observer := Shadowed(blame=True))
            self._suspects = [s for s in observer.suspects.values() if not s.backward]
        if error > self.limit or not self.has_parted:
            self._search(error)
        if self.trial.gradients and not (self._guilty or self._unexplained):
            self._suspects, self._backward = suspects, True
            if self._rescale():
                return
            self._search(self.gradient_error)
        if self.cure:
            self.fixed = self.trial.in_16_bits(Pass(), self.cure.code)

    def _rescale(self) -> bool:
        """Whether another loss scale is all that the gradients need. It costs no fp32."""
        error, now = self.gradient_error, self.trial.loss_scale
        least = NEGLIGIBLE * self.limit if self._suspects else self.limit
        if self.trial.dtype != torch.float16 or error <= least:
            return False
        best, overflows = min(self.limit, error / 2), math.isinf(error)
        lower, higher = [s for s in _SCALES[::-1] if s < now], [s for s in _SCALES if s > now]
        for scale in lower if overflows else higher:
            outcome = replace(self.trial, loss_scale=scale).in_16_bits(Pass())
            if (left := self._worst_gradient(outcome)) <= best:
                best, self._scale, self.fixed = left, scale, outcome
            if math.isinf(left) != overflows or (self._scale and scale >= _USUAL_SCALE):
                break
        if self._scale:
            code = (
                f"loss_scale = 2.0**{math.log2(self._scale):.0f}\n"
                "# Multiply the loss by it before backward(), then divide the gradients in fp32.\n"
                "# With fp32 weights, torch.amp.GradScaler(init_scale=loss_scale) does both."
            )
            self.cure = Cure([], best, code, smallest=True)
        return self.cure is not None

    def _score(self, fix: str) -> float:
        if self._backward:
            return self._worst_gradient(self.trial.in_16_bits(Pass(), fix))
        if not self.has_parted:
            return self.trial.in_16_bits(Pass(), fix).forward_error(self.reference)
        return self._without_flips(self.trial.in_16_bits(seen := Shadowed(), fix), seen)

    def _search(self, error: float) -> None:
        if not self._suspects or error <= NEGLIGIBLE * self.limit:
            return
        order = [name for name in self.seen.errors if name]
        search = Search(self.trial, self._suspects, order, self._score, error)
        if cure := search.run():
            self.cure = cure
            for suspect in search.suspects:
                involved = [n for n in (suspect.module, *suspect.feeders) if n is not None]
                if any(is_inside(name, kept) for name in involved for kept in cure.names):
                    self._guilty.append(suspect)
            # Otherwise the cure lies before the feeders.
            self._guilty = self._guilty or [s for s in search.suspects if s.feeders]
        elif search.gross or (error > self.limit and any(s.module is None for s in self._suspects)):
            self._guilty = self._suspects

    def findings(self) -> list[Finding]:
        if not self.finite:
            return [_finding("untraced", f"The output is non-finite in fp32 too, {_TRY_WATCH}")]
        if self._scale and self.cure:
            return [self._wrong_scale(self.cure)]
        worst_first = sorted(self._guilty, key=lambda suspect: -suspect.error)
        fix = self.cure.code if self.cure else ""
        reached = "the gradients" if self._backward else "the output"
        found = [replace(_of(suspect), fix=fix, damage=[reached]) for suspect in worst_first]
        # An overflow that the model clamps away does less harm, but is no ordinary rounding.
        lines = {innermost(suspect.site) for suspect in self._guilty}
        for suspect in self._suspects if self.cure else []:
            if math.isinf(suspect.error) and innermost(suspect.site) not in lines:
                lines.add(innermost(suspect.site))
                note = "On this input, the fix works without keeping this module in fp32."
                found.append(_of(replace(suspect, cause=f"{suspect.cause} {note}")))
        if not found and self.other_path:
            found.append(self._other_path())
        elif not found and self.error > GROSS:
            cause = (
                f"The output {told(self.error)}, and no single module was found that explains it. "
                "The result's plot() shows where the error grows."
            )
            found.append(_finding("amplified_rounding", cause))
        if not self.finite_gradients:
            cause = f"The gradient is non-finite in fp32 too, {_TRY_WATCH}"
            found.append(replace(_finding("untraced", cause), phase="backward"))
        return found[:_MOST_FINDINGS]

    def _wrong_scale(self, cure: Cure) -> Finding:
        kind, cause = "gradient_underflow", "too low, so gradients underflow fp16"
        if math.isinf(self.gradient_error):
            kind, cause = "overflow", "too high, so gradients overflow fp16"
        cause = f"A loss scale of {self.trial.loss_scale:.10g} is {cause}. No module needs fp32."
        backward = [suspect for suspect in self._suspects if suspect.backward]
        if worst := max(backward, key=lambda suspect: suspect.error, default=None):
            found = _of(replace(worst, kind=kind, cause=cause))
        else:
            found = _finding(kind, cause)
        return replace(found, phase="backward", fix=cure.code, damage=["the gradients"])

    def _other_path(self) -> Finding:
        site = self.seen.flip_site
        why = (
            "Either a decision, such as a comparison or a random draw, comes out differently, or "
            "the code depends on the dtype, as torch.finfo does. It was not measured which."
        )
        if self.seen.flip:
            also = " The run also draws samples, which can flip in the same way."
            why = f"{self.seen.flip}{also * self.seen.samples}"
        elif self.seen.miscast:
            share, site = self.seen.miscast
            why = (
                "This line casts floats that were rounded to 16 bits to integers, and "
                f"{percent(share)} of those differ from fp32's."
            )
        cause = (
            f"{why} With the 16-bit run's decisions and constants in both runs, "
            f"the output {told(self.seen.final_error)}."
        )
        return _finding("different_path", cause, site)

    def verdict(self) -> str:
        if not self.finite:
            return "The fp32 output is non-finite too."
        if self.cure and self.fixed:
            return self._cured(self.cure, self.fixed)
        if self._guilty:
            return "No set of modules that was tried in fp32 fixes it."
        if self.other_path:
            return "The two runs take different paths, and no module was found to be the cause."
        if not self.finite_gradients:
            return "The fp32 gradient is non-finite too."
        if self.error > GROSS:
            return "No single module was found to be the cause."
        if math.isinf(self.gradient_error):
            return "No module was found to be the cause of the non-finite gradient."
        if self.gradient_error > GROSS:
            return "No single module was found to be the cause of the gradient's large error."
        if self._suspects:
            worst = max(self._suspects, key=lambda suspect: suspect.error)
            return (
                f"No finding. The output of {worst.module or 'the outermost code'} by itself "
                f"{told(worst.error)}, but that does not decide the final result."
            )
        small = max(self.error, self.gradient_error) <= self.limit
        what = "that is ordinary rounding" if small else "ordinary rounding errors add up to that"
        return f"No finding: {what}. No module by itself has an error above {percent(self.limit)}."

    def _cured(self, cure: Cure, fixed: Outcome) -> str:
        if self._scale:
            left = told(fixed.gradient_error(self.reference))
            return f"At a loss scale of {self._scale:.0f}, it {left}."
        count = len(cure.names)
        what = f"module {cure.names[0]} runs" if count == 1 else f"{count} modules run"
        what = "the whole model runs" if cure.names == [""] else what
        left = f"the output {told(fixed.output_error(self.reference))}"
        if self._backward:
            left = f"the gradient {told(fixed.gradient_error(self.reference))}"
        elif self.has_parted:
            left = f"the output {told(cure.score)}, if both runs take the same decisions"
        need = " Each of them is needed." if cure.smallest else " Fewer may be enough."
        return f"When {what} in fp32, {left}.{need if count > 1 else ''}"


def _finding(kind: str, cause: str, site: Site | None = None) -> Finding:
    """It offers no fix, since none was run. A library's line says more than the reader's call."""
    site = Site(*innermost(site), site.module) if site else Site()
    return replace(finding_of(Fault(kind, Moment(), "forward", site, cause)), fix="")


def _of(suspect: Suspect) -> Finding:
    finding = _finding(suspect.kind, suspect.cause, suspect.site._replace(module=suspect.module))
    phase = "backward" if suspect.backward else "forward"
    return replace(finding, phase=phase, op=suspect.op, operands=suspect.operands)
