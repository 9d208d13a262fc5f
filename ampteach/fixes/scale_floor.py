"""Stop a run whose loss scale is collapsing. GradScaler has no floor, and gives no warning."""

import torch


class ScaleCollapseError(RuntimeError):
    """The loss scale has fallen so far that a lower one cannot be the cure."""


def stop_if_scale_collapsed(scaler: torch.amp.GradScaler, floor: float = 2.0**-14) -> None:
    """Raise ScaleCollapseError once the scale is below `floor`. Call it after `scaler.update()`.

    The default is 30 halvings below GradScaler's start. Reading the scale waits for the GPU; a
    call every 50 steps is still in time.
    """
    if not 2.0**-127 <= floor < float("inf"):
        raise ValueError(f"floor must be finite and at least 2**-127, got {floor}")
    if scaler.is_enabled() and not (scale := scaler.get_scale()) >= floor:
        raise ScaleCollapseError(
            f"the loss scale has fallen to {scale:.3g}, below {floor:.3g}: gradients stay "
            "non-finite however far they are scaled down, so the cause is not the scale. Look for "
            "a diverging loss term, an overflow in the forward pass or bad data, and resume from "
            "a checkpoint. At 2**-128 a healthy batch would write NaN into the weights."
        )
