"""`compare`: which layer makes a 16-bit result differ from the fp32 one?

It calls the reader's own model several times (`trial`), and undoes each call (`state`). One pass,
under the engine's fp32 change, is the reference. Two 16-bit passes measure every module
(`layers`). The `judge` weighs those that lose accuracy, by running fixes for them (`search`).
"""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from ampteach.diagnose.compare.comparison import Comparison, Layer, told
from ampteach.diagnose.compare.judge import Judge
from ampteach.diagnose.compare.layers import Aligned, Errors, Shadowed
from ampteach.diagnose.compare.masks import Masks
from ampteach.diagnose.compare.outcome import Outcome, joint_error
from ampteach.diagnose.compare.trial import Pass, Trial
from ampteach.diagnose.core.tensors import HALF, NAMES
from ampteach.diagnose.experiment.distance import ORDINARY
from ampteach.errors import UsageError
from ampteach.precision.emulation import is_emulating

_SCALES = (2.0**16, 2.0**12, 2.0**8, 2.0**4, 1.0)  # tried in turn, as a GradScaler backs off


def compare(
    model: nn.Module,
    run: Callable[[Any], Any],
    dtype: torch.dtype | None = None,
    *,
    autocast: bool | None = None,
    gradients: bool = False,
    loss_scale: float | None = None,
) -> Comparison:
    """Run `run(model)` in 16 bits and in fp32, and find the modules and lines that lose accuracy.

    `run` is called several times with the model itself, which ends as it began. `dtype` is by
    default that of the model's 16-bit weights, or else bfloat16. A model that has such weights runs
    as it is. Any other runs under autocast or, with `autocast=False`, with its weights, buffers and
    inputs cast. With `gradients`, those of the returned loss are compared too; for fp16 a
    `loss_scale` is found unless you give one.
    """
    trial = _checked(model, run, dtype, autocast, gradients, loss_scale)
    reference = trial.in_fp32(wide := Pass())
    fit_scale, asked = gradients and loss_scale is None, trial
    try:
        trial, outcome, whole = _first_pass(trial, fit_scale)
    except (RuntimeError, ValueError) as error:
        if trial.autocast or trial.cast_inputs or "type" not in str(error):
            error.add_note(f"This was raised in {NAMES[trial.dtype]}. In fp32 the call works.")
            raise
        # This 16-bit model refuses the dtypes that `run` gives it.
        trial = replace(trial, autocast=autocast is None, cast_inputs=autocast is not None)
        trial, outcome, whole = _first_pass(trial, fit_scale)
    if dtype is None and asked.autocast and whole.narrow_dtypes == set(HALF) - {trial.dtype}:
        (own,) = whole.narrow_dtypes  # `run` has an autocast block of its own
        trial, outcome, whole = _first_pass(replace(asked, dtype=own), fit_scale)
    trial.in_16_bits(aligned := Aligned())
    judge = Judge(trial, reference, outcome, whole)
    judge.weigh(list(aligned.suspects.values()))

    cure, fixed, measured = judge.cure, judge.fixed, gradients and judge.finite_gradients
    unmeasured = math.nan if gradients else None
    errors, shares = outcome.errors(reference), outcome.errors(reference, floats=False)
    return Comparison(
        error=outcome.output_error(reference) if judge.finite else math.nan,
        errors={f"output{path}": error for path, error in errors.items() if judge.finite},
        mismatches={f"output{path}": share for path, share in shares.items()},
        flip=whole.flip if judge.has_parted else None,
        layers=_layers(
            model, whole, aligned, outcome.gradient_norms(reference) if measured else {}
        ),
        findings=judge.findings(),
        keep_in_fp32=cure.names if cure else [],
        fix=cure.code if cure else "",
        fixed_error=fixed.output_error(reference) if fixed else None,
        gradient_error=outcome.gradient_error(reference) if measured else unmeasured,
        fixed_gradient_error=fixed.gradient_error(reference) if fixed and measured else None,
        loss_scale=trial.loss_scale if gradients else None,
        setup=f"{NAMES[trial.dtype]} {'autocast' if trial.autocast else 'weights'}",
        ordinary=ORDINARY[trial.dtype],
        verdict=judge.verdict() if whole.narrow_dtypes else "No operator ran in 16 bits.",
        not_checked=_gaps(asked, trial, reference, outcome, wide, whole),
    )


