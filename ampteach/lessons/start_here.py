"""What lesson 00 uses."""

from ampteach.teaching.curves import plot_runs
from ampteach.teaching.lesson import check_set_up, controls, start

__all__ = ["check_set_up", "controls", "plot_runs", "start"]
