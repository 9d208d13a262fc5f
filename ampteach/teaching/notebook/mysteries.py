"""Lesson 07's mysteries: a report that stays folded, and the reader's progress."""

from collections.abc import Sequence
from dataclasses import dataclass

from ampteach.diagnose.report import Report
from ampteach.teaching.display import style
from ampteach.teaching.display.tables import Table
from ampteach.teaching.notebook.statements import fail_a_test

SOLVED = "Solved: watch finds no fault now."


@dataclass(repr=False)
class Folded:
    """A report that stays folded until the reader asks for it, since it gives the answer away."""

    report: Report

    def _repr_html_(self) -> str:
        inside = self.report._repr_html_()
        folded = f"<details><summary>Show what watch found</summary>{inside}</details>"
        if self.report.findings:
            return folded
        return f'<p role="status"><b style="color:{style.GREEN}">✓</b> <b>{SOLVED}</b></p>{folded}'

    def __repr__(self) -> str:
        return (
            "Folded: print the report to see what watch found." if self.report.findings else SOLVED
        )


def progress(reports: Sequence[Report], kinds: Sequence[str]) -> Table:
    """Which mysteries are solved. `kinds` has the first finding of each before any edit."""
    rows = []
    for number, (report, kind) in enumerate(zip(reports, kinds, strict=True), start=1):
        if not report.findings:
            state = f"✓ {SOLVED}"
        elif report.findings[0].kind == kind:
            state = "Not solved yet."
        else:
            state = "Changed: watch now reports a different fault first. Unfold its report."
        if [finding.kind for finding in report.findings[:1]] != [kind]:
            fail_a_test(f"Mystery {number} has its fault.")
        rows.append((number, state))
    solved = sum(not report.findings for report in reports)
    return Table(["mystery", "state"], rows, f"You have solved {solved} of {len(reports)}.")
