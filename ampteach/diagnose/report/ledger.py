"""The findings of one watch. Only the ledger merges faults and hides their effects."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ampteach.diagnose.core.faults import KINDS, OUTPUT, Fault, Moment
from ampteach.diagnose.core.loop.optimizers import OptimizerRecord
from ampteach.diagnose.core.loop.run import Run, Stage
from ampteach.diagnose.core.loop.summary import Summary
from ampteach.diagnose.core.precedence import ROWS
from ampteach.diagnose.report.data import Finding, Report
from ampteach.diagnose.report.fields import Updates
from ampteach.diagnose.report.findings import finding_of
from ampteach.diagnose.report.merge import importance

MOST_FINDINGS = MOST_OPTIMIZERS = 20
_BISECT_SCRIPT = (
    "# If the result is bad, let the script fail on it, or add --metric. This then decides\n"
    "# whether 16 bits are the cause:\n"
    "ampteach bisect {}"
)
_BISECT_FUNCTION = (
    "# If the result is bad, this decides whether 16 bits are the cause. run() trains from\n"
    "# scratch, and returns False on a bad result. For a script: ampteach bisect SCRIPT\n"
    "ampteach.bisect(run)"
)


@dataclass
class _Entry:
    fault: Fault  # the first of its kind on its line
    source: str
    last_seen: Moment
    steps: int = 1
    passes: int = 1  # forward passes, which stand for steps where nothing is trained
    damage: list[str] = field(default_factory=list)


def _key(fault: Fault) -> tuple[object, ...]:
    site = fault.site
    return (fault.kind,) if KINDS[fault.kind].only_once else (fault.kind, site.file, site.line)


class Ledger:
    def __init__(self, run: Run, ignore: Collection[str] = ()) -> None:
        self.run, self._ignore = run, ignore
        self.accumulates = False  # whether an update has had more than one backward pass
        self._entries: dict[tuple[object, ...], _Entry] = {}
        self._new: list[_Entry] = []
        self._updates: deque[Updates] = deque(maxlen=MOST_OPTIMIZERS)
        self._updates_of: WeakKeyDictionary[OptimizerRecord, Updates] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return any(key[0] not in self._ignore for key in self._entries)

    def add(self, fault: Fault, seen: Moment) -> None:
        if self.run.stage is Stage.DAMAGED and fault.phase != "loop":
            return  # once the weights are ruined, every number is noise
        if self._is_effect(fault):
            return
        if (entry := self._entries.get(_key(fault))) is None:
            ignored = fault.kind in self._ignore  # those must not crowd out the others
            if sum((key[0] in self._ignore) == ignored for key in self._entries) == MOST_FINDINGS:
                self.run.note(f"Only the first {MOST_FINDINGS} findings were kept.")
                return
            self.see_rank()
            self._drop_effects(fault)
            entry = self._entries[_key(fault)] = _Entry(fault, finding_of(fault).source, seen)
            self._new.append(entry)
        if KINDS[fault.kind].running_count:
            entry.fault = fault
            return
        entry.steps += seen.step != entry.last_seen.step
        entry.passes += seen.forward_passes != entry.last_seen.forward_passes
        entry.last_seen = seen
        if fault.reached and fault.reached not in entry.damage:
            entry.damage.append(fault.reached)

    def _is_effect(self, fault: Fault) -> bool:
        return any(key[0] in ROWS[fault.kind].hidden_by for key in self._entries)

    def _drop_effects(self, cause: Fault) -> None:
        """An effect may be noticed just before its cause."""
        for fault in [entry.fault for entry in self._entries.values()]:
            if cause.kind in ROWS[fault.kind].hidden_by and fault.when.step >= cause.when.step:
                self.retract(fault)

    def retract(self, fault: Fault) -> None:
        self._entries.pop(_key(fault), None)

    def supersede(self, untraced: Fault) -> None:
        """Damage like this has come again, and its birth has now been traced."""
        entry = self._entries.get(_key(untraced))
        if entry and entry.fault.when == untraced.when:  # or it also stands for earlier damage
            self.retract(untraced)
            self.run.note(
                f"Whether the damage at step {self.run.step_number(untraced.when)} had the same "
                "cause as what was traced after it."
            )

    def see_rank(self) -> None:
        """The process group may have ended by the time of the report."""
        if dist.is_available() and dist.is_initialized():
            self.run.rank = dist.get_rank()

    def _row(self, optimizer: OptimizerRecord) -> Updates:
        if optimizer not in self._updates_of:
            self._updates.append(Updates(optimizer.name))
            self._updates_of[optimizer] = self._updates[-1]
        return self._updates_of[optimizer]

    def count_attempt(self, optimizer: OptimizerRecord) -> None:
        self._row(optimizer).attempted += 1
        self.see_rank()

    def count_applied(self, optimizer: OptimizerRecord) -> None:
        self._row(optimizer).applied += 1

    def _finding(self, entry: _Entry) -> Finding:
        fault = entry.fault
        finding = finding_of(fault, self.run.framework)
        finding.source, finding.damage = entry.source, list(entry.damage)
        finding.step, finding.rank = self.run.step_number(fault.when), self.run.rank
        finding.count = entry.steps if self.run.trains else entry.passes
        # Damage that is seen only at the update may come from any of the step's micro-batches.
        located = fault.node is not None or fault.reached == "the loss"
        trained_on = fault.reached != OUTPUT and fault.phase in ("input", "forward", "backward")
        if self.accumulates and self.run.attempted and located and trained_on:
            finding.micro_batch, finding.batch = fault.when.micro_batch, fault.when.backward_passes
        return finding

    def findings(self, ignored: bool = False) -> list[Finding]:
        entries = (e for key, e in self._entries.items() if (key[0] in self._ignore) == ignored)
        return sorted(map(self._finding, entries), key=importance)

    def _observations(self, faults: list[Fault]) -> list[Finding]:
        """Those that no finding covers, each with the next step in place of a fix."""
        covered = {*self._ignore, *(key[0] for key in self._entries)}
        script = self.run.script
        decide = _BISECT_SCRIPT.format(script) if script else _BISECT_FUNCTION
        observations, observed = [], {fault.kind for fault in faults}
        for fault in faults:
            explained = self._is_effect(fault) or observed & set(ROWS[fault.kind].hidden_by)
            if fault.kind not in covered and not explained:
                observation = self._finding(_Entry(fault, finding_of(fault).source, fault.when))
                decidable = fault.may_be_precision and self.run.coverage.saw_half
                observation.fix = "\n".join(filter(None, [fault.fix, decide * decidable]))
                observations.append(observation)
        return sorted(observations, key=importance)[:MOST_FINDINGS]

    def take_new(self) -> list[Finding]:
        """Those that have been added since the last call."""
        if not self._new:
            return []
        new, self._new = self._new, []
        kept = [entry for entry in new if self._entries.get(_key(entry.fault)) is entry]
        wanted = (entry for entry in kept if entry.fault.kind not in self._ignore)
        return sorted(map(self._finding, wanted), key=importance)

    def report(self, summary: Summary) -> Report:
        run = self.run
        self.see_rank()
        moot = self._entries or run.coverage.gave_up
        caveats = [run.coverage.caveat(traced=run.full), *([] if moot else summary.caveats)]
        return Report(
            findings=self.findings(),
            observations=self._observations(summary.observations),
            ignored=self.findings(ignored=True),
            attempted=self.run.attempted,
            applied=run.applied,
            state=summary.state,
            headroom=summary.headroom,
            not_checked=[*self._limits(), *summary.not_checked, *run.notes],
            level="full" if run.full else "light",
            rank=run.rank,
            caveat=" ".join(filter(None, caveats)) or None,
            updates=[replace(row) for row in self._updates],
            saved=summary.saved,
            replay=summary.replay,
            emulated=run.coverage.emulated,
        )

    def _limits(self) -> list[str]:
        gaps = ["Whether the data, the labels and the loss are the ones that you meant."]
        if self.run.coverage.emulated:
            gaps.append("A real GPU: the emulation has its dtypes, but not its kernels or streams.")
        if not self.run.attempted:
            unseen = "" if self.run.full else " A step inside torch.compile cannot be seen."
            gaps.append(f"Updates: no optimizer step was seen.{unseen}")
        if self.run.full:
            gaps.append("What happens inside fused kernels, data loader workers and other threads.")
        else:
            gaps.append(
                "Individual operators, so most faults that leave every number finite are missed, "
                "such as merged integers, stale weight copies and a loss term without its scale."
            )
        gaps.append(
            "Faults that give no NaN or inf: these are checked only on the first updates and on "
            "every 25th."
        )
        if self.run.full:
            gaps.append(
                'Compiled code: torch.compile, if used, was run eagerly; level="light" keeps it.'
            )
        return gaps
