"""The checks that give a cause, by family. To add one, see docs/contributing.md."""

# Checks hear of an event in the order of their import, and the scaler's go first.
from ampteach.diagnose.causes import scaler

# isort: split
from ampteach.diagnose.causes import autocast, nonfinite, refusals, rounding

__all__ = ["autocast", "nonfinite", "refusals", "rounding", "scaler"]
