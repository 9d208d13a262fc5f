"""The error of a 16-bit pass against fp32, module by module."""

import math
from typing import Any

from ampteach.diagnose.compare.comparison import Comparison
from ampteach.diagnose.experiment.distance import percent
from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture

_FLOOR = -5  # 0.001%: anything smaller, such as no error at all, is drawn here
_MOST_NAMES = 16


@style.styled
def plot_depth(result: Comparison, title: str | None = None) -> Picture:
    """Each module's own error and that of its output, in the order in which the modules return."""
    layers = result.layers
    names = [layer.module or "(the model)" for layer in layers]
    culprit = result.findings[0].module if result.findings else None
    if title is None:
        title = f"With {result.setup}, " + (
            f"the accuracy is lost in {culprit or 'the model’s own forward'}"
            if culprit is not None
            else f"the output's error is {percent(result.error)}"
        )
    series: dict[str, tuple[str, Any]] = {
        "error": ("error of its output", {"color": style.BLUE, "marker": "."}),
        "own": ("its own error", {"color": style.RED, "marker": "o", "ls": "", "ms": 4}),
    }
    if result.gradient_error is not None:
        look: Any = {"color": style.ORANGE, "marker": "D", "ls": "", "ms": 3}
        series["own_gradient"] = "its own error in backward", look
    values = {key: [getattr(layer, key) for layer in layers] for key in series}
    finite = [v for row in values.values() for v in row if v and math.isfinite(v)]
    top = math.ceil(math.log10(max([1.0, *finite]))) + 1
    broken = any(v == math.inf for row in values.values() for v in row)

    def height(error: float | None) -> float:
        if error is None:
            return math.nan
        return top if math.isinf(error) else math.log10(max(error, 10.0**_FLOOR))

    figure = style.new_figure(title)
    axes = figure.subplots()
    axes.axhspan(
        _FLOOR - 0.3,
        math.log10(result.ordinary),
        color=style.GREY,
        alpha=0.15,
        lw=0,
        label="ordinary for one module",
    )
    for key, (label, look) in series.items():
        axes.plot(list(map(height, values[key])), label=label, **look)
    ticks = {t: percent(10.0**t) for t in range(_FLOOR, top, math.ceil((top - _FLOOR) / 9))}
    ticks[_FLOOR] = f"≤ {ticks[_FLOOR]}"
    if broken:
        ticks[top] = "non-finite"
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set(ylim=(_FLOOR - 0.3, top + 0.3 if broken else top - 0.7), ylabel="error against fp32")
    axes.set_xlabel("modules, in the order in which they return")
    if len(layers) <= _MOST_NAMES:
        tilt: Any = {"rotation": 25, "ha": "right"} if sum(map(len, names)) > 80 else {}
        axes.set_xticks(range(len(layers)), names, **tilt)
    elif culprit in names:
        place = names.index(culprit)
        left = place > len(layers) / 2
        axes.annotate(
            culprit,
            (place, height(layers[place].own)),
            (-6 if left else 6, -12),
            textcoords="offset points",
            ha="right" if left else "left",
            color=style.RED,
        )
    figure.legend(loc="outside lower center", ncols=4)
    worst = max(layers, key=lambda layer: layer.own or 0.0)
    return style.finish(
        figure,
        f"Error by depth for {len(layers)} modules. The largest own error is that of "
        f"{worst.module or 'the model'}: {percent(worst.own or 0.0)}.",
    )
