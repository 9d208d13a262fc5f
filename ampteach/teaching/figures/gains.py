"""Lesson 11's figures of speed. Each says where its numbers come from."""

from collections.abc import Mapping

import numpy as np
import torch

from ampteach.errors import unknown
from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture
from ampteach.teaching.display.tables import Table
from ampteach.training.measurements.gains import (
    LIVE_BATCHES,
    LIVE_SIDES,
    Gains,
    measure_gains,
    recorded_gains,
    step_name,
)

_COLOURS = {
    "fp32": style.colour("fp32"),
    "tf32": style.SKY,
    "fp16": style.colour("fixed"),
    "bf16": style.colour("bf16"),
    "fp8": style.ORANGE,
}
_NAMES = {name: "TF32" if name == "tf32" else name for name in _COLOURS}


def plot_steps(gains: Gains, set_ups: Mapping[str, str], title: str | None = None) -> Picture:
    """A step's time in each precision. `set_ups` maps a label to a key of `gains.ms`.

    Without a title, it states what fp16 gains in the first set-up and in the last.
    """
    for name in set_ups.values():
        if name not in gains.ms:
            raise unknown("set-up", name, gains.ms)
    groups = {label: gains.ms[name] for label, name in set_ups.items()}
    if title is None:
        ends = dict.fromkeys([*groups][:1] + [*groups][-1:])
        title = "; ".join(f"{label}: {_fp16_against_fp32(groups[label])}" for label in ends)
        title = title[:1].upper() + title[1:]
    return _plot_bars(groups, "ms per step; lower is faster", gains.source, title)


def _fp16_against_fp32(ms: Mapping[str, float]) -> str:
    if ms["fp16"] > ms["fp32"]:
        return f"fp16 takes {ms['fp16'] / ms['fp32'] - 1:.0%} longer than fp32"
    return f"fp16 is {ms['fp32'] / ms['fp16']:.1f} times as fast as fp32"


def plot_products(gains: Gains, title: str) -> Picture:
    """The throughput of square matmuls in each precision."""
    groups = {f"{side:,} × {side:,}": rates for side, rates in gains.tflops.items()}
    return _plot_bars(groups, "TFLOP/s; higher is faster", gains.source, title)


@style.styled
def _plot_bars(
    groups: Mapping[str, Mapping[str, float]], quantity: str, source: str, title: str
) -> Picture:
    figure = style.new_figure(title, 3.3)
    axes = figure.subplots()
    precisions = [name for name in _COLOURS if any(name in group for group in groups.values())]
    width = 0.84 / len(precisions)
    for column, precision in enumerate(precisions):
        known = {n: g[precision] for n, g in enumerate(groups.values()) if precision in g}
        places = np.array(list(known)) + (column + 0.5) * width - 0.42
        heights = list(known.values())
        bars = axes.bar(places, heights, width, color=_COLOURS[precision], label=_NAMES[precision])
        axes.bar_label(bars, [_short(height) for height in heights], padding=2, fontsize=8.5)
    axes.set_xticks(range(len(groups)), list(groups))
    axes.set_ylabel(quantity)
    axes.margins(y=0.1)
    axes.set_title(source, loc="left", style="italic")
    figure.legend(loc="outside lower center", ncols=len(precisions))
    sentences = (f"{label}: {_in_words(group)}." for label, group in groups.items())
    return style.finish(figure, f"{source}. Bars of {quantity}. {' '.join(sentences)}")


def _in_words(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{_NAMES[name]} {_short(value)}" for name, value in figures.items())


def _short(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def beside_recorded(device: torch.device) -> Table:
    """Some of the H100's figures and, on a GPU, the same ones measured now."""
    return side_by_side(recorded_gains(), measure_gains(device) if device.type == "cuda" else None)


def side_by_side(recorded: Gains, live: Gains | None) -> Table:
    sources = {"H100, recorded": recorded} | ({"yours, now": live} if live else {})
    rows = [
        _row(f"{name}, ms", where, gains.ms.get(name, {}))
        for name in map(step_name, LIVE_BATCHES)
        for where, gains in sources.items()
    ] + [
        _row(f"matmul of size {side:,}, TFLOP/s", where, gains.tflops.get(side, {}))
        for side in LIVE_SIDES
        for where, gains in sources.items()
    ]
    now = live.source if live else "Nothing was measured now, since this lesson is on a CPU"
    note = f"{recorded.source}. {now}. A dash marks what was not timed."
    return Table(["", "GPU", *_NAMES.values()], rows, note)


def _row(label: str, where: str, figures: Mapping[str, float]) -> list[str]:
    return [label, where, *(_short(figures[name]) if name in figures else "–" for name in _NAMES)]
