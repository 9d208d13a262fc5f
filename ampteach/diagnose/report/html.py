"""A report as HTML. Everything that comes from the reader's program is escaped."""

import math
import os
from collections.abc import Iterable
from html import escape
from typing import Any
from urllib.parse import quote

from ampteach.diagnose.core.loop.summary import Headroom
from ampteach.diagnose.report import text
from ampteach.diagnose.report.fields import FindingFields, ReportFields

BAR_OCTAVES = 16  # the bar is full at the dtype's largest number, and empty 2^16 times below it
YELLOW_FROM, RED_FROM = 12, 15  # octaves: a sixteenth and a half of that number


def of_finding(finding: FindingFields) -> str:
    return _block(text.heading(finding), text.rows(finding))


def _block(title: str, named: dict[str, str]) -> str:
    rows = {name: escape(value) for name, value in named.items()}
    for name in rows.keys() & text.CODE_ROWS:
        rows[name] = code(named[name])
    # A link can only lead to a lesson in the reader's own folder, where `ampteach lab` puts them.
    if os.path.isfile(notebook := named.get("lesson", "").partition(" ")[0]):
        rows["lesson"] = f'<a href="{quote(notebook, safe="")}">{escape(notebook)}</a>'
    return f"<p><b>{escape(title)}</b></p>{table(rows.items())}"


def of_report(report: ReportFields[Any]) -> str:
    bars = {layer.module: _bar(layer) for layer in report.headroom[: text.SHOWN_LAYERS]}
    folded = {text.REPLAY_TITLE: code(report.replay)} if report.replay else {}
    if bars:
        folded[text.HEADROOM_TITLE] = table(bars.items())
    folded["Not checked"] = items(report.not_checked)
    return (
        f"<p><b>{escape(text.headline(report))}</b></p>"
        + "".join(_block(*one) for one in text.numbered(report.findings))
        + (f"<p><b>{text.OBSERVATIONS_TITLE}</b></p>" if report.observations else "")
        + "".join(_block(*one) for one in text.numbered(report.observations, observed=True))
        + items(text.of_state(report))
        + "".join(f"<details><summary>{k}</summary>{v}</details>" for k, v in folded.items())
    )


def _bar(layer: Headroom) -> str:
    share = 1 if layer.overflowed else min(max(layer.share, 2.0**-BAR_OCTAVES), 1)
    limits = f'max="{BAR_OCTAVES}" low="{YELLOW_FROM}" high="{RED_FROM}" optimum="0"'
    value = BAR_OCTAVES + math.log2(share)
    return f'<meter {limits} value="{value:.1f}"></meter> {escape(text.of_headroom(layer))}'


def code(source: str) -> str:
    font = "font-family:var(--jp-code-font-family,monospace)"
    return f'<pre style="margin:0;white-space:pre-wrap;{font}">{escape(source)}</pre>'


def items(lines: list[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"


def table(rows: Iterable[tuple[str, str]]) -> str:
    """Names are text, and values are HTML."""
    look = 'style="text-align:left;vertical-align:top;padding:0.2em 1em 0.2em 0"'
    cells = (f"<th {look}>{escape(name)}</th><td {look}>{v}</td>" for name, v in rows)
    body = "".join(f"<tr>{row}</tr>" for row in cells)
    return f'<table style="margin-left:0">{body}</table>'
