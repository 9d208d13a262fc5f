"""The course of a bisection, from the first run to the verdict.

1. The program runs twice as it is. That gives the symptom, and shows whether it repeats.
2. The controls change one thing everywhere. They tell precision from the scaler, and from the rest.
3. The search finds the lines, and the patch is run as the reader would run it.
4. The program runs as it is again, so that a failure that comes and goes gets no verdict.

`result` is true at every moment, so an interrupt leaves what is known so far.
"""

from dataclasses import replace

import torch

from ampteach.diagnose.bisect import answer, cost, locations, verdicts
from ampteach.diagnose.bisect.controls import (
    FP32,
    FP32_WITHOUT_SCALER,
    NO_CACHE,
    NO_SCALER,
    OTHER_SCALE,
    controls,
    other_scale,
    ratio_of_gradients,
)
from ampteach.diagnose.bisect.patching.edits import Block, Fp32Argument, Fp32Weights, edited_files
from ampteach.diagnose.bisect.patching.source import Sources
from ampteach.diagnose.bisect.result import Bisection
from ampteach.diagnose.bisect.running.failure import Failure
from ampteach.diagnose.bisect.running.survey import Asked
from ampteach.diagnose.bisect.running.trial import Outcome, Trial
from ampteach.diagnose.bisect.runs import Runs, Stopped
from ampteach.diagnose.bisect.search import Cure, Search, confirmations, run_budget
from ampteach.diagnose.bisect.symptoms import NO_NUMBER, FinalLoss, Metric, Watched
from ampteach.diagnose.experiment.changes import Change
from ampteach.diagnose.report import Finding
from ampteach.errors import UsageError

AS_IT_IS = "as it is"
METHOD_LESSON, SCALER_LESSON = "07_your_own_model", "01_floats_and_scaling"
SCALER_KINDS = frozenset(
    {
        *("clipped_before_unscale", "kept_scale", "lost_scale", "never_unscaled"),
        *("scaler_misuse", "scaler_rebuilt", "stale_gradient", "unscaled_twice"),
    }
)


class _ComesAndGoes(Exception):
    """What the runs so far seemed to show may be chance."""


