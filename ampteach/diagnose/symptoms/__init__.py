"""What happened to a run, whatever the cause: counts, which need no guess.

Harm beyond doubt is a finding, which is listed after the causes that `causes` has proved. What
sound code can also show is an observation. A run that is too short to tell gets a caveat in the
headline. Importing a file registers its check.
"""

from ampteach.diagnose.symptoms import (  # noqa: F401
    divergence,
    hidden_values,
    left_out,
    lost_batches,
    lost_updates,
    metrics,
    outputs,
    sixteen_bits,
    spent_schedule,
    standing_still,
    training_state,
    undone_updates,
    unused_passes,
    zero_gradients,
)
