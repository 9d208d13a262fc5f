"""`explore`: controls that train a case for real, and the figure of what happened."""

import html
import time
from collections import OrderedDict
from typing import Any

import ipywidgets as widgets
import torch

from ampteach import cases
from ampteach.cases.declaration import Case
from ampteach.cases.parameters import SEED, Number, Parameter
from ampteach.cases.runner import train
from ampteach.errors import UsageError, unknown
from ampteach.precision.device import choose_device
from ampteach.teaching.curves import plot_change
from ampteach.teaching.numbers import NumberExplorer
from ampteach.training.record import Run

_REMEMBERED = 64


def explore(case: str, seed: int = 0, device: str | torch.device | None = None) -> widgets.Widget:
    """A widget for a case. It starts broken; each change of a control trains it again.

    `explore("numbers")` shows a typed number in five formats instead.
    """
    if case == "numbers":
        return NumberExplorer()
    if case not in cases.NAMES:
        raise unknown("case", case, (*cases.NAMES, "numbers"))
    return Explorer(cases.find(case), int(SEED.check(seed)), choose_device(device))


def _control(parameter: Parameter) -> widgets.Widget:
    look = {
        "description": parameter.name,
        "tooltip": parameter.meaning,
        "style": {"description_width": "6.5em"},
        "layout": widgets.Layout(width="auto"),
        "options": [(parameter.label(stop), stop) for stop in parameter.stops],
        "value": parameter.default,
    }
    if isinstance(parameter, Number):
        return widgets.SelectionSlider(continuous_update=False, **look)
    return widgets.Dropdown(**look)


def _captioned(control: widgets.Widget, caption: str) -> widgets.Widget:
    look = "font-size:11px;line-height:1.2;opacity:.75;margin:-4px 0 4px 8.4em"
    return widgets.VBox(
        [control, widgets.HTML(f'<div style="{look}">{html.escape(caption)}</div>')]
    )


class Explorer(widgets.VBox):
    def __init__(self, case: Case, seed: int, device: torch.device) -> None:
        self.case, self.seed, self.device = case, seed, device
        self.controls = {name: _control(case.parameter(name)) for name in case.controls}
        self.reset_button = widgets.Button(
            description="Reset", tooltip="Back to the broken set-up", layout={"flex": "0 0 80px"}
        )
        self.progress = widgets.FloatProgress(max=1, layout={"display": "none"})
        self.status, self.picture = widgets.HTML(), widgets.HTML()
        self.run: Run | None = None
        self._runs: OrderedDict[tuple[Any, ...], Run] = OrderedDict()
        self._resetting = False
        self._last_progress = 0.0
        grid = widgets.GridBox(
            [_captioned(c, case.parameter(name).meaning) for name, c in self.controls.items()],
            layout={
                "grid_template_columns": "repeat(auto-fit, minmax(330px, 1fr))",
                "max_width": "860px",
            },
        )
        bar = widgets.HBox([self.reset_button, self.status, self.progress])
        super().__init__([grid, bar, self.picture])
        for control in self.controls.values():
            control.observe(self._refresh, "value")
        self.reset_button.on_click(self._reset)
        self._refresh()

    def _reset(self, button: object) -> None:
        self._resetting = True
        try:
            for name, control in self.controls.items():
                control.value = self.case.parameter(name).default
        finally:
            self._resetting = False
        self.run = None
        self._refresh()

    def _refresh(self, change: object = None) -> None:
        # JupyterLab hides an error in a callback, so every one is shown here instead.
        if self._resetting:
            return
        try:
            self._show({name: control.value for name, control in self.controls.items()})
        except KeyboardInterrupt:
            self._fail("Interrupted. Move a control to train again.")
        except Exception as error:
            kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
            self._fail(f"This setting did not run. {kind}{error}")
        finally:
            self.progress.layout.display = "none"

    def _show(self, settings: dict[str, Any]) -> None:
        key = tuple(settings.values())
        where = "the GPU" if self.device.type == "cuda" else "the CPU, with CUDA's rules"
        if key in self._runs:
            source = "Remembered from before."
            self._runs.move_to_end(key)
        else:
            self.status.value = "Training…"
            self.progress.value, self.progress.layout.display = 0, None
            began = time.perf_counter()
            self._runs[key] = train(
                self.case, "broken", settings, self.seed, self.device, self._advance
            )
            source = f"Trained in {time.perf_counter() - began:.1f} s on {where}."
            if len(self._runs) > _REMEMBERED:
                self._runs.popitem(last=False)
        run = self._runs[key]
        before = None if run is self.run else self.run
        outcome = self.case.outcome(run)
        self.picture.value = plot_change(run, before, outcome, self.case.panels)._repr_html_()
        self.picture.layout.visibility = "visible"
        self.status.value = html.escape(f"{source}{self._difference(run, before)}")
        self.run = run

    def _difference(self, run: Run, before: Run | None) -> str:
        if before is None:
            return ""
        changed = [
            f"{name} {self.case.parameter(name).label(before.settings[name])}"
            for name in self.controls
            if before.settings[name] != run.settings[name]
        ]
        return f" The previous run had {', '.join(changed)}."

    def _advance(self, run: Run) -> None:
        if (now := time.perf_counter()) > self._last_progress + 0.1:
            self.progress.value, self._last_progress = run.steps / run.settings["steps"], now

    def _fail(self, message: str) -> None:
        self.status.value = f'<b role="alert">{html.escape(message)}</b>'
        self.picture.layout.visibility = "hidden"  # it shows other settings than the controls do
