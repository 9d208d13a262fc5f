"""Which of the modules that lose accuracy matter for the result, and what to say of them."""

import math
from collections.abc import Callable
from dataclasses import replace

from ampteach.diagnose.core.faults import Fault, Moment
from ampteach.diagnose.core.sites import Site
from ampteach.diagnose.report.data import Finding
from ampteach.diagnose.report.findings import finding_of
from ampteach.diagnose.rerun.causes import innermost
from ampteach.diagnose.rerun.distance import GROSS, ORDINARY, percent, ratio
from ampteach.diagnose.rerun.islands import Cure, Goals, Search
from ampteach.diagnose.rerun.layers import Shadowed, Suspect
from ampteach.diagnose.rerun.trial import Outcome, Trial, joint_error
from ampteach.errors import UsageError

_NEGLIGIBLE = 0.25  # of the ordinary limit: below this, halving the error is not worth a finding
_OTHER_PATH = 4  # an error this many times what rounding explains has another cause
_MOST_FINDINGS = 20


class Judge:
    """Decides which suspects matter: those whose cure, when it is run, fixes the result."""

    def __init__(self, trial: Trial, reference: Outcome, outcome: Outcome, rounded: float) -> None:
        """`rounded` is the output's error against fp32 shadows, which take the same decisions."""
        self.trial, self.reference, self.limit = trial, reference, ORDINARY[trial.dtype]
        self.sound = not any(t.isnan().any() or t.isposinf().any() for t in reference.outputs)
        self.forward_error = outcome.forward_error(reference)
        self.gradient_error = self._worst_gradient(outcome)
        self._rounded = rounded
        self._other_path = outcome.output_error(reference) > max(self.limit, _OTHER_PATH * rounded)
        self.cure: Cure | None = None
        self.guilty: list[Suspect] = []
        self._suspects: list[Suspect] = []
        self._backward = False

    def _worst_gradient(self, outcome: Outcome) -> float:
        """One layer whose gradient is lost would not show in the norm of all."""
        norms = outcome.gradient_errors(self.reference)
        matrices = [ratio(*norms[n]) for n, g in self.reference.gradients.items() if g.ndim > 1]
        return max([joint_error(list(norms.values())), *matrices])

    def weigh(self, suspects: list[Suspect]) -> None:
        if not self.sound:
            return
        if self._other_path and self.trial.in_fp32().output_error(self.reference) > self.limit / 4:
            raise UsageError(
                "run gives a different result each time, even in fp32; fetch the batch, and draw "
                "from any generator of your own, before you call compare"
            )
        forward = [s for s in suspects if not s.backward]
        if not forward and self.forward_error > self.limit:
            # An error can cross between modules in fp32, where no rounding at the door shows it.
            observer = Shadowed(self.trial.dtype, blame=True)
            self.trial.in_16_bits(observer=observer)
            forward = list(observer.suspects.values())
        self._try(
            forward, lambda outcome: outcome.forward_error(self.reference), self.forward_error
        )
        if self.trial.gradients and not self.guilty:
            self._try(suspects, self._worst_gradient, self.gradient_error)
            self._backward = bool(self.guilty)

    def _try(
        self, suspects: list[Suspect], score: Callable[[Outcome], float], error: float
    ) -> None:
        self._suspects = suspects
        if not suspects or error <= _NEGLIGIBLE * self.limit:
            return
        gross = error > GROSS and any(s.error > GROSS for s in suspects)
        target = min(self.limit, error / 2)
        goals = Goals(_NEGLIGIBLE * self.limit, target, error / 4 if error < math.inf else GROSS)
        search = Search(self.trial, score, goals)
        self.cure = search.run(suspects, widely=gross)
        if self.cure:
            names = self.cure.keep.names
            self.guilty = [s for s in search.suspects if _is_covered(s, names)]
        elif gross or (error > self.limit and any(s.module is None for s in suspects)):
            self.guilty = suspects

    def findings(self) -> list[Finding]:
        if not self.sound:
            cause = "The output is non-finite in fp32 too, so 16 bits are not the cause."
            fix = "with ampteach.watch(model) as watcher:  # finds where the value first appears"
            return [finding_of(Fault("untraced", Moment(), "forward", Site(), cause, fix=fix))]
        if not self.guilty and (self.forward_error > GROSS or self._other_path):
            return [finding_of(self._unexplained())]
        worst_first = sorted(self.guilty, key=lambda suspect: -suspect.error)
        found = [self._finding(suspect, self.cure) for suspect in worst_first]
        # An overflow that the model clamps away does less harm, but is no ordinary rounding.
        lines = {innermost(suspect.site) for suspect in self.guilty}
        for suspect in self._suspects if self.cure else []:
            if math.isinf(suspect.error) and innermost(suspect.site) not in lines:
                lines.add(innermost(suspect.site))
                cause = (
                    f"{suspect.cause} On this input, the fix works without keeping this module in "
                    "fp32."
                )
                found.append(self._finding(replace(suspect, cause=cause), None))
        return found[:_MOST_FINDINGS]

    def _unexplained(self) -> Fault:
        if self._other_path:
            cause = (
                "The two runs take different paths. Rounding alone changes the output by only "
                f"{percent(self._rounded)}, measured against an fp32 run with the 16-bit run's "
                "decisions and constants. Either a decision, such as an argmax or a comparison, "
                "comes out differently, or the code depends on the dtype, as torch.finfo does. It "
                "was not measured which of the two applies."
            )
            fix = "# Take the decision in fp32, or use the same constants for every dtype."
            return Fault("different_path", Moment(), "forward", Site(), cause, fix=fix)
        cause = (
            f"The output {_told(self.forward_error)}, and no single module was found that "
            "explains it: the error builds up across the modules."
        )
        fix = "result.plot()  # shows where the error grows; keep those modules in fp32"
        return Fault("amplified_rounding", Moment(), "forward", Site(), cause, fix=fix)

    def _finding(self, suspect: Suspect, cure: Cure | None) -> Finding:
        # A library's line says more than the user's, which is only the call of the model.
        file, line = innermost(suspect.site)
        fault = Fault(
            suspect.kind,
            when=Moment(),
            phase="backward" if suspect.backward else "forward",
            site=Site(file, line, suspect.module),
            cause=suspect.cause,
            op=suspect.op,
            operands=suspect.operands,
            fix=self.trial.code(cure.keep) if cure else suspect.fix,
        )
        finding = finding_of(fault)
        if suspect in self.guilty:
            finding.damage.append("the gradients" if self._backward else "the output")
        return finding

    def verdict(self) -> str:
        if not self.sound:
            return "The fp32 output is non-finite too."
        if self.cure:
            return self._cured(self.cure)
        if self.guilty:
            return "No set of modules that was tried in fp32 fixes it."
        if self.forward_error > GROSS or self._other_path:
            return "No single module was found to be the cause."
        if math.isinf(self.gradient_error):
            return "No module was found to be the cause: a lower loss_scale may be all it needs."
        if self._suspects:
            worst = max(self._suspects, key=lambda suspect: suspect.error)
            return (
                f"No finding. The output of {worst.module or 'the outermost code'} by itself "
                f"{_told(worst.error)}, but that does not decide the final result."
            )
        small = max(self.forward_error, self.gradient_error) <= self.limit
        what = "that is ordinary rounding" if small else "ordinary rounding errors add up to that"
        return f"No finding: {what}. No module by itself has an error above {percent(self.limit)}."

    def _cured(self, cure: Cure) -> str:
        count = len(cure.keep.names)
        what = f"module {cure.keep.names[0]} runs" if count == 1 else f"{count} modules run"
        what = "the whole model runs" if cure.keep.names == ("",) else what
        left = cure.outcome.output_error(self.reference)
        if self._backward:
            left = joint_error(list(cure.outcome.gradient_errors(self.reference).values()))
        need = " Each of them is needed." if cure.smallest else " Fewer may be enough."
        subject = "the gradient" if self._backward else "the output"
        return f"When {what} in fp32, {subject} {_told(left)}.{need if count > 1 else ''}"


def _told(error: float) -> str:
    return f"differs from fp32 by {percent(error)}" if math.isfinite(error) else "is non-finite"


def _is_covered(suspect: Suspect, names: tuple[str, ...]) -> bool:
    involved = [name for name in (suspect.module, *suspect.feeders) if name is not None]
    return any(not kept or f"{n}.".startswith(f"{kept}.") for n in involved for kept in names)
