"""The course's usual figure, with a second panel in which something grows towards a limit."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from ampteach.teaching.display import curves, style
from ampteach.teaching.display.style import Picture
from ampteach.training.record import Run

_ROOM_ABOVE = 0.5  # decades


@dataclass(frozen=True)
class Limit:
    """The entry of `history` that is drawn, its axis label, and the limit's value and name."""

    key: str
    label: str
    value: float
    name: str


@style.styled
def plot_against(limit: Limit, runs: Iterable[Run], title: str) -> Picture:
    lines: curves.Lines = [(run, style.line(run.variant, run.label)) for run in runs]
    figure = style.new_figure(title, 3.6)
    left, right = figure.subplots(1, 2)
    used = curves.draw_panel(left, "loss", lines, math.inf)
    used |= curves.draw_panel(right, limit.key, lines, math.inf)
    height = math.log10(limit.value)
    right.axhline(height, color=style.BLACK, ls=":", lw=1)
    right.annotate(limit.name, (0, height), (2, 3), textcoords="offset points", fontsize=8.5)
    right.set_ylim(top=max(right.get_ylim()[1], height + _ROOM_ABOVE))
    right.set_ylabel(limit.label)
    style.log_ticks(right.yaxis)
    handles = curves.legend_entries(lines, used)
    figure.legend(handles=handles, loc="outside lower center", ncols=min(len(handles), 5))
    return style.finish(figure, curves.describe(lines, ("loss", limit.label)))
