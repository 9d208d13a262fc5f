"""One number in five formats: a table, a chart of their ranges, and the widget that joins them."""

import html
import math

import ipywidgets as widgets
import torch
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from ampteach.errors import UsageError
from ampteach.precision.formats import FORMATS, parse_number, smallest, store
from ampteach.teaching.display import style
from ampteach.teaching.display.style import Picture
from ampteach.teaching.display.tables import Table
from ampteach.teaching.widgets.blocks import BlockExplorer
from ampteach.teaching.widgets.busy import busy_notice

_EDGE = 160  # log2 of the chart's limits
# What the chart's title says of each fate, other than being stored as a normal number.
_LOSSES = {
    "underflows": "becomes 0",
    "rounded to the smallest": "rounds to the smallest non-zero value",
    "exact, subnormal": "is an exact subnormal",
    "rounded, subnormal": "rounds to a subnormal",
    "overflows": "overflows",
    "rounded to the largest": "rounds to the largest value",
    "clamped to the largest": "is clamped to the largest value",
}


def number_table(number: float) -> Table:
    """What each format stores for `number`."""
    rows = []
    for name, dtype in FORMATS.items():
        s = store(number, dtype)
        digits = 9 if name == "fp32" else 6
        value, below, above = (
            "–" if x is None else f"{x:.{digits}g}" for x in (s.value, s.below, s.above)
        )
        error = "–" if s.error is None else f"{100 * s.error:.2g}%" if s.error < 0.995 else "100%"
        rows.append((name, s.bits, value, s.fate, error, below, above))
    header = [
        "format",
        "sign, exponent, mantissa",
        "stored as",
        "what happens",
        "error",
        "next below",
        "next above",
    ]
    return Table(header, rows)


@style.styled
def plot_ranges(number: float, title: str) -> Picture:
    """The magnitudes that each format can hold, with `number` marked."""
    figure = style.new_figure(title, 2.7)
    axes = figure.subplots()
    for row, dtype in enumerate(FORMATS.values()):
        info = torch.finfo(dtype)
        tiny, normal, top = map(math.log2, (smallest(dtype), info.smallest_normal, info.max))
        axes.barh(row, normal - tiny, 0.6, tiny, color=style.SKY)
        axes.barh(row, top - normal, 0.6, normal, color=style.BLUE)
        axes.text(
            _EDGE + 4,
            row,
            f"{2**tiny:.0e} to {info.max:{',.0f' if top < 20 else '.0e'}}",
            va="center",
        )
    handles: list[Patch | Line2D] = [
        Patch(color=style.BLUE, label="normal: all digits"),
        Patch(color=style.SKY, label="subnormal: fewer digits"),
    ]
    if 0 < abs(number) < math.inf:
        place = max(-_EDGE + 1, min(math.log2(abs(number)), _EDGE - 1))
        beyond = "" if abs(place) < _EDGE - 1 else ", beyond the chart"
        label = f"{_typed(abs(number))}{beyond}"
        handles.append(axes.axvline(place, color=style.RED, label=label))
    axes.set_yticks(range(len(FORMATS)), list(FORMATS))
    axes.set(xlim=(-_EDGE, _EDGE), ylim=(len(FORMATS) - 0.4, -0.6), xlabel="magnitude")
    style.log_ticks(axes.xaxis, 2)
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    return style.finish(figure, "A bar for each format's range; fp16's and fp8's are far shorter.")


def _typed(number: float) -> str:
    """Short where that loses nothing: 65519.99 and 65520 have different fates."""
    return f"{number:g}" if float(f"{number:g}") == number else repr(number)


def headline(number: float) -> str:
    """Every format in which `number` is out of range or subnormal, and what becomes of it there."""
    if number == 0 or not math.isfinite(number):
        return f"{number:g} cannot be marked on a logarithmic axis"
    fates = {name: store(number, dtype).fate for name, dtype in FORMATS.items()}
    losses = [
        f"{words} in {', '.join(lost)}"
        for fate, words in _LOSSES.items()
        if (lost := [name for name in fates if fates[name] == fate])
    ]
    return f"{_typed(number)} {'; '.join(losses) or 'is stored as a normal number in every format'}"


class NumberExplorer(widgets.VBox):
    def __init__(self) -> None:
        self.text = widgets.Text("1e-8", description="number", continuous_update=False)
        self.reset_button = widgets.Button(description="Reset", layout={"width": "80px"})
        self.status, self.table, self.picture = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.table.add_class("jp-RenderedHTMLCommon")  # JupyterLab's own style for tables
        bar = widgets.HBox([self.text, self.reset_button, busy_notice(self.picture)])
        self.blocks = BlockExplorer(self.text)
        super().__init__([bar, self.status, self.table, self.picture, self.blocks])
        self.text.observe(self._refresh, "value")
        self.reset_button.on_click(lambda _: setattr(self.text, "value", "1e-8"))
        self.reset_button.on_click(lambda _: self.blocks.reset())
        self._refresh()

    def _refresh(self, change: object = None) -> None:
        try:
            number = parse_number(self.text.value)
            self.table.value = number_table(number)._repr_html_()
            self.picture.value = plot_ranges(number, headline(number))._repr_html_()
            self.status.value = f"Read as {number!r}. Type another number and press Enter."
        except Exception as error:
            message = str(error) if isinstance(error, UsageError) else repr(error)
            self.status.value = f'<b role="alert">{html.escape(message)}</b>'
            self.table.value = self.picture.value = ""
