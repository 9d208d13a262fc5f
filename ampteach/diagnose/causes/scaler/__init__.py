"""Faults in the use of a GradScaler. Importing a check registers it."""

from ampteach.diagnose.causes.scaler import (
    collapse,
    dependence,
    leftovers,
    plain_step,
    rebuilt,
    schedule,
)

__all__ = ["collapse", "dependence", "leftovers", "plain_step", "rebuilt", "schedule"]
