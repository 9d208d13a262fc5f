"""One parameter of a case as a reader sets it: a menu, or a slider with a box to type into."""

import html
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from ampteach.cases.parameters import Number, Parameter
from ampteach.errors import UsageError
from ampteach.precision.formats import parse_number

_SHORTEST_BOX = 8  # characters
_BOX_PADDING = 24  # pixels


class _Reported(widgets.Widget):
    in_browser = False  # true while a change that the reader made is being taken in

    def set_state(self, sync_data: dict[str, Any]) -> None:
        self.in_browser = True
        try:
            super().set_state(sync_data)
        finally:
            self.in_browser = False


class _Slider(_Reported, widgets.SelectionSlider):
    pass


class _Dropdown(_Reported, widgets.Dropdown):
    pass


class _Box(_Reported, widgets.Text):
    pass


class Control(widgets.VBox):
    """`value` is the setting. A typed one may lie between the slider's stops, or beyond them.

    `changed` is told whether the change came from the browser.
    """

    def __init__(self, parameter: Parameter, changed: Callable[[bool], None]) -> None:
        self.parameter, self._changed = parameter, changed
        self.value: Any = parameter.default
        self._showing = False
        look = {
            "description": parameter.name,
            "tooltip": parameter.meaning,
            "style": {"description_width": "7.8em"},
            "layout": widgets.Layout(width="auto", flex="1 1 auto"),
            "options": [(parameter.label(stop), stop) for stop in parameter.stops],
            "value": parameter.default,
        }
        self.box, self.caption = None, widgets.HTML()
        if isinstance(parameter, Number):
            # The slider's own readout can be typed into, and ignores all but the stops.
            self.chooser = _Slider(continuous_update=False, readout=False, **look)
            self.box = _Box(
                parameter.label(parameter.default),
                continuous_update=False,
                tooltip=f"Type a value {parameter.span}, and press Enter",
                layout={"flex": "0 0 auto"},
            )
            self.box.observe(self._typed, "value")
        else:
            self.chooser = _Dropdown(**look)
        self.chooser.observe(self._chosen, "value")
        row = widgets.HBox([part for part in (self.chooser, self.box) if part is not None])
        super().__init__([row, self.caption])
        self.show(self.value)

    def show(self, value: Any) -> None:
        """Take on `value` without telling anyone."""
        self.value, self._showing = value, True
        try:
            self.chooser.value = value if self.box is None else self._nearest_stop(value)
            if self.box is not None:
                self.box.value = self.parameter.label(value)
                self.box.layout.width = self._box_width(value)
        finally:
            self._showing = False
        self._say(html.escape(self.parameter.meaning))

    def _box_width(self, value: Any) -> str:
        """Wide enough for `value` and for every stop, so that no digit is cut off."""
        lengths = (len(self.parameter.label(one)) for one in (value, *self.parameter.stops))
        return f"calc({max(_SHORTEST_BOX, *lengths)}ch + {_BOX_PADDING}px)"

    def _nearest_stop(self, value: float) -> Any:
        stops: Any = self.parameter.stops
        return min(stops, key=lambda stop: abs(stop - value))

    def _chosen(self, change: Any) -> None:
        if not self._showing:
            self.show(change.new)
            self._changed(change.owner.in_browser)

    def _typed(self, change: Any) -> None:
        if self._showing:
            return
        labels = {self.parameter.label(stop): stop for stop in self.parameter.stops}
        text = change.new.strip()
        try:
            value = labels[text] if text in labels else self.parameter.check(parse_number(text))
        except UsageError as error:
            kept = f"{error}. The value is still {self.parameter.label(self.value)}."
            self.show(self.value)
            self._say(f'<b role="alert">{html.escape(kept)}</b>')
        else:
            self.show(value)
            self._changed(change.owner.in_browser)

    def _say(self, markup: str) -> None:
        look = "font-size:11px;line-height:1.2;opacity:.75;margin:-4px 0 4px 9.9em"
        self.caption.value = f'<div style="{look}">{markup}</div>'
