"""The figure that recurs through the course: runs, step by step, with every NaN and skip marked."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ampteach.errors import UsageError, unknown
from ampteach.teaching import style
from ampteach.teaching.magnitudes import draw_histogram, label_fp16
from ampteach.teaching.style import Picture
from ampteach.training.record import Run

_NAMES = {
    "loss": "training loss",
    "scale": "loss scale",
    "main": "main loss (cross-entropy)",
    "contrastive": "contrastive loss",
    "first_gradients": "the first gradients",
    "running_var": "largest running variance",
}
_MARKS = {"x": "NaN or inf", "^": "above the axis", "|": "step skipped", "o": "exactly 0"}
_HISTOGRAM = "first_gradients"
_REFERENCES = ("fp32", "one_rank", "one_optimizer")  # drawn wide: other runs often lie on them
_ROW = 0.05  # of a panel's height, for each row of marks above it


@style.styled
def plot_runs(
    runs: Iterable[Run],
    title: str,
    panels: Sequence[str] = ("loss", "scale"),
    ceiling: float = math.inf,
) -> Picture:
    """Draw entries of each run's `history`, a panel each. Losses above `ceiling` get a mark."""
    lines: list[tuple[Run, dict[str, Any]]] = []
    for run in runs:
        wide = {"lw": 4, "alpha": 0.35} if run.variant in _REFERENCES else {}
        lines.append((run, {"color": style.colour(run.variant), "label": run.label, **wide}))
    return _draw(lines, title, panels, dict.fromkeys(panels, ceiling))


@style.styled
def plot_change(run: Run, before: Run | None, title: str, panels: Sequence[str]) -> Picture:
    """Draw a run over a faint earlier one, whose explosion may not squash the new curve."""
    lines: list[tuple[Run, dict[str, Any]]] = []
    if before is not None:
        lines.append((before, {"color": style.GREY, "alpha": 0.45, "label": "previous run"}))
    lines.append((run, {"color": style.BLUE, "label": "this run"}))
    ceilings = {}
    for key in set(panels) - {_HISTOGRAM}:
        values = _series(run, key)
        ceilings[key] = 30 * values[np.isfinite(values)].max(initial=1)
    return _draw(lines, title, panels, ceilings)


def _series(run: Run, key: str) -> np.ndarray:
    if key not in run.history:
        raise unknown("history entry", key, run.history)
    values = np.array(run.history[key], dtype=float)
    return values.max(axis=1) if values.ndim == 2 else values


def _draw(
    lines: list[tuple[Run, dict[str, Any]]],
    title: str,
    panels: Sequence[str],
    ceilings: dict[str, float],
) -> Picture:
    if not lines or not all(run.steps for run, _ in lines):
        raise UsageError("there is no step to draw; call run.record(loss, scaler) in the loop")
    figure = style.new_figure(title, 3.6)
    used: set[str] = set()
    for axes, key in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        if key == _HISTOGRAM:
            _histogram(axes, lines[-1][0])
        else:
            used |= _panel(axes, key, lines, math.inf if key == "scale" else ceilings[key])
    handles = [Line2D([], [], **look) for _, look in lines] + [
        Line2D([], [], marker=mark, ls="", ms=5, color=style.BLACK, label=meaning)
        for mark, meaning in _MARKS.items()
        if mark in used
    ]
    columns = len(handles) if len(handles) <= 4 else 3 if len(handles) <= 6 else 4
    figure.legend(handles=handles, loc="outside lower center", ncols=columns)
    drawn = ", ".join(_NAMES.get(key, key) for key in panels)
    return style.finish(figure, f"Curves of {drawn} by step. " + " ".join(map(_alt, lines)))


def _alt(line: tuple[Run, dict[str, Any]]) -> str:
    run, look = line
    first, last = run.history["loss"][0], run.history["loss"][-1]
    return f"{look['label']}: loss {first:.3g} to {last:.3g}, {run.skips} steps skipped."


def _histogram(axes: Axes, run: Run) -> None:
    assert run.first_gradients is not None
    fate = draw_histogram(axes, run.first_gradients, run.history["scale"][0], style.BLUE)
    axes.set_title(f"On step 0, {fate}", fontsize=8.5)
    label_fp16(axes, short=True)


def _panel(
    axes: Axes, key: str, lines: list[tuple[Run, dict[str, Any]]], ceiling: float
) -> set[str]:
    """Draw one entry of every run. Returns the kinds of mark that it needed."""
    base, rows = 2 if key == "scale" else 10, 0
    used: set[str] = set()
    seen: list[float] = []
    signed = any((_series(run, key) < 0).any() for run, _ in lines)
    for run, look in lines:
        values = _series(run, key)
        with np.errstate(all="ignore"):
            # asinh is a logarithm that can cross zero.
            heights = np.arcsinh(values / 2) if signed else np.log(values)
            heights /= math.log(base)
        finite = np.isfinite(values)
        marks = {"x": ~finite, "^": finite & (values > ceiling)}
        marks["o"] = (values == 0) & (not signed)
        if key == "scale":
            marks["|"] = np.array(run.history["skipped"]) & ~marks["o"]
        seen.extend(heights[np.isfinite(heights) & (values <= ceiling)])
        drawn = np.pad(np.isfinite(heights), 1)
        alone = np.flatnonzero(drawn[1:-1] & ~drawn[:-2] & ~drawn[2:])  # a line would not show them
        axes.plot(np.where(drawn[1:-1], heights, np.nan), ".-", markevery=list(alone), **look)
        marks = {mark: where for mark, where in marks.items() if where.any()}
        for mark, where in marks.items():
            steps = np.flatnonzero(where)
            row = np.full(len(steps), 1.04 + _ROW * rows)
            place = axes.get_xaxis_transform()
            axes.plot(steps, row, mark, ms=4, mew=1, transform=place, clip_on=False, **look)
        used |= marks.keys()
        rows += bool(marks)

    if key == "running_var":
        seen.append(limit := math.log10(style.FP16_MAX))
        axes.axhline(limit, color=style.GREY, ls=":", lw=1)
        axes.annotate("fp16's largest", (0, limit), (2, 3), textcoords="offset points", fontsize=8)
        seen.append(limit + 0.4)
    low, high = min(seen, default=0), max(seen, default=0)
    pad = max(0.06 * (high - low), 1.1 if base == 2 else 0.15 - (high - low) / 2)
    last = max(max(run.steps for run, _ in lines) - 1, 1)
    axes.set(xlim=(-0.02 * last, 1.02 * last), ylim=(low - pad, high + pad))
    axes.set(xlabel="step", ylabel=_NAMES.get(key, key))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(axis="y", color="0.92")
    if signed:
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.yaxis.set_major_formatter(_signed_power)
    else:
        style.log_ticks(axes.yaxis, base)
    return used


def _signed_power(height: float, position: object) -> str:
    return f"{'−' if height < 0 else ''}{style.power(10, abs(height))}" if height else "0"
