"""What lesson 07 uses."""

from ampteach.diagnose.report import Report
from ampteach.teaching.display.curves import plot_runs
from ampteach.teaching.display.tables import Table
from ampteach.teaching.exercises.checker import check
from ampteach.teaching.figures.headroom import plot_headroom
from ampteach.teaching.figures.tokens import plot_tokens
from ampteach.teaching.notebook.lesson import start
from ampteach.teaching.notebook.mysteries import Folded, progress
from ampteach.teaching.notebook.statements import expect, title
from ampteach.training.record import Run

__all__ = [
    "Folded",
    "Report",
    "Run",
    "Table",
    "check",
    "expect",
    "plot_headroom",
    "plot_runs",
    "plot_tokens",
    "progress",
    "start",
    "title",
]
