"""What lesson 00 uses."""

from ampteach.teaching.display.curves import plot_runs
from ampteach.teaching.notebook.lesson import check_set_up, controls, start
from ampteach.teaching.notebook.statements import expect, title

__all__ = ["check_set_up", "controls", "expect", "plot_runs", "start", "title"]
