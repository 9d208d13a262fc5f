"""One report from those of several ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ampteach.diagnose.core.loop.coverage import NOTHING_WATCHED
from ampteach.diagnose.core.loop.summary import Headroom, severity
from ampteach.diagnose.core.precedence import ROWS, UNTRACED
from ampteach.diagnose.report.fields import FindingFields, ReportFields

R = TypeVar("R", bound=ReportFields[Any])
_PHASES = ("input", "forward", "backward", "loop", "optimizer")


def importance(finding: FindingFields) -> tuple[object, ...]:
    """Causes come before their effects: by step, and then by kind."""
    if finding.kind not in ROWS:  # from the report of another version
        return False, finding.step, -1
    return ROWS[finding.kind].last, finding.step, list(ROWS).index(finding.kind)


def merge(reports: Sequence[R]) -> R:
    # A process that only starts the workers has nothing to add.
    working = [r for r in reports if r.findings or r.caveat != NOTHING_WATCHED] or [reports[0]]
    working.sort(key=lambda report: report.rank or 0)
    ended_by = next((report.ended_by for report in [*working, *reports] if report.ended_by), None)
    running = any(report.running for report in reports)
    if len(working) == 1:
        return replace(working[0], ended_by=ended_by, running=running)
    findings = _findings([finding for report in working for finding in report.findings])
    furthest = max(working, key=lambda report: report.attempted)
    born_on = findings[0].rank if findings else None
    saving = max(working, key=lambda report: (report.saved is not None, report.rank == born_on))
    return replace(
        furthest,
        findings=findings,
        observations=_findings([one for report in working for one in report.observations]),
        ignored=_findings([one for report in working for one in report.ignored]),
        state={
            part: max((r.state[part] for r in working), key=severity) for part in furthest.state
        },
        headroom=_headroom([layer for report in working for layer in report.headroom]),
        not_checked=list(dict.fromkeys(gap for report in working for gap in report.not_checked)),
        rank=None,
        ranks=sorted({rank for report in working for rank in report.all_ranks()}),
        ended_by=ended_by,
        running=running,
        caveat=furthest.caveat if all(report.caveat for report in working) else None,
        saved=saving.saved,
        replay=saving.replay,
    )


def _earliness(finding: FindingFields) -> tuple[int, bool, int]:
    return finding.step, finding.kind == UNTRACED, _PHASES.index(finding.phase)


def _is_echo(finding: FindingFields, other: FindingFields) -> bool:
    """Whether `finding` only saw what came from `other`'s rank, in gradients or weights."""
    foreign = finding.kind == UNTRACED and other.rank != finding.rank and bool(other.damage)
    at_that_time = finding.step <= other.step + 1 or other.count > 1
    return foreign and at_that_time and _earliness(other) < _earliness(finding)


def _findings(findings: list[FindingFields]) -> list[FindingFields]:
    merged: dict[tuple[object, ...], FindingFields] = {}
    for finding in sorted(findings, key=_earliness):
        if any(_is_echo(finding, other) for other in findings):
            continue
        key = finding.kind, finding.file, finding.line
        if key not in merged:
            merged[key] = replace(finding, also_on=list(finding.also_on))
        elif finding.rank not in (None, merged[key].rank, *merged[key].also_on):
            merged[key].also_on.append(finding.rank)  # type: ignore[arg-type]
    return sorted(merged.values(), key=importance)


def _headroom(layers: list[Headroom]) -> list[Headroom]:
    merged: dict[str, Headroom] = {}
    for layer in sorted(layers, key=lambda one: (not one.overflowed, -one.share)):
        first = merged.setdefault(layer.module, replace(layer))
        first.backward = max(first.backward, layer.backward)
    return list(merged.values())
