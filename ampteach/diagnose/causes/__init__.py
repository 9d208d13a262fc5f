"""The checks that give a cause, a folder for each family."""

from ampteach.diagnose.causes import scaler

__all__ = ["scaler"]
