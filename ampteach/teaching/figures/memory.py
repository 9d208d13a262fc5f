"""Where a step's memory goes: the figure, and the widget that varies the batch."""

import html

import ipywidgets as widgets

from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture
from ampteach.training.measurements.memory import ACTIVATIONS, RECIPES, resnet_memory

_COLOURS = (style.BLACK, style.ORANGE, style.PINK, style.SKY)
_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


@style.styled
def plot_memory(batch: int) -> Picture:
    """ResNet-50's memory under each recipe. The title is worked out from the figures."""
    parts = {recipe: resnet_memory(recipe, batch) for recipe in RECIPES}
    totals = {recipe: sum(sizes.values()) for recipe, sizes in parts.items()}
    share, ratio = parts["fp32"][ACTIVATIONS] / totals["fp32"], totals["autocast"] / totals["fp32"]
    title = (
        f"ResNet-50 at batch {batch}: activations are {share:.0%} of fp32's memory, "
        f"and autocast needs {ratio:.0%} as much"
    )
    figure = style.new_figure(title, 2.5)
    axes, left = figure.subplots(), [0.0] * len(RECIPES)
    for name, colour in zip(parts["fp32"], _COLOURS, strict=True):
        widths = [parts[recipe][name] for recipe in RECIPES]
        bars = axes.barh(RECIPES, widths, 0.6, left, color=colour, label=name)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.bar_label(bars, [f"{total:.3g} GB" for total in totals.values()], padding=3)
    axes.set(xlabel="GB, counted on the CPU", xlim=(0, 1.12 * max(totals.values())))
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=len(_COLOURS))
    sizes = ", ".join(f"{recipe} {total:.3g} GB" for recipe, total in totals.items())
    return style.finish(figure, f"A stacked bar for each recipe: {sizes}.")


class MemoryExplorer(widgets.VBox):
    def __init__(self) -> None:
        self.batch = widgets.SelectionSlider(
            options=_BATCHES, value=128, description="batch", continuous_update=False
        )
        self.picture = widgets.HTML()
        super().__init__([self.batch, self.picture])
        self.batch.observe(self._refresh, "value")
        self._refresh()

    def _refresh(self, change: object = None) -> None:
        try:
            self.picture.value = plot_memory(self.batch.value)._repr_html_()
        except Exception as error:  # JupyterLab hides an error in a callback
            self.picture.value = f'<b role="alert">{html.escape(repr(error))}</b>'


def explore_memory() -> widgets.Widget:
    """A slider for the batch size, over `plot_memory`."""
    return MemoryExplorer()
