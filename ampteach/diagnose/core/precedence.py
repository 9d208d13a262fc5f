"""Which finding comes first, which hides which, and in what order the causes are asked.

These tables are the only place that ranks one cause against another. A kind or an explaining
method that has no row here is refused when its file is imported.
"""

from typing import NamedTuple


class Row(NamedTuple):
    hidden_by: tuple[str, ...] = ()  # after a finding of one of these, it is only their effect
    replaces: tuple[str, ...] = ()  # it may stand in for these as the origin of an inf or a NaN
    last: bool = False  # it is listed after all causes, even if it began before them


# What other checks may ask about a kind. They name no kind but their own.
OUT_OF_RANGE = "overflow"
UNTRACED = "untraced"  # the origin was not seen
UNDEFINED = "singularity"
IN_THE_DATA = "bad_input"
# A sound metric is NaN too if it has nothing to count, or if the data has gaps.
OF_SOUND_METRICS = ("empty_mean", "bad_input", "untraced", "precondition")
OF_16_BITS = ("cancellation", "lost_constant", "lost_epsilon", "rounded_singularity", "underflow")
OF_ONE_ROUNDING = ("cancellation", "underflow")  # a rerun of the forward pass alone shows them
# A line far from the finding's own has decided how the weights are stored.
OF_STORED_WEIGHTS = ("swallowed_update", "fp16_gradients", "optimizer_nan")
SCALER_MISUSES = (
    *("clipped_before_unscale", "kept_scale", "lost_scale", "never_unscaled", "plain_step"),
    *("scaler_misuse", "scaler_rebuilt", "schedule_on_skips", "stale_gradient", "unscaled_twice"),
)


# Among the findings of one step, the one that stands higher here comes first.
ROWS = {
    # What torch refuses to run
    "fp16_gradients": Row(),
    "scaler_misuse": Row(),
    "dtype_mismatch": Row(),
    "unsupported_dtype": Row(),
    # Mistakes in the loop
    "scaler_rebuilt": Row(),
    "never_unscaled": Row(replaces=("overflow",)),
    "plain_step": Row(hidden_by=("never_unscaled",)),
    "clipped_before_unscale": Row(),
    "stale_gradient": Row(),
    "unscaled_twice": Row(hidden_by=("stale_gradient", "scaler_misuse")),
    "lost_scale": Row(),
    "kept_scale": Row(),
    "stale_weight_cache": Row(),
    "no_gradient": Row(),
    "rounded_state": Row(replaces=("optimizer_nan",)),
    "divergence": Row(
        hidden_by=("rounded_state", "kept_scale", "never_unscaled", "plain_step"),
        replaces=("overflow",),
    ),
    # Where an inf or a NaN first appears
    "bad_input": Row(replaces=("bad_input", "untraced")),
    "empty_mean": Row(),
    "precondition": Row(),
    "lost_constant": Row(),
    "lost_epsilon": Row(),
    "cancellation": Row(),
    "rounded_singularity": Row(),
    "underflow": Row(),
    "overflow": Row(),
    "masked_row": Row(),
    "leaked_mask": Row(),
    "singularity": Row(),
    "masked_singularity": Row(replaces=("singularity", "overflow")),
    "optimizer_nan": Row(),
    "untraced": Row(),
    # What follows from an inf or a NaN
    "poisoned_buffer": Row(),
    "schedule_on_skips": Row(hidden_by=("scaler_rebuilt", "stale_gradient", "scale_collapse")),
    "scale_collapse": Row(last=True),
    # Rounding that leaves every number finite
    "gradient_underflow": Row(hidden_by=("scale_collapse",)),
    "merged_integers": Row(),
    "lost_resolution": Row(),
    "swallowed_update": Row(),
    "swallowed_sum": Row(),
    "amplified_rounding": Row(),
    "different_path": Row(),
    # Symptoms
    "non_finite_state": Row(hidden_by=("optimizer_nan", "rounded_state"), last=True),
    "lost_batches": Row(last=True),
    "lost_updates": Row(hidden_by=("scale_collapse",), last=True),
    "standing_still": Row(
        hidden_by=("swallowed_update", "gradient_underflow", "no_gradient"), last=True
    ),
}

# For each question, the methods that are asked, in this order. The first answer stands.
ASKED = {
    "Birth": (
        "Untraced.inside_an_opaque_call",
        "Untraced.out_of_an_unread_tensor",
        "Leftovers.added_to",
        "LostEpsilon.explain",
        "Precondition.explain",
        "RoundedUpstream.explain",
        "EmptyMean.explain",
        "LostConstant.explain",
        "Overflow.explain",
        "MaskedSingularity.infinite_derivative",
        "Singularity.explain",
    ),
    "Worsening": (
        "Precondition.masked_label",
        "LostConstant.explain",
        "Overflow.explain",
        "MaskedRow.explain",
        "Singularity.from_infinity",
    ),
    "Comeback": ("MaskedSingularity.infinite_value",),
    "Arrival": (
        "PoisonedBuffer.out_of_a_buffer",
        "Untraced.from_elsewhere",
        "LeakedMask.written",
        "Untraced.from_an_earlier_step",
        "BadInput.written",
    ),
    "Passage": ("LeakedMask.reduced",),
    "Damage": (
        "NormalOverflow.stopped_on",
        "Dependence.wrecked",
        "BadInput.from_the_start",
        "PlainStep.applied",
        "RoundedState.explain",
        "Divergence.explain",
        "Untraced.without_origin",
    ),
}
