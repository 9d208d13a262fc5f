"""The figure that recurs through the course: runs, step by step, with every NaN and skip marked."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ampteach.errors import UsageError, unknown
from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture
from ampteach.training.record import Run

Lines = list[tuple[Run, dict[str, Any]]]  # each run, and how its line looks

_NAMES = {
    "loss": "training loss",
    "scale": "loss scale",
    "main": "main loss (cross-entropy)",
    "contrastive": "contrastive loss",
    "first_gradients": "the first gradients",
    "running_var": "largest running variance",
    "moved": "fraction of weights changed",
    "early_loss": "loss on the first 256 tokens",
    "late_loss": "loss on the last 256 tokens",
    "largest_product": "largest magnitude of q·k",
    "gradients_lost": "fraction of gradient entries lost",
    "inputs_lost": "fraction of input entries lost",
}
_MARKS = {"x": "NaN or inf", "^": "above the axis", "|": "step skipped", "o": "exactly 0"}
_REFERENCES = ("fp32", "one_rank", "one_optimizer")  # drawn wide: other runs often lie on them
_ROW = 0.05  # of a panel's height, for each row of marks
_TOUCHING = 0.01  # of the curves' range: two lines that are closer than this look like one
_MOSTLY = 0.5  # a line is hidden if later lines cover at least this fraction of its points
_RIM = 3.0  # points of width that a hidden line gets beyond that of the line on top


@style.styled
def plot_runs(
    runs: Iterable[Run],
    title: str,
    panels: Sequence[str] = ("loss", "scale"),
    ceiling: float = math.inf,
) -> Picture:
    """Draw entries of each run's `history`, a panel each. Losses above `ceiling` get a mark."""
    lines: Lines = []
    for run in runs:
        wide = {"lw": 4, "alpha": 0.35} if run.variant in _REFERENCES else {}
        lines.append((run, {"color": style.colour(run.variant), "label": run.label, **wide}))
    if not lines or not all(run.steps for run, _ in lines):
        raise UsageError("there is no step to draw; call run.record(loss, scaler) in the loop")
    figure = style.new_figure(title, 3.6)
    used: set[str] = set()
    for axes, key in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        used |= draw_panel(axes, key, lines, math.inf if key == "scale" else ceiling)
    handles = legend_entries(lines, used)
    columns = len(handles) if len(handles) <= 4 else 3 if len(handles) <= 6 else 4
    figure.legend(handles=handles, loc="outside lower center", ncols=columns)
    return style.finish(figure, describe(lines, panels))


def series(run: Run, key: str) -> np.ndarray:
    if key not in run.history:
        raise unknown("history entry", key, run.history)
    values = np.array(run.history[key], dtype=float)
    return values.max(axis=1) if values.ndim == 2 else values


def legend_entries(lines: Lines, marks: set[str]) -> list[Line2D]:
    return [Line2D([], [], **look) for _, look in lines] + [
        Line2D([], [], marker=mark, ls="", ms=5, color=style.BLACK, label=meaning)
        for mark, meaning in _MARKS.items()
        if mark in marks
    ]


def describe(lines: Lines, panels: Sequence[str]) -> str:
    """The alt text."""
    sentences = [f"Curves of {', '.join(_NAMES.get(key, key) for key in panels)} by step."]
    for run, look in lines:
        first, last = run.history["loss"][0], run.history["loss"][-1]
        sentences.append(
            f"{look['label']}: loss {first:.3g} to {last:.3g}, steps skipped: {run.skips}."
        )
    return " ".join(sentences)


