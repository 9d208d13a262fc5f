"""Figures of what goes on inside BatchNorm layers."""

import math
from collections.abc import Mapping, Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.patches import Patch
from torch import Tensor

from ampteach.errors import UsageError
from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture
from ampteach.training.networks.models import batchnorms
from ampteach.training.record import Run


@style.styled
def plot_gains(gains: Sequence[Tensor], title: str) -> Picture:
    """A dot for each channel of each layer."""
    figure = style.new_figure(title, 2.8)
    axes = figure.subplots()
    for number, layer in enumerate(gains, start=1):
        spread = number + np.linspace(-0.2, 0.2, len(layer))
        axes.plot(spread, layer.log10().numpy(), "o", ms=3.5, color=style.RED)
    axes.axhline(0, color=style.GREY, ls=":")
    axes.text(0.6, 0.04, "gain 1: the layer passes its input on at the same size")
    axes.set(xlabel="BatchNorm layer, from the input", ylabel="gain γ / σ of each channel")
    axes.set_xticks(range(1, len(gains) + 1))
    style.log_ticks(axes.yaxis)
    medians = ", ".join(f"{layer.median():.0f}" for layer in gains)
    return style.finish(figure, f"A dot for each channel. The layers' median gains are {medians}.")


@style.styled
def plot_sharpness(
    sharpness: Mapping[str, float], bounds: Mapping[float, float], title: str
) -> Picture:
    """Measured sharpness by label, against the stability bound of each learning rate."""
    figure = style.new_figure(title, 1.5 + 0.42 * len(sharpness))
    axes = figure.subplots()
    lengths = np.log10(list(sharpness.values()))
    axes.barh(list(sharpness), lengths, height=0.55, color=style.SKY)
    for row, value in enumerate(sharpness.values()):
        axes.text(0.05, row, f"{value:,.0f}", va="center")
    for lr, bound in bounds.items():
        axes.axvline(math.log10(bound), color=style.BLACK, ls="--", lw=1)
        place = axes.get_xaxis_transform()
        axes.text(math.log10(bound), 1.03, f"bound at lr {lr:g}", transform=place, ha="center")
    axes.set_xlim(0, np.nanmax([*lengths, *np.log10(list(bounds.values()))]) + 0.5)
    axes.set_xlabel("sharpness (largest eigenvalue of the Hessian)")
    axes.invert_yaxis()
    style.log_ticks(axes.xaxis)
    return style.finish(figure, " ".join(f"{k}: {v:.0f}." for k, v in sharpness.items()))


@style.styled
def plot_block_sizes(sizes: Mapping[str, Sequence[float]], title: str) -> Picture:
    """The size of each residual block's output, a line for each variant."""
    figure = style.new_figure(title, 2.9)
    axes = figure.subplots()
    for variant, values in sizes.items():
        blocks = range(1, len(values) + 1)
        axes.plot(blocks, np.log10(values), ".-", color=style.colour(variant), label=variant)
        axes.set_xticks(blocks)
    axes.set(xlabel="residual block, from the input", ylabel="root mean square of its output")
    axes.legend(title="frozen statistics")
    style.log_ticks(axes.yaxis)
    ends = " ".join(f"{name}: from {s[0]:.2g} to {s[-1]:.3g}." for name, s in sizes.items())
    return style.finish(figure, f"The size of the output by block. {ends}")


@style.styled
def plot_statistics(runs: Sequence[Run], title: str) -> Picture:
    """Every channel's running variance at every step, a panel for each run."""
    if not all(run.history.get("running_var") for run in runs):
        raise UsageError("record the statistics first: run.record(loss, scaler, running_var=...)")
    figure = style.new_figure(title, 3.9)
    colours = mpl.colormaps["viridis"].with_extremes(bad=style.RED)
    panels = figure.subplots(1, len(runs), sharey=True, squeeze=False)[0]
    endings = []
    for axes, run in zip(panels, runs, strict=True):
        variances = np.array(run.history["running_var"]).T
        image = axes.imshow(
            np.log10(np.maximum(variances, 1e-30)),
            colours,
            aspect="auto",
            vmin=-2,
            vmax=8,
            interpolation="nearest",
        )
        sizes = np.array([layer.num_features for layer in batchnorms(run.model)])
        for edge in sizes.cumsum()[:-1]:
            axes.axhline(edge - 0.5, color="white", lw=1.5)
        axes.set_yticks(sizes.cumsum() - sizes / 2, [f"layer {n + 1}" for n in range(len(sizes))])
        axes.set(title=run.label, xlabel="step")
        bad = (~np.isfinite(variances[:, -1])).sum()
        endings.append(f"{run.label}: {bad} of {len(variances)} channels end non-finite.")
    panels[0].set_ylabel("BatchNorm channels, a row each")
    style.log_ticks(figure.colorbar(image, ax=panels, label="running variance").ax.yaxis)
    figure.legend(handles=[Patch(color=style.RED, label="NaN or inf")], loc="outside lower center")
    return style.finish(figure, "A heat map of channels by steps. " + " ".join(endings))
