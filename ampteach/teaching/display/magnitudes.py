"""Gradients, drawn against what fp16 can hold."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from torch import Tensor

from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture
from ampteach.training.measurements.gradients import EDGES, Histogram, histogram


@style.styled
def plot_largest_gradients(
    gradients: Mapping[str, Tensor], scales: Sequence[float], title: str
) -> Picture:
    """The largest entry of each unscaled fp32 gradient, times one scale and then another."""
    figure = style.new_figure(title, 1.4 + 0.19 * len(gradients))
    axes = figure.subplots()
    peaks = np.array([g.abs().max().log2().item() for g in gradients.values()])
    rows, top = np.arange(len(peaks)), math.log2(style.FP16_MAX)
    for scale, colour, mark in zip(scales, (style.RED, style.ORANGE), "oD", strict=False):
        shift = math.log2(scale)
        label = f"at scale {style.power(2, shift)}"
        axes.plot(peaks + shift, rows, mark, color=colour, ms=5, label=label)
    axes.set_yticks(rows, list(gradients))
    axes.set_xlim(right=max(axes.get_xlim()[1], top + 4))
    axes.set(xlabel="largest entry of the scaled gradient", ylim=(len(rows) - 0.5, -0.8))
    axes.set_ylabel("← order of the backward pass")
    axes.grid(axis="y", color="0.92")
    style.shade_fp16(axes)
    axes.text(top + 0.2, 0, "above 65,504:\ninf in fp16", va="top")
    figure.legend(loc="outside lower center", ncols=2)
    largest = list(gradients)[int(peaks.argmax())]
    return style.finish(figure, f"A dot for each gradient. The largest is {largest}.")


def draw_histogram(axes: Axes, entries: Histogram, colour: str) -> str:
    """Returns a sentence on what fp16 does to the entries."""
    edges, counts = np.array(EDGES), np.array(entries.counts)
    # Counts are drawn as logarithms: a single entry that overflows decides the step.
    axes.stairs(np.log10(np.maximum(counts, 0.4)), edges, baseline=-0.4, fill=True, color=colour)
    axes.set(xlim=(edges[0], edges[-1]), ylim=(-0.39, math.log10(max(counts.max(), 1000)) + 0.2))
    axes.set_ylabel("entries")
    style.log_ticks(axes.yaxis)
    style.shade_fp16(axes)
    lost, overflowed = entries.lost, entries.overflowed
    share = "over 99.9%" if 0.999 < lost < 1 else f"{lost:.1%}"
    return f"{share} of entries become 0, and {overflowed:,} become inf"


def label_fp16(axes: Axes, short: bool = False) -> None:
    """Name the bands that `draw_histogram` shades."""
    axes.set_xlabel("magnitude of a scaled gradient entry")
    names = {-36: "rounds to 0", -19: "loses digits", 1: "fp16's full precision", 20: "inf"}
    if short:
        names |= {-19: "", 1: "fits fp16"}
    for x, name in names.items():
        axes.annotate(
            name,
            (x, 0),
            (0, -22),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            ha="center",
            va="top",
            style="italic",
        )
    axes.xaxis.labelpad = 20


@style.styled
def plot_histograms(
    gradients: Mapping[str, Tensor], scales: Sequence[float], title: str
) -> Picture:
    """Every entry of the unscaled fp32 gradients, at each of `scales`."""
    figure = style.new_figure(title, 1.1 + 1.2 * len(scales))
    panels = figure.subplots(len(scales), sharex=True, squeeze=False)[:, 0]
    for axes, scale in zip(panels, scales, strict=True):
        fate = draw_histogram(axes, histogram(gradients.values(), scale), style.BLUE)
        axes.set_title(f"scale {style.power(2, math.log2(scale))}: {fate}", loc="left")
    label_fp16(panels[-1])
    fates = "; ".join(axes.get_title("left") for axes in panels)
    return style.finish(figure, f"Histograms of gradient magnitudes. At {fates}.")
