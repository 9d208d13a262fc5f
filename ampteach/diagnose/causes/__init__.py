"""The checks that give a cause, by family. To add one, see docs/contributing.md."""

from ampteach.diagnose.causes import autocast, nonfinite, refusals, rounding, scaler

__all__ = ["autocast", "nonfinite", "refusals", "rounding", "scaler"]
