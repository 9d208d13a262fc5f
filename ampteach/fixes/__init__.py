"""Fixes to take home. Each file or folder here needs only torch, so you can copy it."""

from ampteach.requirements import require_torch

require_torch()

from ampteach.fixes.balance import LossGradients, balance_losses, measure_loss_gradients
from ampteach.fixes.bf16_adamw import BF16AdamW, stochastic_round
from ampteach.fixes.fp32 import cast_except, fp32_island, in_fp32
from ampteach.fixes.freeze import freeze_batchnorm, unfreeze_batchnorm
from ampteach.fixes.guard import BatchNormGuard
from ampteach.fixes.masked_loss import global_masked_mean
from ampteach.fixes.recalibrate import recalibrate_batchnorm
from ampteach.fixes.rescale import rescale_filters
from ampteach.fixes.scale_floor import ScaleCollapseError, stop_if_scale_collapsed
from ampteach.fixes.step_guard import NonFiniteGradientsError, StepGuard

__all__ = [
    "BF16AdamW",
    "BatchNormGuard",
    "LossGradients",
    "NonFiniteGradientsError",
    "ScaleCollapseError",
    "StepGuard",
    "balance_losses",
    "cast_except",
    "fp32_island",
    "freeze_batchnorm",
    "global_masked_mean",
    "in_fp32",
    "measure_loss_gradients",
    "recalibrate_batchnorm",
    "rescale_filters",
    "stochastic_round",
    "stop_if_scale_collapsed",
    "unfreeze_batchnorm",
]
