"""Lesson 10's figures: fp8's few numbers, and what falls outside them."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from torch import Tensor

from ampteach.precision.formats import smallest
from ampteach.precision.fp8 import E4M3, E5M2, quantize
from ampteach.teaching.display import style
from ampteach.teaching.display.limits import Limit, plot_against
from ampteach.teaching.display.style import Picture
from ampteach.training.record import Run

_FILLED = Limit("range_filled", "largest gradient ÷ limit", 1, "the limit")
_GROUPS = {"tensor": "a scale per tensor", "row": "a scale per row", "block": "a scale per block"}
_EDGES = np.arange(-40, 20.5, 0.5)  # log2 of the histograms' bins


def plot_spike(runs: Iterable[Run], title: str) -> Picture:
    """Each run's loss, and how near its largest gradient came to the limit of its scale."""
    return plot_against(_FILLED, runs, title)


@style.styled
def plot_values(title: str) -> Picture:
    """A tick for every positive, finite number of the two formats."""
    figure = style.new_figure(title, 2.1)
    axes = figure.subplots()
    labels = []
    for row, (name, dtype) in enumerate({"e4m3": E4M3, "e5m2": E5M2}.items()):
        values = torch.arange(1, 128, dtype=torch.uint8).view(dtype).float()
        values = values[values.isfinite()]
        places = values.log2().numpy()
        axes.vlines(places, row - 0.25, row + 0.25, color=style.BLUE, lw=0.8)
        axes.text(places[0] - 0.3, row, f"{values[0]:.2g}", ha="right", va="center")
        axes.text(places[-1] + 0.3, row, f"{values[-1]:,.0f}", va="center")
        labels.append(f"{name}\n{len(values)} numbers")
    axes.set_yticks([0, 1], labels)
    axes.set(xlim=(-20, 19), ylim=(1.6, -0.6), xlabel="magnitude")
    style.log_ticks(axes.xaxis, 2)
    return style.finish(figure, "Two rows of ticks: e4m3's are closer, e5m2's span a wider range.")


@style.styled
def plot_gradients(gradients: Mapping[str, Tensor], title: str) -> Picture:
    """A histogram of each tensor's magnitudes, against what e5m2 can hold."""
    figure = style.new_figure(title, 1 + 1.15 * len(gradients))
    panels = figure.subplots(len(gradients), sharex=True, squeeze=False)[:, 0]
    floor, top = math.log2(smallest(E5M2) / 2), math.log2(torch.finfo(E5M2).max)
    sentences = []
    for axes, (label, gradient) in zip(panels, gradients.items(), strict=True):
        sizes = gradient[gradient != 0].detach().float().abs().log2().cpu().numpy()
        lost = float((sizes <= floor).mean())
        counts = np.histogram(sizes.clip(_EDGES[0], _EDGES[-1]), _EDGES)[0]
        axes.stairs(counts, _EDGES, fill=True, color=style.RED if lost > 0.5 else style.BLUE)
        for start, end in ((_EDGES[0], floor), (top, _EDGES[-1])):
            axes.axvspan(start, end, color=style.GREY, alpha=0.3, lw=0, zorder=0)
        sentences.append(f"{label}: {lost:.1%} become 0")
        axes.set_title(sentences[-1], loc="left")
        axes.set(xlim=(_EDGES[0], _EDGES[-1]), yticks=[], ylabel="entries")
    panels[-1].set_xlabel("magnitude of a non-zero gradient entry; grey is outside e5m2's range")
    style.log_ticks(panels[-1].xaxis, 2)
    return style.finish(figure, f"Histograms. {'. '.join(sentences)}.")


@style.styled
def plot_lost(matrices: Mapping[str, Tensor], title: str) -> Picture:
    """For each matrix and each kind of scale, the entries that e4m3 turns into 0."""
    figure = style.new_figure(title, 1 + 1.25 * len(matrices))
    panels = figure.subplots(len(matrices), len(_GROUPS), squeeze=False)
    colours, sentences = ListedColormap([style.SKY, style.BLACK]), []
    for row, (label, x) in zip(panels, matrices.items(), strict=True):
        for axes, (scaling, name) in zip(row, _GROUPS.items(), strict=True):
            lost = ((quantize(x, E4M3, scaling).restored() == 0) & (x != 0)).cpu()
            axes.imshow(lost, cmap=colours, vmin=0, vmax=1, aspect="auto", interpolation="none")
            axes.set(title=f"{name}: {lost.float().mean():.0%} lost", xticks=[], yticks=[])
            sentences.append(f"{label}, {axes.get_title()}.")
        row[0].set_ylabel(label)
    handles = [Patch(color=style.SKY, label="kept"), Patch(color=style.BLACK, label="became 0")]
    figure.legend(handles=handles, loc="outside lower center", ncols=2)
    return style.finish(figure, f"Maps of the lost entries. {' '.join(sentences)}")
