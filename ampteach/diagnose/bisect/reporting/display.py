"""A result as text and as HTML. In HTML, all that comes from the reader's program is escaped."""

import textwrap
from html import escape
from typing import Any

from ampteach.diagnose.core.files import name_of_line
from ampteach.diagnose.report.html import code, table
from ampteach.diagnose.report.text import WIDTH

PAGE = WIDTH + 9  # with the column of names
SHOWN_MODULES = 4


def text(result: Any) -> str:
    rows, facts = _controls(result), []
    width = max((len(name) for name, _ in rows), default=0)
    controls = [f"{name:{width}}  {_shortened(end, PAGE - width - 2)}" for name, end in rows]
    for name, value in _facts(result):
        verbatim = name in ("line", "code", "fix")
        pieces = value.splitlines() if verbatim else textwrap.wrap(value, WIDTH)
        facts += [f"{'' if i else name:9}{piece}" for i, piece in enumerate(pieces)]
    parts = [_filled(_headline(result)), "\n".join(facts), "\n".join(controls)]
    parts += [_filled(" ".join(result.notes)), (result.patch or "").rstrip("\n"), _footer(result)]
    return "\n\n".join(filter(None, parts))


def _filled(paragraph: str) -> str:
    return textwrap.fill(paragraph, PAGE, break_long_words=False, break_on_hyphens=False)


def _shortened(line: str, width: int) -> str:
    return line if len(line) <= width else f"{line[: width - 3]}..."


def html(result: Any) -> str:
    return (
        f"<p><b>{escape(_headline(result))}</b></p>"
        + _table(_facts(result), verbatim=("code", "fix"))
        + ("<p><b>Controls</b></p>" if result.controls else "")
        + _table(_controls(result))
        + "".join(f"<p>{escape(note)}</p>" for note in result.notes)
        + (code(result.patch) if result.patch else "")
        + f"<p><small>{escape(_footer(result))}</small></p>"
    )


def _table(rows: list[tuple[str, str]], verbatim: tuple[str, ...] = ()) -> str:
    return table((k, code(v) if k in verbatim else escape(v)) for k, v in rows) if rows else ""


def _headline(result: Any) -> str:
    return f"{result.summary} (verdict: {result.verdict})"


def _controls(result: Any) -> list[tuple[str, str]]:
    rows = [("as it is", f"fails: {result.symptom}")] if result.symptom else []
    for name, passed in result.controls.items():
        end, detail = "passes" if passed else "fails", result.details.get(name)
        rows.append((name, f"{end}: {detail}" if detail else end))
    return rows


def _facts(result: Any) -> list[tuple[str, str]]:
    facts = []
    for line in result.lines:
        facts += [("line", name_of_line(line.file, line.line, line.cell)), ("code", line.source)]
        if line.modules:
            more = len(line.modules) - SHOWN_MODULES
            shown = ", ".join(name or "the whole model" for name in line.modules[:SHOWN_MODULES])
            facts.append(("parts", f"{shown} and {more} more" if more > 0 else shown))
    if (share := result.share_in_16_bits) is not None:
        percent = f"{share:.1%}" if 0.99 < share < 1 else f"{share:.0%}"
        facts.append(("cost", f"With the patch, {percent} of the matmul work is in 16 bits."))
    if finding := result.finding:
        place = name_of_line(finding.file, finding.line, finding.cell) if finding.file else ""
        if place and not result.lines:
            facts += [("line", place), ("code", finding.source)]
        where = f" at {place}" if place and result.lines else ""
        facts.append(("cause", f"watch finds {finding.kind}{where}. {finding.cause}"))
        facts += [] if result.share_in_16_bits else [("fix", finding.fix)]
    return [fact for fact in [*facts, ("lesson", result.lesson)] if fact[1]]


def _footer(result: Any) -> str:
    emulated = " CUDA was emulated on the CPU." if result.emulated else ""
    runs = f"{result.runs} run{'' if result.runs == 1 else 's'}"
    return f"{runs} in {result.seconds:.0f} s, with the seeds fixed.{emulated}"
