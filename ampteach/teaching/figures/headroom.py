"""A figure of how close each layer's matmuls and convolutions came to overflowing fp16."""

import math

from ampteach.diagnose.report import Report
from ampteach.errors import UsageError
from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture

_MOST_LAYERS = 12
_LIMIT = math.log2(style.FP16_MAX)
_ROOM = 4  # powers of two, for the text beside the last mark


@style.styled
def plot_headroom(report: Report, title: str) -> Picture:
    """The layers of a `watch` report whose outputs came closest to fp16's largest number."""
    layers = [layer for layer in report.headroom if layer.forward or layer.overflowed]
    if not layers:
        raise UsageError('this report has no layers; watch a forward pass with level="full"')
    layers = layers[:_MOST_LAYERS]
    figure = style.new_figure(title, 1.4 + 0.26 * len(layers))
    axes = figure.subplots()
    # The size of a result that overflowed is not known, so its mark goes just beyond the limit.
    places = [_LIMIT + 1 if layer.overflowed else math.log2(layer.forward) for layer in layers]
    values = ["overflowed to inf" if one.overflowed else _text(one.forward) for one in layers]
    for row, (layer, place, value) in enumerate(zip(layers, places, values, strict=True)):
        mark, colour = ("X", style.RED) if layer.overflowed else ("o", style.BLUE)
        axes.plot(place, row, mark, ms=8, color=colour)
        axes.annotate(value, (place, row), (8, 0), textcoords="offset points", va="center")
    axes.axvline(_LIMIT, color=style.BLACK, ls=":", lw=1)
    above = axes.get_xaxis_transform()
    axes.text(_LIMIT, 1.03, "fp16's largest number: 65,504", transform=above, ha="center")
    axes.set_yticks(range(len(layers)), [layer.module for layer in layers])
    axes.set_xlim(min(0, *places) - 1, max(_LIMIT + 2, *places) + _ROOM)
    axes.set(ylim=(len(layers) - 0.5, -0.5), ylabel="module")
    axes.set_xlabel("largest output of a matmul or convolution in the forward pass")
    axes.grid(axis="y", color="0.92")
    style.shade_fp16(axes)
    rows = (f"{layer.module}: {value}." for layer, value in zip(layers, values, strict=True))
    return style.finish(figure, f"A mark for each module. {' '.join(rows)}")


def _text(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}"