def draw_panel(axes: Axes, key: str, lines: Lines, ceiling: float, steps: int = 0) -> set[str]:
    """Draw one entry of every run, over at least `steps`. Returns the kinds of mark used."""
    base, rows, zero_rows = 2 if key == "scale" else 10, 0, 0
    used: set[str] = set()
    entries = [series(run, key) for run, _ in lines]
    signed = any((values < 0).any() for values in entries)
    curves = [_heights(values, base, signed) for values in entries]
    seen = [
        height
        for values, heights in zip(entries, curves, strict=True)
        for height in heights[np.isfinite(heights) & (values <= ceiling)]
    ]
    tolerance = _TOUCHING * (max(seen, default=0) - min(seen, default=0))
    visible = _keep_visible(curves, [look for _, look in lines], tolerance)
    for (run, look), values, heights, line in zip(lines, entries, curves, visible, strict=True):
        finite = np.isfinite(values)
        marks = {"x": ~finite, "^": finite & (values > ceiling)}
        marks["o"] = (values == 0) & (not signed)
        if key == "scale":
            marks["|"] = np.array(run.history["skipped"])
        drawn = np.pad(np.isfinite(heights), 1)
        alone = np.flatnonzero(drawn[1:-1] & ~drawn[:-2] & ~drawn[2:])  # a line would not show them
        axes.plot(heights, ".-", markevery=list(alone), **line)
        marks = {mark: where for mark, where in marks.items() if where.any()}
        for mark, where in marks.items():
            at = np.flatnonzero(where)
            # Too large goes above the panel; 0, which a logarithm cannot reach, along its floor.
            row = np.full(len(at), _ROW * (0.6 + zero_rows) if mark == "o" else 1.04 + _ROW * rows)
            place = axes.get_xaxis_transform()
            axes.plot(at, row, mark, ms=4, mew=1, transform=place, clip_on=False, **look)
        used |= marks.keys()
        rows += bool(marks.keys() - {"o"})
        zero_rows += "o" in marks

    if key == "running_var":
        seen.append(limit := math.log10(style.FP16_MAX))
        axes.axhline(limit, color=style.GREY, ls=":", lw=1)
        axes.annotate("fp16's largest", (0, limit), (2, 3), textcoords="offset points", fontsize=8)
        seen.append(limit + 0.4)
    low, high = min(seen, default=0), max(seen, default=0)
    pad = max(0.06 * (high - low), 1.1 if base == 2 else 0.15 - (high - low) / 2)
    low -= 1.5 * _ROW * zero_rows * (high - low + 2 * pad)  # room for the zeros
    last = max(2, steps, *(run.steps for run, _ in lines)) - 1
    axes.set(xlim=(-0.02 * last, 1.02 * last), ylim=(low - pad, high + pad))
    axes.set(xlabel="step", ylabel=_NAMES.get(key, key))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="0.92")
    if signed:
        _signed_ticks(axes.yaxis)
    else:
        style.log_ticks(axes.yaxis, base)
    return used


def _heights(values: np.ndarray, base: int, signed: bool) -> np.ndarray:
    """The logarithm of each value, or NaN where there is none to draw."""
    with np.errstate(all="ignore"):
        # asinh is a logarithm that can cross zero.
        heights = (np.arcsinh(values / 2) if signed else np.log(values)) / math.log(base)
    return np.where(np.isfinite(heights), heights, np.nan)


def _keep_visible(
    curves: Sequence[np.ndarray], looks: Sequence[dict[str, Any]], tolerance: float
) -> list[dict[str, Any]]:
    """Widen each line that later lines would hide, so that it shows on both sides of them.

    A run that fails is often the same as its fixed run up to the failure, and has no line after it.
    """
    widened = [{"lw": style.LINE_WIDTH, **look} for look in looks]
    for index in reversed(range(len(curves))):
        curve, look = curves[index], widened[index]
        covered, widest = np.zeros(len(curve), dtype=bool), 0.0
        for later, its_look in zip(curves[index + 1 :], widened[index + 1 :], strict=True):
            if "alpha" in its_look:  # a pale line hides nothing
                continue
            shared = min(len(curve), len(later))
            touching = np.abs(curve[:shared] - later[:shared]) <= tolerance
            covered[:shared] |= touching
            if touching.any():
                widest = max(widest, its_look["lw"])
        if covered.any() and covered.sum() >= _MOSTLY * np.isfinite(curve).sum():
            look["lw"] = max(look["lw"], widest + _RIM)
            look["ms"] = 2 * (look["lw"] + style.LINE_WIDTH)  # for a point with no neighbour
    return widened


def _signed_ticks(axis: Axis) -> None:
    """Label an axis of signed heights with powers of ten or, between those, with round values."""
    low, high = axis.get_view_interval()
    if high - low >= 2:  # then there are two powers of ten to label
        axis.set_major_locator(MaxNLocator(6, integer=True))
        axis.set_major_formatter(_signed_power)
        return
    evenly_spaced = 2 * np.sinh(np.linspace(low, high, 6)[1:-1] * math.log(10))
    values = np.array([float(f"{value:.2g}") for value in evenly_spaced])
    labels = [f"{value:g}".replace("-", "−") for value in values]
    axis.set_ticks(_heights(values, 10, signed=True), labels)


def _signed_power(height: float, position: object) -> str:
    return f"{'−' if height < 0 else ''}{style.power(10, abs(height))}" if height else "0"