def _checked(
    model: Any, run: Any, dtype: Any, autocast: bool | None, gradients: bool, loss_scale: Any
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
        raise UsageError("model is TorchScript, which cannot be observed; pass the original")
    state = [*model.parameters(), *model.buffers()]
    if any(map(is_lazy, state)) or any(t.is_meta for t in state):
        raise UsageError("the model has weights without values; load them, or run it once first")
    stored = [weight.dtype for weight in model.parameters()]
    if set(stored) == {torch.float64}:
        raise UsageError("the model is fp64, and the reference is fp32; pass model.float()")
    if dtype is None:
        dtype = next((kind for kind in stored if kind in HALF), torch.bfloat16)
    if not isinstance(dtype, torch.dtype) or dtype not in HALF:
        raise UsageError(f"dtype must be torch.float16 or torch.bfloat16, got {dtype!r}")
    if loss_scale is not None:
        if not gradients:
            raise UsageError("loss_scale applies to gradients; add gradients=True")
        if not isinstance(loss_scale, int | float) or not 0 < loss_scale < math.inf:
            raise UsageError(f"loss_scale must be a number above 0, got {loss_scale!r}")
    if gradients and torch.is_inference_mode_enabled():
        raise UsageError("gradients=True cannot work inside torch.inference_mode()")
    device = next((t.device for t in state if not t.is_cpu), torch.device("cpu"))
    if autocast is None:
        autocast = dtype not in stored or torch.is_autocast_enabled(device.type)
    cast = not autocast and dtype not in stored
    return Trial(model, run, dtype, device, autocast, cast, cast, gradients, float(loss_scale or 1))


def _first_pass(trial: Trial, fit_scale: bool) -> tuple[Trial, Outcome, Shadowed]:
    for scale in _SCALES if fit_scale and trial.dtype == torch.float16 else ():
        trial = replace(trial, loss_scale=scale)
        if all(g.isfinite().all() for g in trial.in_16_bits(Pass()).gradients.values()):
            break
    return trial, trial.in_16_bits(whole := Shadowed()), whole


def _layers(
    model: nn.Module, whole: Shadowed, aligned: Aligned, norms: dict[str, tuple[float, float]]
) -> list[Layer]:
    by_module: dict[str, list[tuple[float, float]]] = {}
    for name, pair in norms.items():
        by_module.setdefault(name.rpartition(".")[0], []).append(pair)
    return [
        Layer(
            module=name,
            type=type(model.get_submodule(name)).__name__,
            own=aligned.errors.get(name, Errors()).own,
            inherited=errors.inherited,
            error=errors.output,
            own_gradient=aligned.errors.get(name, Errors()).own_gradient if norms else None,
            gradient_error=joint_error(by_module[name]) if name in by_module else None,
        )
        for name, errors in whole.errors.items()
        if name is not None
    ]


def _gaps(
    asked: Trial, trial: Trial, reference: Outcome, outcome: Outcome, wide: Pass, whole: Shadowed
) -> list[str]:
    unmasked = copy.copy(outcome)
    unmasked.masks = Masks()
    padded = trial.masks.padded and told(unmasked.output_error(reference))
    other = "".join(NAMES[kind] for kind in whole.narrow_dtypes - {trial.dtype})
    stored = [*trial.model.parameters(), *trial.model.buffers()]
    left_out, skipped = ", ".join(reference.left_out), ", ".join(sorted(whole.shadows.unfollowed))
    on_cpu = trial.device.type == "cpu"
    gaps = {
        "Other inputs, and whether an error of this size matters for your task.": True,
        f"What holds no number that can be measured: {left_out}.": left_out,
        "Padded positions (where attention_mask is 0, or key_padding_mask is set), in each tensor "
        f"of the mask's shape. With them, the output {padded}.": padded,
        f"A run in {NAMES[trial.dtype]} alone: the code itself asks for {other}.": other,
        "Gradients: pass gradients=True.": not trial.gradients,
        "The rounding of the weights and buffers that are 16-bit already: the fp32 reference uses "
        "the same values.": any(t.dtype in HALF for t in stored),
        "The rounding of what is written to a 16-bit weight, or to a cache that could not be "
        "widened: the fp32 reference rounds it too.": wide.rounded_writes,
        "The call as it is written: the model refuses its dtypes, so its inputs were cast.": (
            trial.cast_inputs and not trial.cast_weights
        ),
        "The call as it is written: it raises an error about dtypes, so autocast was added.": (
            trial.autocast and not asked.autocast
        ),
        "A GPU: this ran on the CPU, whose autocast follows CUDA's rules only inside "
        "ampteach.emulate_cuda().": on_cpu and not is_emulating(),
        "A GPU: this ran on the CPU, with CUDA's autocast rules emulated.": (
            on_cpu and is_emulating()
        ),
        f"What happens inside {skipped}: that error counts in the total, but is not attributed to "
        "any layer.": skipped,
    }
    return [gap for gap, applies in gaps.items() if applies]
