"""The figure of what each precision costs."""

from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture
from ampteach.training.measurements.costs import Costs

_COLOURS = {
    "fp32": style.colour("fp32"),
    "fp16": style.colour("fixed"),
    "bf16": style.colour("bf16"),
}


@style.styled
def plot_costs(costs: Costs) -> Picture:
    """Step time and memory for each precision. The title is worked out from the measurement."""
    names, found = list(costs.by_precision), list(costs.by_precision.values())
    panels = {
        "step time, ms": [cost.seconds * 1e3 for cost in found],
        "stored for backward, MB": [cost.kept / 1e6 for cost in found],
    }
    if peaks := [cost.peak / 1e6 for cost in found if cost.peak is not None]:
        panels["peak GPU memory, MB"] = peaks
    time, memory = (values[1] / values[0] for values in list(panels.values())[:2])
    against = "fp32 with TF32 off" if peaks else "fp32"
    title = f"Compared with {against}, fp16 takes {time:.1f} times as long, "
    title += f"and stores {memory:.0%} as many bytes for backward"
    figure = style.new_figure(title, 2.3)
    for axes, (label, values) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        bars = axes.barh(names, values, 0.6, color=[_COLOURS[name] for name in names])
        axes.bar_label(bars, [f"{v:,.0f}" if v > 100 else f"{v:.3g}" for v in values], padding=3)
        axes.set(xlabel=label, xlim=(0, 1.2 * max(values)))
        axes.invert_yaxis()
    figure.supxlabel(costs.set_up[0].upper() + costs.set_up[1:], fontsize=9, style="italic")
    return style.finish(figure, f"Bars of {' and '.join(panels)} for {costs.set_up}.")
