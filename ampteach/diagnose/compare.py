"""`compare`: which layer makes a 16-bit result differ from the fp32 one?"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ampteach.diagnose.core.tensors import HALF, NAMES
from ampteach.diagnose.rerun.comparison import Comparison, Layer
from ampteach.diagnose.rerun.distance import ORDINARY
from ampteach.diagnose.rerun.judge import Judge
from ampteach.diagnose.rerun.layers import Aligned, Errors, Shadowed
from ampteach.diagnose.rerun.trial import Trial, joint_error
from ampteach.errors import UsageError

_SCALES = (2.0**16, 2.0**12, 2.0**8, 2.0**4, 1.0)  # tried in turn, as a GradScaler backs off


def compare(
    model: nn.Module,
    run: Callable[[Any], Any],
    dtype: torch.dtype | None = None,
    *,
    autocast: bool = True,
    gradients: bool = False,
    loss_scale: float | None = None,
) -> Comparison:
    """Run `run(model)` in 16 bits and in fp32, and find the modules and lines that lose accuracy.

    `run` is called several times, each time with a fresh copy of the model, and returns tensors.
    `dtype` is by default that of the model's 16-bit weights, or else bfloat16. Without `autocast`,
    the weights, the buffers and the model's inputs are cast to it. With `gradients`, those of the
    returned loss are compared too; for fp16 a `loss_scale` is found unless you give one.
    """
    trial = _checked(model, run, dtype, autocast, gradients, loss_scale)
    reference = trial.in_fp32()
    if gradients and loss_scale is None and trial.dtype == torch.float16:
        trial = _with_fitting_scale(trial)
    whole, aligned = Shadowed(trial.dtype), Aligned(trial.dtype)
    outcome = trial.in_16_bits(observer=whole)
    trial.in_16_bits(observer=aligned)
    judge = Judge(trial, reference, outcome, whole.final_error)
    judge.weigh(list(aligned.suspects.values()))

    norms = outcome.gradient_errors(reference)
    cure = judge.cure
    fixed_norms = list(cure.outcome.gradient_errors(reference).values()) if cure else []
    return Comparison(
        error=outcome.output_error(reference) if judge.sound else math.nan,
        layers=_layers(model, whole.errors, aligned.errors, norms),
        findings=judge.findings(),
        keep_in_fp32=list(cure.keep.names) if cure else [],
        fix=trial.code(cure.keep) if cure else "",
        fixed_error=cure.outcome.output_error(reference) if cure else None,
        gradient_error=joint_error(list(norms.values())) if gradients else None,
        fixed_gradient_error=joint_error(fixed_norms) if gradients and cure else None,
        loss_scale=trial.loss_scale if gradients else None,
        setup=f"{NAMES[trial.dtype]} {'autocast' if autocast else 'weights'}",
        ordinary=ORDINARY[trial.dtype],
        verdict=judge.verdict() if whole.narrow_calls else "No operator ran in 16 bits.",
        not_checked=_gaps(trial, whole),
    )


def _checked(
    model: Any, run: Any, dtype: Any, autocast: bool, gradients: bool, loss_scale: Any
) -> Trial:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch Module, got {type(model).__name__}")
    if not callable(run) or isinstance(run, nn.Module):
        raise UsageError(
            f"run must be a function such as lambda model: model(x), got {type(run).__name__}"
        )
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        raise UsageError(f"model is a {type(model).__name__}; pass model.module")
    if isinstance(model, torch.jit.ScriptModule):
        raise UsageError(
            "model is TorchScript, whose modules cannot be observed; pass the original"
        )
    state = [*model.parameters(), *model.buffers()]
    if any(map(is_lazy, state)) or any(t.is_meta for t in state):
        raise UsageError("the model has weights without values; load them, or run it once first")
    if dtype is None:
        dtype = next((p.dtype for p in model.parameters() if p.dtype in HALF), torch.bfloat16)
    if not isinstance(dtype, torch.dtype) or dtype not in HALF:
        raise UsageError(f"dtype must be torch.float16 or torch.bfloat16, got {dtype!r}")
    if loss_scale is not None:
        if not gradients:
            raise UsageError("loss_scale applies to gradients; add gradients=True")
        if not isinstance(loss_scale, int | float) or not 0 < loss_scale < math.inf:
            raise UsageError(f"loss_scale must be a number above 0, got {loss_scale!r}")
    if gradients and torch.is_inference_mode_enabled():
        raise UsageError("gradients=True cannot work inside torch.inference_mode()")
    devices = [t.device for t in state]
    device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
    return Trial(model, run, dtype, autocast, gradients, device, float(loss_scale or 1))


def _with_fitting_scale(trial: Trial) -> Trial:
    for scale in _SCALES:
        trial = replace(trial, loss_scale=scale)
        if all(g.isfinite().all() for g in trial.in_16_bits().gradients.values()):
            break
    return trial


def _layers(
    model: nn.Module,
    whole: dict[str | None, Errors],
    aligned: dict[str | None, Errors],
    norms: dict[str, tuple[float, float]],
) -> list[Layer]:
    by_module: dict[str, list[tuple[float, float]]] = {}
    for name, pair in norms.items():
        by_module.setdefault(name.rpartition(".")[0], []).append(pair)
    return [
        Layer(
            module=name,
            type=type(model.get_submodule(name)).__name__,
            own=aligned.get(name, Errors()).own,
            inherited=errors.inherited,
            error=errors.output,
            own_gradient=aligned.get(name, Errors()).own_gradient,
            gradient_error=joint_error(by_module[name]) if name in by_module else None,
        )
        for name, errors in whole.items()
        if name is not None
    ]


def _gaps(trial: Trial, whole: Shadowed) -> list[str]:
    gaps = ["Inputs other than this one, and whether an error of this size matters for your task."]
    if not trial.gradients:
        gaps.append("Gradients: pass gradients=True.")
    if any(p.dtype in HALF for p in trial.model.parameters()):
        gaps.append("The rounding of the weights: they were 16-bit already, in the fp32 run too.")
    if trial.device.type == "cpu":
        gaps.append(
            "A GPU: this ran on the CPU, whose autocast follows CUDA's rules only inside "
            "ampteach.emulate_cuda()."
        )
    if skipped := sorted(whole.shadows.unfollowed):
        gaps.append(
            f"What happens inside {', '.join(skipped)}: that error counts in the total, but is "
            "not attributed to any layer."
        )
    return gaps
