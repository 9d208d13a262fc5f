"""The widgets' figure. It is reused and laid out by hand, so that it redraws fast."""

import functools
import io
import math
import textwrap

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from ampteach.teaching.display import curves, style
from ampteach.teaching.display.magnitudes import draw_histogram, label_fp16
from ampteach.teaching.display.style import Picture
from ampteach.training.record import Run

_HISTOGRAM = "first_gradients"
_TITLE_COLUMNS = 92
# In pixels, from the left: a margin, the axis title, a gap, and after the tick labels the ticks.
_MARGIN, _AXIS_TITLE, _GAP, _TICKS = 14, 18, 6, 12
_NARROWEST_LABELS = 36  # so that the panels stay in place while ordinary curves grow


@functools.cache
def _canvas(panels: tuple[str, ...]) -> FigureCanvasAgg:
    figure = Figure((style.WIDTH, 3.7), style.DPI, facecolor="white")
    bottom = 0.29 if _HISTOGRAM in panels else 0.2
    figure.subplots_adjust(bottom=bottom, top=0.79)
    for axes, key in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        # Left to place these itself, matplotlib lays every tick out three times.
        axes.set_title("", y=1)
        axes.xaxis.set_label_coords(0.5, -0.28 if key == _HISTOGRAM else -0.13)
    return FigureCanvasAgg(figure)


def _make_room_for_tick_labels(canvas: FigureCanvasAgg) -> None:
    """Place the panels side by side, each with its axis title left of its widest tick label."""
    figure, renderer = canvas.figure, canvas.get_renderer()
    offsets = []  # from each panel to its axis title
    for axes in figure.axes:
        widths = [label.get_window_extent(renderer).width for label in axes.get_yticklabels()]
        offsets.append(_GAP + max([_NARROWEST_LABELS, *widths]) + _TICKS)
    total = figure.bbox.width
    width = (total - _MARGIN - sum(offsets)) / len(offsets) - _MARGIN - _AXIS_TITLE
    left = 0.0
    for axes, offset in zip(figure.axes, offsets, strict=True):
        left += _MARGIN + _AXIS_TITLE + offset
        box = axes.get_position()
        axes.set_position((left / total, box.y0, width / total, box.height))
        axes.yaxis.set_label_coords(-offset / width, 0.5)
        left += width


@style.styled
def plot_change(run: Run, before: Run | None, title: str, panels: tuple[str, ...]) -> Picture:
    """Draw a run so far, over a faint earlier one whose explosion may not squash the new curve."""
    lines: curves.Lines = []
    if before is not None:
        lines.append((before, {"color": style.GREY, "alpha": 0.45, "label": "previous run"}))
    lines.append((run, {"color": style.BLUE, "label": "this run"}))
    canvas = _canvas(panels)
    figure, used = canvas.figure, set()
    for axes, key in zip(figure.axes, panels, strict=True):
        for artist in (*axes.lines, *axes.patches, *axes.texts):
            artist.remove()
        if key != _HISTOGRAM:
            values = curves.series(run, key)
            ceiling = (
                math.inf if key == "scale" else 30 * values[np.isfinite(values)].max(initial=1)
            )
            used |= curves.draw_panel(axes, key, lines, ceiling, run.settings["steps"])
            continue
        axes.set_visible(run.histogram is not None)  # it is measured when the run ends
        if run.histogram is not None:
            fate = draw_histogram(axes, run.histogram, style.BLUE)
            axes.set_title(f"Step 0: {fate}", fontsize=8.5, y=1, loc="right")
            label_fp16(axes, short=True)
    figure.suptitle(textwrap.fill(title, _TITLE_COLUMNS), **style.TITLE)
    figure.legends.clear()
    figure.legend(handles=curves.legend_entries(lines, used), loc="lower center", ncols=6)
    _make_room_for_tick_labels(canvas)
    canvas.draw()
    png = io.BytesIO()
    Image.fromarray(np.asarray(canvas.buffer_rgba())).save(png, "png", compress_level=1)
    return Picture(png.getvalue(), f"{title} {curves.describe(lines, panels)}")
