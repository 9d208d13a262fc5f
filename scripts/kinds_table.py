"""Rewrite the tables of kinds in docs/watch.md from the registry of checks."""

import re
from pathlib import Path

from ampteach.diagnose.core.faults import KINDS

PAGE = Path(__file__).parent.parent / "docs/watch.md"
HEAD = "| `kind` | Found when |\n|---|---|\n"
FAMILIES = {
    "Symptoms": "lost_batches lost_updates standing_still non_finite_state poisoned_buffer "
    "divergence no_gradient",
    "Where a NaN or inf comes from": "bad_input overflow underflow singularity masked_singularity "
    "rounded_singularity masked_row leaked_mask empty_mean precondition lost_constant "
    "lost_epsilon optimizer_nan rounded_state untraced",
    "The loss scale": "never_unscaled unscaled_twice clipped_before_unscale lost_scale kept_scale "
    "plain_step stale_gradient scaler_rebuilt schedule_on_skips scale_collapse gradient_underflow",
    "Rounding that gives wrong numbers": "swallowed_update swallowed_sum cancellation "
    "merged_integers lost_resolution stale_weight_cache amplified_rounding different_path",
    "Errors that torch raises": "dtype_mismatch unsupported_dtype fp16_gradients scaler_misuse",
}


def with_current_tables(page: str) -> str:
    if homeless := KINDS.keys() - " ".join(FAMILIES.values()).split():
        raise SystemExit(f"add {', '.join(sorted(homeless))} to FAMILIES in {__file__}")
    tables = ""
    for family, names in FAMILIES.items():
        rows = "".join(f"| `{name}` | {KINDS[name].found_when} |\n" for name in names.split())
        tables += f"### {family}\n\n{HEAD}{rows}\n"
    return re.sub(rf"((### .*\n\n)?{re.escape(HEAD)}(\|.*\n)*\n)+", lambda _: tables, page)


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text("utf-8")), "utf-8")
