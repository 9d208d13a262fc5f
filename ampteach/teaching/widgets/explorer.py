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
from ampteach.cases.parameters import SEED
from ampteach.cases.runner import steps_of
from ampteach.errors import UsageError, unknown
from ampteach.precision.conditions import conditions
from ampteach.precision.device import choose_device
from ampteach.teaching.display.curves import series
from ampteach.teaching.widgets.busy import busy_notice
from ampteach.teaching.widgets.controls import Control
from ampteach.teaching.widgets.live_chart import plot_change
from ampteach.teaching.widgets.numbers import NumberExplorer
from ampteach.teaching.widgets.slices import Job, Slices
from ampteach.training.record import Run

_REMEMBERED = 64
_SLICE, _BETWEEN_FRAMES = 0.1, 0.4  # seconds of training
_WAITING = "Waiting for the kernel. The figure below is out of date."


def explore(case: str, seed: int = 0, device: str | torch.device | None = None) -> widgets.Widget:
    """A widget for a case. It starts broken; each change of a control trains it again.

    `explore("numbers")` shows a typed number in five formats instead.
    """
    if case == "numbers":
        return NumberExplorer()
    if case not in cases.NAMES:
        raise unknown("case", case, (*cases.NAMES, "numbers"))
    return Explorer(cases.find(case), int(SEED.check(seed)), choose_device(device))


def _without_bulk(run: Run) -> Run:
    """Only what is drawn. ipywidgets keeps a widget and its runs after its cell is rerun."""
    run.model = torch.nn.Identity()
    if "running_var" in run.history:
        run.history["running_var"] = series(run, "running_var").tolist()
    return run


class Explorer(widgets.VBox):
    def __init__(self, case: Case, seed: int, device: torch.device) -> None:
        self.case, self.seed, self.device = case, seed, device
        self.inputs = {name: Control(case.control(name), self._refresh) for name in case.controls}
        self.controls = {name: control.chooser for name, control in self.inputs.items()}
        self.reset_button = widgets.Button(
            description="Reset", tooltip="Back to the broken set-up", layout={"flex": "0 0 80px"}
        )
        self.progress = widgets.FloatProgress(max=1, layout={"display": "none"})
        self.status, self.picture = widgets.HTML(), widgets.HTML()
        self.run: Run | None = None
        self.outcome = ""
        self._runs: OrderedDict[tuple[Any, ...], tuple[str, Run]] = OrderedDict()
        self._figure = ""
        self._slices = Slices()
        grid = widgets.GridBox(
            list(self.inputs.values()),
            layout={
                "grid_template_columns": "repeat(auto-fit, minmax(330px, 1fr))",
                "max_width": "860px",
            },
        )
        bar = widgets.HBox(
            [self.reset_button, self.status, self.progress, busy_notice(self.picture)]
        )
        super().__init__([grid, bar, self.picture])
        self.reset_button.on_click(self._reset)
        self._refresh()

    def _reset(self, button: object) -> None:
        for control in self.inputs.values():
            control.show(control.parameter.default)
        self._refresh(compare=False)

    def _refresh(self, in_browser: bool = False, compare: bool = True) -> None:
        settings = {name: control.value for name, control in self.inputs.items()}
        # A running cell holds the job up, and until then the old verdict is not this setting's.
        self.outcome, self.status.value = "", _WAITING
        if self._figure:
            faint = self._figure.replace('alt="', 'alt="Out of date: ', 1)
            self.picture.value = f'<div style="opacity:.25">{faint}</div>'
        # Code that sets a control can read the result on its next line; the browser need not wait.
        self._slices.start(self._guarded(self._show(settings, compare)), wait=not in_browser)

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
        # The figure names its own settings: a busy kernel may hear of no change at all.
        settings = ", ".join(self._setting(name, run) for name in self.inputs)
        self._figure = (
            f'<div style="font-size:11px">Drawn for {html.escape(settings)}</div>'
            + plot_change(run, before, title, self.case.panels)._repr_html_()
        )
        self.picture.value = self._figure
        self.picture.layout.visibility = "visible"

    def _difference(self, run: Run, before: Run | None) -> str:
        if before is None:
            return ""
        changed = [
            self._setting(name, before)
            for name in self.controls
            if before.settings[name] != run.settings[name]
        ]
        return f" The previous run had {', '.join(changed)}."

    def _setting(self, name: str, run: Run) -> str:
        return f"{name} {self.case.parameter(name).label(run.settings[name])}"

    def _fail(self, message: str) -> None:
        self.status.value = f'<b role="alert">{html.escape(message)}</b>'
        self.picture.layout.visibility = "hidden"  # it shows other settings than the controls do
