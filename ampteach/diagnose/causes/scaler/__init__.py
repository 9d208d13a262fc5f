"""Faults in the use of a GradScaler. Importing a check registers it."""

from ampteach.diagnose.causes.scaler import (  # noqa: F401
    collapse,
    dependence,
    leftovers,
    normal_overflow,
    plain_step,
    rebuilt,
    schedule,
)