class Inquiry:
    def __init__(self, runs: Runs) -> None:
        self._runs, self._noun = runs, runs.subject.noun
        self.result = Bisection()
        self.was_interrupted = False
        self._sources = Sources()
        self._controls: dict[str, Outcome] = {}
        self._findings: list[Finding] = []
        self._ended_by_patch: Finding | None = None
        self._search: Search | None = None
        self._failure: Failure | None = None

    def conduct(self) -> Bisection:
        try:
            self._conduct()
        except KeyboardInterrupt:
            self.was_interrupted = True
            self._cut_short("It was interrupted.")
        except _ComesAndGoes as reason:
            self._say("unclear", str(reason))
            self._explain_by(None)
        except Stopped as reason:
            self._cut_short(str(reason))
        self.result.runs, self.result.seconds = self._runs.count, round(self._runs.seconds, 1)
        self.result.candidates = self._search.candidates if self._search else 0
        return self.result

    def _conduct(self) -> None:
        baseline = self._baseline()
        if self._failure is None and not self._find_cost(baseline):
            return
        self._run_controls(baseline)
        fp32 = self._runs.failure(self._controls[FP32])
        if self._blames_scaler(baseline):
            self._confirm(None)
        elif fp32 and self._failure and fp32.is_like(self._failure):
            finding = self._finding_in_fp32()
            self._confirm(None)
            is_same = fp32.is_same(self._failure)
            self._say(*verdicts.fails_in_fp32(self._noun, baseline, self._controls[FP32], is_same))
            self._explain_by(finding)
        elif fp32 is None and self._failure and self._failure.is_typo:
            self._say("unclear", verdicts.only_16_bits_reach(self._noun, self._failure))
        else:
            self._find_cure(baseline)

    # The symptom

    def _baseline(self) -> Outcome:
        runs = self._runs
        runs.expect(run_budget(16))
        first = runs.run(AS_IT_IS, Trial(survey=Asked()))
        if obstacle := verdicts.obstacle(self._noun, first, runs.limits):
            raise Stopped(obstacle)
        second = runs.run(f"{AS_IT_IS}, under watch", Trial(watch=True))
        self._findings = self._findings_of(second)
        has_symptom = first.failure or second.failure or isinstance(runs.symptom, Metric)
        if self._findings and not has_symptom:
            runs.symptom = Watched()
            self._set_failure(second)
            return first
        self._set_failure(first)
        self._expect_as_before(second)
        return first

    def _set_failure(self, outcome: Outcome) -> None:
        self._failure = self._runs.failure(outcome)
        self.result.symptom = self._failure and self._failure.text

    def _expect_as_before(self, outcome: Outcome) -> None:
        before, now = self._failure, self._runs.failure(outcome)
        if not (before is now is None or (before and now and now.is_like(before))):
            self.result.symptom = self.result.symptom or (now and now.text)
            raise _ComesAndGoes(verdicts.comes_and_goes(self._noun, before, now))

    def _find_cost(self, baseline: Outcome) -> bool:
        """For a program that passes. Returns whether its final loss is a failure to look into."""
        runs, passes = self._runs, f"The {self._noun} passes."
        runs.expect(1 + cost.FP32_RUNS)
        again = runs.run(AS_IT_IS, Trial())
        self._expect_as_before(again)
        if repr(again.history.losses) != repr(baseline.history.losses):
            self.result.notes.append(verdicts.NOT_REPEATABLE)
            self._confirm(None)
        reason = verdicts.no_16_bits(baseline) or cost.why_losses_cannot_tell(baseline.history)
        if isinstance(runs.symptom, Metric):
            reason = f"As it is, {runs.symptom.detail(baseline)}."
        if reason:
            self._say("passes", f"{passes} {reason}")
            return False
        trials = (Trial(Change(torch.float32), nudge=n or None) for n in range(cost.FP32_RUNS))
        wide = [runs.run(FP32, trial) for trial in trials]
        if failure := next(filter(None, map(runs.failure, wide)), None):
            self._confirm(None)
            self._say("passes", f"{passes} It cannot be compared with fp32: {failure.text}.")
            return False
        found = cost.cost_of_16_bits(baseline.history, [outcome.history for outcome in wide])
        if found.limit is None:
            self._say("passes" if found.is_clear else "unclear", f"{passes} {found.sentence}")
            return False
        runs.symptom, self._controls[FP32] = FinalLoss(found.limit), wide[0]
        self.result.notes.append(f"The {self._noun} raises no error. {found.sentence}")
        self._set_failure(baseline)
        return True

    # The controls

    def _run_controls(self, baseline: Outcome) -> None:
        for name, change in controls(baseline):
            asked = Asked(peaks=bool(baseline.survey.formats[torch.float16]), leftovers=True)
            outcome = self._control(name, Trial(change, survey=asked if name == FP32 else None))
            if name == FP32:
                self._check_symptom(outcome)
                self._note_control(name)

    def _control(self, name: str, trial: Trial) -> Outcome:
        if name not in self._controls:
            self._controls[name] = self._runs.run(name, trial)
        self._note_control(name)
        return self._controls[name]

    def _note_control(self, name: str) -> None:
        outcome = self._controls[name]
        failure = self._runs.failure(outcome)
        self.result.controls[name] = failure is None
        self.result.details[name] = failure.text if failure else self._runs.symptom.detail(outcome)

    def _check_symptom(self, fp32: Outcome) -> None:
        failure = self._runs.failure(fp32)
        if failure and self._failure and failure.kind == self._failure.kind == NO_NUMBER:
            raise UsageError(f"the {self._noun} {failure.text}, in fp32 either; check the pattern")
        if isinstance(self._runs.symptom, Watched):
            first, *later = (finding.kind for finding in self._findings)
            remaining = {finding.kind for finding in self._findings_of(fp32)}
            if first not in remaining:
                self._runs.symptom = Watched(frozenset(remaining.intersection(later)))

    def _blames_scaler(self, baseline: Outcome) -> bool:
        """Either no arithmetic needs fp32, or the scale changes the gradients that are applied."""
        if not baseline.history.scales:
            return False
        passed = self.result.controls
        misuse = next((f for f in self._findings[:1] if f.kind in SCALER_KINDS), None)
        if not (passed[FP32] or passed[NO_SCALER]):
            self._control(FP32_WITHOUT_SCALER, Trial(Change(torch.float32, scaler=False)))
        without = passed[NO_SCALER] or passed.get(FP32_WITHOUT_SCALER, False)
        ratio, scale = None, other_scale(baseline.history)
        if without or (misuse and passed[FP32]):
            trial = Trial(Change(torch.float32, first_scale=scale))
            other = self._runs.run(f"fp32 at {OTHER_SCALE}", trial)
            ratio = ratio_of_gradients(self._controls[FP32].history, other.history)
        agrees = passed[OTHER_SCALE] or misuse is not None
        if not (
            ratio or (without and (agrees or not passed[FP32])) or (misuse and passed[OTHER_SCALE])
        ):
            return False
        self._say("scaler", verdicts.scaler(self._noun, passed, baseline.history, scale, ratio))
        self._explain_by(misuse, SCALER_LESSON)
        return True

    def _finding_in_fp32(self) -> Finding | None:
        """What `watch` found in 16 bits may be an effect that fp32 does not have."""
        outcome = self._controls[FP32]
        if self._findings and outcome.report is None:
            outcome = self._runs.run("fp32, under watch", Trial(Change(torch.float32), watch=True))
        return next(iter(self._findings_of(outcome)), None)

    # The cure

    def _find_cure(self, baseline: Outcome) -> None:
        result = self.result
        if result.controls[FP32]:
            self._say("precision", f"The {self._noun} fails in 16 bits, and passes in fp32.")
        self._search = search = Search(self._runs, self._sources, baseline, self._controls[FP32])
        cache = search.without_weight_cache() if result.controls.get(NO_CACHE) else None
        cure = cache or search.lines()
        if cure is None or not search.move_to_own_files(cure):
            in_a_library, cure = cure, cure and search.lines(only_own=True)
            if cure is None:
                self._confirm(None)
                self._without_patch(in_a_library)
                return
        search.narrow(cure)
        search.cast_back(cure)
        search.add_casts(cure)
        patch = Trial(files=edited_files(cure.all(), self._sources))
        if failure := self._runs.failure(self._runs.run("the patch", patch)):
            self._confirm(None)
            result.notes.append(f"A patch for them was tried, and failed: {failure.text}")
            self._without_patch(cure)
            return
        self._confirm(patch)
        self._name_lines(cure)
        self._say("precision", verdicts.cured(self._noun, result.lines, cache is not None))
        result.share_in_16_bits = search.share(cure)
        working_folder = self._runs.subject.scratch.folder
        folder = locations.patch_folder(list(patch.files), working_folder)
        result.patch = answer.patch_of(patch.files, self._sources, folder)
        result.notes += verdicts.remarks(result, search.stopped_early)
        result.notes += [] if folder == working_folder else [f"Run `git apply` in {folder}."]

    def _without_patch(self, cure: Cure | None) -> None:
        fp32 = self._runs.failure(self._controls[FP32])
        if cure is not None:
            self._name_lines(cure)
        self._say(*verdicts.without_patch(self._noun, self.result.lines, fp32))
        if cure is None and fp32 is None:
            self._explain_by(next(iter(self._findings), None))

    def _name_lines(self, cure: Cure) -> None:
        assert self._search is not None
        stores = self._search.places.stores_weights
        weights = any(
            isinstance(edit, Fp32Weights | Fp32Argument)
            or (isinstance(edit, Block) and stores(edit.statement))
            for edit in cure.edits
        )
        self.result.lines = answer.lines_of(cure, self._sources)
        finding = answer.mechanism(cure, self._sources, self._findings, weights)
        self._explain_by(finding or self._ended_by_patch, METHOD_LESSON)

    def _confirm(self, patch: Trial | None) -> None:
        """Spend the runs that are left on the program as it is, in turn with the patched one."""
        runs = self._runs
        budget = self._search.budget if self._search else run_budget(candidates=1)
        times = confirmations(budget - runs.count)
        runs.expect(times)
        for number in range(times):
            if patch is None or number % 2 == 0:
                self._expect_as_before(runs.run(f"{AS_IT_IS}, again", Trial()))
            else:
                self._confirm_patch(replace(patch, watch=number == 1 and bool(self._findings)))

    def _confirm_patch(self, patch: Trial) -> None:
        outcome = self._runs.run("the patch, again", patch)
        if failure := self._runs.failure(outcome):
            raise _ComesAndGoes(verdicts.comes_and_goes(f"patched {self._noun}", None, failure))
        if patch.watch and not self._findings_of(outcome):
            self._ended_by_patch = self._findings[0]

    # The result

    def _say(self, verdict: str, summary: str) -> None:
        self.result.verdict, self.result.summary = verdict, summary

    def _explain_by(self, finding: Finding | None, lesson: str | None = None) -> None:
        self.result.finding, self.result.lesson = finding, finding.lesson if finding else lesson

    def _findings_of(self, outcome: Outcome) -> list[Finding]:
        original = self._runs.subject.scratch.original
        findings = outcome.report.findings if outcome.report else []
        return [replace(f, file=f.file and original(f.file)) for f in findings]

    def _cut_short(self, reason: str) -> None:
        result = self.result
        result.summary = f"{result.summary} {reason}".strip()
        if self._search and self._search.narrowest:
            result.notes.append(verdicts.so_far(self._search.narrowest, self._sources))
