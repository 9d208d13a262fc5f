"""What the runs so far have shown. `result` is true at every moment, in case of an interrupt."""

from dataclasses import replace

from ampteach.diagnose.bisect.patching.source import Sources
from ampteach.diagnose.bisect.reporting.result import Bisection
from ampteach.diagnose.bisect.running.failure import Failure
from ampteach.diagnose.bisect.running.trial import Outcome, Trial
from ampteach.diagnose.bisect.runs import Runs
from ampteach.diagnose.bisect.searching.search import Search, confirmations, run_budget
from ampteach.diagnose.report import Finding

AS_IT_IS = "as it is"


class ComesAndGoes(Exception):
    """What the runs so far seemed to show may be chance."""

    def __init__(self, noun: str, *ends: Failure | None) -> None:
        before, now = (f"failed with {failure.text}" if failure else "passed" for failure in ends)
        super().__init__(
            "The failure comes and goes, so no run can show its cause: with the seeds fixed, the "
            f"{noun} {before}, and then {now}. Look for an unseeded generator, a clock or a race. "
            "It can also depend on torch.compile, which the first two runs switch off."
        )


class Evidence:
    def __init__(self, runs: Runs) -> None:
        self.runs, self.noun = runs, runs.subject.noun
        self.result = Bisection()
        self.sources = Sources()
        self.baseline = self.fp32 = Outcome(None)  # the first run, and the fp32 control
        self.failure: Failure | None = None  # of the program as it is
        self.findings: list[Finding] = []  # of watch, on the program as it is
        self.ended_by_patch: Finding | None = None
        self.search: Search | None = None

    def set_failure(self, outcome: Outcome) -> None:
        self.failure = self.runs.failure(outcome)
        self.result.symptom = self.failure and self.failure.text

    def expect_as_before(self, outcome: Outcome) -> None:
        before, now = self.failure, self.runs.failure(outcome)
        if not (before is now is None or (before and now and now.is_like(before))):
            self.result.symptom = self.result.symptom or (now and now.text)
            raise ComesAndGoes(self.noun, before, now)

    def note_control(self, name: str, outcome: Outcome) -> None:
        failure = self.runs.failure(outcome)
        self.result.controls[name] = failure is None
        self.result.details[name] = failure.text if failure else self.runs.symptom.detail(outcome)

    def confirm(self, patch: Trial | None) -> None:
        """Spend the runs that are left on the program as it is, in turn with the patched one."""
        runs = self.runs
        budget = self.search.budget if self.search else run_budget(candidates=1)
        times = confirmations(budget - runs.count)
        runs.expect(times)
        for number in range(times):
            if patch is None or number % 2 == 0:
                self.expect_as_before(runs.run(f"{AS_IT_IS}, again", Trial()))
            else:
                self._confirm_patch(replace(patch, watch=number == 1 and bool(self.findings)))

    def _confirm_patch(self, patch: Trial) -> None:
        outcome = self.runs.run("the patch, again", patch)
        if failure := self.runs.failure(outcome):
            raise ComesAndGoes(f"patched {self.noun}", None, failure)
        if patch.watch and not self.findings_of(outcome):
            self.ended_by_patch = self.findings[0]

    def say(self, verdict: str, summary: str) -> None:
        self.result.verdict, self.result.summary = verdict, summary

    def explain_by(self, finding: Finding | None, lesson: str | None = None) -> None:
        self.result.finding, self.result.lesson = finding, finding.lesson if finding else lesson

    def findings_of(self, outcome: Outcome) -> list[Finding]:
        original = self.runs.subject.scratch.original
        findings = outcome.report.findings if outcome.report else []
        return [replace(f, file=f.file and original(f.file)) for f in findings]
