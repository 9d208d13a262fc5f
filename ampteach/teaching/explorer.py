"""`explore`: controls that train a case for real, and the figure of what happened."""

import html
import time
from collections import OrderedDict
from collections.abc import Generator
from contextlib import closing
from typing import Any

import ipywidgets as widgets
import torch

from ampteach import cases
from ampteach.cases.declaration import Case
from ampteach.cases.parameters import SEED, Number, Parameter
from ampteach.cases.runner import steps_of
from ampteach.errors import UsageError, unknown
from ampteach.precision.conditions import conditions
from ampteach.precision.device import choose_device
from ampteach.teaching.curves import series
from ampteach.teaching.live_chart import plot_change
from ampteach.teaching.numbers import NumberExplorer
from ampteach.teaching.slices import Job, Slices
from ampteach.training.record import Run

_REMEMBERED = 64
_SLICE, _BETWEEN_FRAMES = 0.1, 0.4  # seconds of training


def explore(case: str, seed: int = 0, device: str | torch.device | None = None) -> widgets.Widget:
    """A widget for a case. It starts broken; each change of a control trains it again.

    `explore("numbers")` shows a typed number in five formats instead.
    """
    if case == "numbers":
        return NumberExplorer()
    if case not in cases.NAMES:
        raise unknown("case", case, (*cases.NAMES, "numbers"))
    return Explorer(cases.find(case), int(SEED.check(seed)), choose_device(device))


class _Control(widgets.Widget):
    in_browser = False  # true while a change that the reader made is being taken in

    def set_state(self, sync_data: dict[str, Any]) -> None:
        self.in_browser = True
        try:
            super().set_state(sync_data)
        finally:
            self.in_browser = False


class _Slider(_Control, widgets.SelectionSlider):
    pass


class _Dropdown(_Control, widgets.Dropdown):
    pass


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
        return _Slider(continuous_update=False, **look)
    return _Dropdown(**look)


def _captioned(control: widgets.Widget, caption: str) -> widgets.Widget:
    look = "font-size:11px;line-height:1.2;opacity:.75;margin:-4px 0 4px 8.4em"
    return widgets.VBox(
        [control, widgets.HTML(f'<div style="{look}">{html.escape(caption)}</div>')]
    )


def _without_bulk(run: Run) -> Run:
    """Only what is drawn. ipywidgets keeps a widget and its runs after its cell is rerun."""
    run.model = torch.nn.Identity()
    if "running_var" in run.history:
        run.history["running_var"] = series(run, "running_var").tolist()
    return run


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
        self.outcome = ""
        self._runs: OrderedDict[tuple[Any, ...], tuple[str, Run]] = OrderedDict()
        self._resetting = False
        self._slices = Slices()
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
        self._refresh(compare=False)

    def _refresh(self, change: Any = None, compare: bool = True) -> None:
        if self._resetting:
            return
        settings = {name: control.value for name, control in self.controls.items()}
        # Code that sets a control can read the result on its next line; the browser need not wait.
        wait = change is None or not change.owner.in_browser
        self._slices.start(self._guarded(self._show(settings, compare)), wait)

    def _guarded(self, job: Job) -> Job:
        # JupyterLab hides an error in a callback, so every one is shown here instead.
        try:
            yield from job
        except KeyboardInterrupt:
            self._fail("Interrupted. Move a control to train again.")
        except Exception as error:
            kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
            self._fail(f"This setting did not run. {kind}{error}")
        finally:
            self.progress.layout.display = "none"

    def _show(self, settings: dict[str, Any], compare: bool) -> Job:
        key, before = tuple(settings.values()), self.run if compare else None
        if key in self._runs:
            source = "Remembered from before."
            self._runs.move_to_end(key)
        else:
            began = time.perf_counter()
            run = yield from self._train(settings, before)
            self._runs[key] = (self.case.outcome(run), _without_bulk(run))
            where = "the GPU" if self.device.type == "cuda" else "the CPU, with CUDA's rules"
            source = f"Trained in {time.perf_counter() - began:.1f} s on {where}."
            if len(self._runs) > _REMEMBERED:
                self._runs.popitem(last=False)
        outcome, run = self._runs[key]
        before = None if run is before else before
        self._draw(run, before, outcome)
        self.status.value = html.escape(f"{source}{self._difference(run, before)}")
        self.run, self.outcome = run, outcome

    def _train(self, settings: dict[str, Any], before: Run | None) -> Generator[None, None, Run]:
        self.status.value = "Training…"
        self.progress.value, self.progress.layout.display = 0, None
        next_frame = 0.0
        with closing(steps_of(self.case, "broken", settings, self.seed, self.device)) as steps:
            while True:
                with conditions(self.device):
                    pause = time.perf_counter() + _SLICE
                    for run in steps:
                        if run.steps > 1 and time.perf_counter() > pause:
                            break
                    else:
                        return run
                self.progress.value = run.steps / run.settings["steps"]
                if time.perf_counter() > next_frame and self.progress.value < 0.8:
                    self._draw(run, before, "Training…")
                    next_frame = time.perf_counter() + _BETWEEN_FRAMES
                yield

    def _draw(self, run: Run, before: Run | None, title: str) -> None:
        self.picture.value = plot_change(run, before, title, self.case.panels)._repr_html_()
        self.picture.layout.visibility = "visible"

    def _difference(self, run: Run, before: Run | None) -> str:
        if before is None:
            return ""
        changed = [
            f"{name} {self.case.parameter(name).label(before.settings[name])}"
            for name in self.controls
            if before.settings[name] != run.settings[name]
        ]
        return f" The previous run had {', '.join(changed)}."

    def _fail(self, message: str) -> None:
        self.status.value = f'<b role="alert">{html.escape(message)}</b>'
        self.picture.layout.visibility = "hidden"  # it shows other settings than the controls do
