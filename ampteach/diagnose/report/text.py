"""A report in words."""

import textwrap
from collections.abc import Iterator
from typing import Any

from ampteach.diagnose.core.faults import KINDS
from ampteach.diagnose.core.files import name_of_line, short_path
from ampteach.diagnose.core.loop.summary import NOT_SEEN, USABLE, Headroom
from ampteach.diagnose.report.fields import FindingFields, ReportFields

WIDTH = 86
SHOWN_LAYERS, SHOWN_OPTIMIZERS = 3, 4
CODE_ROWS = ("code", "fix", "next")
OBSERVATIONS_TITLE = "Observations: these were measured, but sound training can show them too"
REPLAY_TITLE = "To run the first damaged step again"
HEADROOM_TITLE = "Largest matmul and convolution outputs, by module"


def _counts_losses(report: ReportFields) -> bool:
    kinds = filter(None, (KINDS.get(finding.kind) for finding in report.findings))
    return any(kind.running_count for kind in kinds)


def heading(finding: FindingFields, observed: bool = False) -> str:
    if (kind := KINDS.get(finding.kind)) is None:
        return finding.kind
    return f"{(observed and kind.observed_heading) or kind.heading} ({kind.name})"


def rows(finding: FindingFields) -> dict[str, str]:
    named = {
        "when": _when(finding),
        "where": _where(finding),
        "code": finding.source,
        "inside": short_path(finding.library),
        "operands": "; ".join(finding.operands),
        "cause": finding.cause,
        "reached": ", ".join(finding.damage),
        "fix": finding.fix,
        "lesson": finding.lesson and f"{finding.lesson}.ipynb (run `ampteach lab` to read it)",
    }
    return {name: text for name, text in named.items() if text}


def numbered(
    findings: list[FindingFields], observed: bool = False
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each one's heading and rows. A fix that several of them share is given once."""
    noun, first_with = "observation" if observed else "finding", dict[str, int]()
    labels = {"cause": "measured", "fix": "next"} if observed else {}
    for number, finding in enumerate(findings, start=1):
        named = rows(finding)
        if finding.fix and (first := first_with.setdefault(finding.fix, number)) != number:
            named["fix"] = f"as for {noun} {first}"
        title = f"{number}. {heading(finding, observed)}"
        yield title, {labels.get(k, k): v for k, v in named.items()}


def _when(finding: FindingFields) -> str:
    parts = [f"step {finding.step}"]
    if finding.micro_batch is not None:
        parts.append(f"its micro-batch {finding.micro_batch} (micro-batch {finding.batch} in all)")
    parts.append(finding.phase)
    if finding.rank is not None:
        others = f" (also on {_ranks(finding.also_on)})" if finding.also_on else ""
        parts.append(f"rank {finding.rank}{others}")
    if finding.count > 1:
        parts.append(f"seen on {finding.count} of the steps that were checked")
    return ", ".join(parts)


def _ranks(ranks: list[int]) -> str:
    if len(ranks) > 2 and ranks == list(range(ranks[0], ranks[-1] + 1)):
        return f"ranks {ranks[0]} to {ranks[-1]}"
    return f"rank{'' if len(ranks) == 1 else 's'} {', '.join(map(str, ranks))}"


def _where(finding: FindingFields) -> str:
    parts = []
    if finding.file:
        parts.append(name_of_line(finding.file, finding.line, finding.cell))
    if finding.module:
        parts.append(f"module {finding.module}")
    if finding.op:
        parts.append(f"operator {finding.op}")
    return ", ".join(parts)


def headline(report: ReportFields[Any]) -> str:
    count = len(report.findings)
    ranks = report.all_ranks()
    rank = f" on {_ranks(ranks)}" if ranks else ""
    found = _counted(count, "finding")
    spoiled = [part for part, verdict in report.state.items() if verdict not in (USABLE, NOT_SEEN)]
    if count and report.ranks:
        first = report.findings[0]
        born = f"; the first one began on rank {first.rank}" if not first.also_on else ""
        sentences = [f"{found} in the merged report of {_ranks(ranks)}{born}."]
    elif count:
        sentences = [f"{found}{rank}."]
    elif report.ignored:
        sentences = [f"Every finding{rank} is of a kind that you ignore."]
    elif spoiled:
        sentences = [f"The training state{rank} is damaged."]
    elif report.caveat:
        sentences = [f"{report.caveat} This is {_ranks(ranks)}." if ranks else report.caveat]
    else:
        sentences = [f"No finding in what was checked{rank}."]
    if report.observations:
        sentences.append(f"{_counted(len(report.observations), 'observation')}.")
    if report.ignored:
        sentences.append(f"Ignored: {', '.join(dict.fromkeys(f.kind for f in report.ignored))}.")
    if spoiled and not count:
        sentences.append(f"See State for the {' and the '.join(spoiled)}.")
    if report.attempted:
        each = "; ".join(f"{u.optimizer}: {u.applied} of {u.attempted}" for u in report.updates)
        detail = f" ({each})" if 1 < len(report.updates) <= SHOWN_OPTIMIZERS else ""
        if report.applied == report.attempted and _counts_losses(report):
            detail += ", but see below for what was lost"
        sentences.append(f"{report.applied} of {report.attempted} updates were applied{detail}.")
    if report.ended_by:
        sentences.append(f"The loop ended with {report.ended_by}.")
    if report.emulated:
        sentences.append("CUDA was emulated on the CPU.")
    if report.running:
        sentences.append("The loop was still running when this was written.")
    if report.caveat and (count or report.ignored or spoiled):
        sentences.append(report.caveat)
    return " ".join(sentences)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def of_headroom(layer: Headroom) -> str:
    if layer.overflowed:
        return f"above the largest {layer.dtype} number: it overflowed"
    share = "under 0.01%" if layer.share < 1e-4 else f"{layer.share:.2%}"
    return f"{layer.forward:.3g}, {share} of the largest {layer.dtype} number"


def of_state(report: ReportFields[Any]) -> list[str]:
    return [f"{name}: {verdict}" for name, verdict in report.state.items()]


def of_finding(finding: FindingFields) -> str:
    return _block(heading(finding), rows(finding))


def _block(title: str, named: dict[str, str]) -> str:
    lines = [title]
    for name, text in named.items():
        verbatim = name in (*CODE_ROWS, "where", "inside")
        parts = text.splitlines() if verbatim else textwrap.wrap(text, WIDTH)
        lines += [f"   {'' if i else name:9}{part}" for i, part in enumerate(parts)]
    return "\n".join(lines)


def of_report(report: ReportFields[Any]) -> str:
    parts = [headline(report), *(_block(*one) for one in numbered(report.findings))]
    if report.observations:
        observations = numbered(report.observations, observed=True)
        parts += [OBSERVATIONS_TITLE, *(_block(*one) for one in observations)]
    layers = report.headroom[:SHOWN_LAYERS]
    sections = {
        "State": of_state(report),
        REPLAY_TITLE: (report.replay or "").splitlines(),
        HEADROOM_TITLE: [f"{layer.module}: {of_headroom(layer)}" for layer in layers],
        "Not checked": report.not_checked,
    }
    parts += ["\n   ".join([title, *lines]) for title, lines in sections.items() if lines]
    return "\n\n".join(parts)
