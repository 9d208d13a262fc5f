"""A report that stays folded until the reader asks for it."""

from dataclasses import dataclass

from ampteach.diagnose.report import Report


@dataclass(repr=False)
class Folded:
    report: Report

    def _repr_html_(self) -> str:
        return f"<details><summary>Show what watch found</summary>{self.report._repr_html_()}</details>"

    def __repr__(self) -> str:
        return "Folded: print the report to see what watch found."
