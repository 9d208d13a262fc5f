"""What lesson 07 uses."""

from ampteach.diagnose.report import Report
from ampteach.teaching.curves import plot_runs
from ampteach.teaching.exercises.checker import check
from ampteach.teaching.headroom import plot_headroom
from ampteach.teaching.lesson import start
from ampteach.teaching.mysteries import Folded, progress
from ampteach.teaching.statements import expect, title
from ampteach.teaching.tables import Table
from ampteach.teaching.tokens import plot_tokens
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
