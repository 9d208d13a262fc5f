"""Lesson 08's figures: which weights bf16 freezes, and which positions it loses."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from matplotlib.ticker import PercentFormatter
from torch import nn

from ampteach.cases.small.pure_bf16 import flat_weights
from ampteach.cases.small.rope_bf16 import HALF, LENGTH, long_predictions
from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture
from ampteach.training.record import Run
from ampteach.training.tasks.cipher import NO_TARGET, are_right

_BF16_EPS = torch.finfo(torch.bfloat16).eps
_EXPONENTS = np.arange(-9, 2)  # the edges of the bins of weights; the outer bins take the rest
_POSITIONS_AT_A_TIME = 16
_PATHS = {"Kahan": "kahan", "stochastic, mean of 1,000": "stochastic"}


@style.styled
def plot_frozen(before: nn.Module, runs: Iterable[Run], lr: float, title: str) -> Picture:
    """By a weight's magnitude: the smallest update that moves it, and how many weights changed."""
    figure = style.new_figure(title, 3.6)
    needed, changed = figure.subplots(1, 2, sharex=True)
    half_spacings = np.log10(2.0 ** _EXPONENTS[:-1] * _BF16_EPS / 2)
    needed.stairs(half_spacings, _EXPONENTS, baseline=None, color=style.BLACK, lw=1.5)
    needed.axhline(math.log10(lr), color=style.GREY, ls="--")
    needed.text(_EXPONENTS[-1] - 0.1, math.log10(lr) + 0.04, "the learning rate", ha="right")
    needed.set_ylabel("smallest update that moves it")
    needed.set_yticks([-5, -4, -3], ["0.00001", "0.0001", "0.001"])
    sentences = []
    for run in runs:
        end = flat_weights(run.model).cpu()
        start = flat_weights(before).to(end)
        sizes = start.float().abs().log2().clamp(_EXPONENTS[0], _EXPONENTS[-1] - 0.5).numpy()
        moved = (end != start).numpy()
        counts = np.histogram(sizes, _EXPONENTS)[0]
        shares = np.histogram(sizes[moved], _EXPONENTS)[0] / np.maximum(counts, 1)
        middles = _EXPONENTS[:-1] + 0.5
        look = style.line(run.variant, run.label)
        changed.plot(middles[counts > 0], shares[counts > 0], "o-", ms=4, **look)
        sentences.append(f"{run.label}: {moved.mean():.0%} of all weights changed.")
    changed.set(ylabel="weights that changed in the run", ylim=(-0.05, 1.05))
    changed.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=3)
    crossing = math.ceil(math.log2(2 * lr / _BF16_EPS))
    for axes in (needed, changed):
        axes.axvspan(crossing, _EXPONENTS[-1], color=style.GREY, alpha=0.15, lw=0)
        axes.set(xlabel="magnitude of the weight", xlim=(_EXPONENTS[0], _EXPONENTS[-1]))
        ticks = _EXPONENTS[::2]
        axes.set_xticks(ticks, [f"1/{2**-e}" if e < 0 else f"{2**e}" for e in ticks.tolist()])
    return style.finish(figure, f"Two panels, by the magnitude of a weight. {' '.join(sentences)}")


@style.styled
def plot_paths(paths: Mapping[str, Sequence[float]], title: str) -> Picture:
    """The value of one weight by step, for each way of rounding."""
    figure = style.new_figure(title, 3.1)
    axes = figure.subplots()
    for name, path in paths.items():
        axes.plot(path, drawstyle="steps-post", **style.line(_PATHS.get(name, name), name))
    axes.set(xlabel="step", ylabel="the weight")
    axes.legend(loc="upper left")
    ends = ", ".join(f"{name} at {path[-1]:.3f}" for name, path in paths.items())
    return style.finish(figure, f"One weight by step. It ends: {ends}.")


@style.styled
def plot_positions(runs: Iterable[Run], title: str) -> Picture:
    """Held-out accuracy along the sequence. A run without settings is tested under bf16."""
    figure = style.new_figure(title, 3.1)
    axes = figure.subplots()
    sentences = []
    for run in runs:
        scores, targets = long_predictions(run.model, run.settings.get("precision", "bf16"))
        right, asked = (
            count.unflatten(1, (-1, _POSITIONS_AT_A_TIME)).sum((0, 2)).cpu().numpy()
            for count in (are_right(scores, targets), targets != NO_TARGET)
        )
        accuracy, edges = right / asked, np.arange(0, LENGTH + 1, _POSITIONS_AT_A_TIME)
        axes.stairs(accuracy, edges, baseline=None, **style.line(run.variant, run.label))
        early, late = (half.mean() for half in np.split(accuracy, 2))
        sentences.append(f"{run.label}: {early:.0%} below {HALF}, and {late:.0%} from there on.")
    axes.set(xlabel="position in the sequence", ylabel="held-out accuracy", ylim=(0, 1.05))
    axes.set_xticks(range(0, LENGTH + 1, 64))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower left")
    return style.finish(figure, f"Accuracy by position. {' '.join(sentences)}")
