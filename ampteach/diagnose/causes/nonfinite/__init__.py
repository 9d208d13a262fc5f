"""Why an inf or a NaN appeared. Importing a check registers it."""

from ampteach.diagnose.causes.nonfinite import (  # noqa: F401
    bad_input,
    damage,
    empty_mean,
    leaked_mask,
    lost_constant,
    lost_epsilon,
    masked_row,
    masked_singularity,
    optimizer_nan,
    overflow,
    poisoned_buffer,
    precondition,
    rounded_upstream,
    singularity,
    untraced,
)
