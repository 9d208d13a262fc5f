"""A report that stays folded until the reader asks for it."""

from dataclasses import dataclass

from ampteach.diagnose.report import Report


@dataclass(repr=False)
class Folded:
    report: Report

    def _repr_html_(self) -> str:
        inside = self.report._repr_html_()
        return f"<details><summary>Show what watch found</summary>{inside}</details>"

    def __repr__(self) -> str:
        return "Folded: print the report to see what watch found."
