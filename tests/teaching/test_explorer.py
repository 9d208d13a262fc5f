import asyncio
import base64
import dataclasses
import math
import random
import re
import threading

import pytest
import torch
from support.charts import collisions

import ampteach
from ampteach import cases
from ampteach.cases.parameters import Number
from ampteach.cases.small.frozen_bn import pretrained_model
from ampteach.precision.formats import parse_number
from ampteach.teaching.widgets.controls import Control
from ampteach.teaching.widgets.explorer import Explorer
from ampteach.training.networks.models import batchnorms

STEPS_NEEDED = {"bn_nan": 120, "syncbn_ddp": 60}  # for their sliders' last stops


def shown(explorer):
    """The picture, once it is certain that a run succeeded and that its figure can be read."""
    assert 'role="alert"' not in explorer.status.value, explorer.status.value
    png = base64.b64decode(re.search(r'base64,([^"]+)', explorer.picture.value)[1])
    assert png.startswith(b"\x89PNG")
    assert collisions(explorer.case.panels) == [], explorer.run.settings
    return png


def quick(name="init_scale", steps=4, **changes):
    """The case's real widget, with short runs."""
    case = cases.find(name)
    parameters = tuple(
        dataclasses.replace(p, default=steps) if p.name == "steps" else p for p in case.parameters
    )
    case = dataclasses.replace(case, parameters=parameters, **changes)
    return Explorer(case, 0, torch.device("cpu"))


@pytest.mark.parametrize("name", cases.NAMES)
@pytest.mark.slow
def test_every_control_retrains_and_redraws(name):
    explorer = ampteach.explore(name, device="cpu")
    for key, control in explorer.controls.items():
        before = shown(explorer)
        assert not getattr(control, "continuous_update", False)
        control.index = 0 if control.index else len(control.options) - 1
        assert shown(explorer) != before
        assert explorer.run.settings[key] == control.value
        assert explorer.outcome[:20] in explorer.picture.value
        explorer.reset_button.click()


@pytest.mark.parametrize("name", cases.NAMES)
@pytest.mark.slow
def test_every_stop_of_every_control_gives_a_figure(name):
    explorer, rng = quick(name, STEPS_NEEDED.get(name, 12)), random.Random(0)
    orders = {c: rng.sample(s := c.parameter.stops, len(s)) for c in explorer.inputs.values()}
    for turn in range(max(map(len, orders.values()))):
        for control, order in orders.items():  # move all the controls, and train once
            control.show(order[turn % len(order)])
        explorer._refresh()
        assert shown(explorer)


@pytest.mark.parametrize("name", cases.NAMES)
@pytest.mark.slow
def test_the_limits_that_a_box_states_are_its_real_ones(name):
    explorer = quick(name, STEPS_NEEDED.get(name, 12))
    for key, control in explorer.inputs.items():
        if not isinstance(control.parameter, Number):
            continue
        control.box.value = "1e30"
        limits = re.search(r"must be from (\S+) to (\S+), got", control.caption.value).groups()
        control.show(control.value)  # clears the refusal
        for limit in limits:
            control.box.value = limit
            assert "alert" not in control.caption.value and shown(explorer)
            assert explorer.run.settings[key] == parse_number(limit)
        explorer.reset_button.click()


def test_no_more_layers_can_be_frozen_than_there_are():
    assert cases.find("frozen_bn").control("frozen").high == len(batchnorms(pretrained_model()))


def test_a_box_is_as_wide_as_its_value():
    control = Control(Number("outlier", "a factor", 1.0, 1, 1e15, (1.0, 1e7)), lambda _: None)
    for value in (1e7, 1e11, 10 / 3):
        control.show(value)
        assert int(re.search(r"(\d+)ch", control.box.layout.width)[1]) >= len(control.box.value)


@pytest.mark.slow
def test_a_repair_after_training_is_not_passed_off_as_the_curve():
    explorer = ampteach.explore("bn_nan", device="cpu")
    explorer.controls["remedy"].value = "recalibrate"
    assert shown(explorer) and math.isnan(explorer.run.history["running_var"][-1])
    assert "non-finite, as the curve shows. After recalibration they are usable" in explorer.outcome


def test_remembers_compares_and_resets():
    explorer = quick()
    first, opening = explorer.run, shown(explorer)
    explorer.controls["scaler"].value = "kept"
    assert "previous run had scaler rebuilt" in explorer.status.value
    assert "previous run: loss" in explorer.picture.value
    explorer.controls["loss"].value = "l1"
    explorer.reset_button.click()
    assert explorer.run is first and "Remembered" in explorer.status.value
    assert shown(explorer) == opening and explorer.controls["loss"].value == "mse"


@pytest.fixture
def a_frame_for_every_step(monkeypatch):
    monkeypatch.setattr("ampteach.teaching.widgets.explorer._SLICE", 0)
    monkeypatch.setattr("ampteach.teaching.widgets.explorer._BETWEEN_FRAMES", 0)


def test_the_curve_and_the_progress_bar_grow(a_frame_for_every_step):
    explorer, progress, frames = quick(steps=8), [], []
    explorer.progress.observe(lambda change: progress.append(change.new), "value")
    explorer.picture.observe(lambda change: frames.append(change.new), "value")
    explorer.controls["scaler"].value = "kept"
    assert progress[1:] == [steps / 8 for steps in range(2, 9)]
    assert len(frames) > 4 and ["Training…" in frame for frame in frames[-2:]] == [True, False]


def test_a_sliced_run_is_the_run_that_ampteach_run_gives(a_frame_for_every_step):
    expected = ampteach.run("frozen_bn", steps=6, device="cpu")
    assert repr(quick("frozen_bn", steps=6).run.history) == repr(expected.history)


@pytest.mark.parametrize("on_a_thread", [False, True])
def test_a_newer_setting_from_the_browser_cancels_the_run(a_frame_for_every_step, on_a_thread):
    trained = []

    def train(settings, seed, device):
        for run in cases.find("init_scale").train(settings, seed, device):
            trained.append(settings.loss)
            yield run

    def move(control, index):
        if on_a_thread:  # as ipykernel 7 delivers it
            thread = threading.Thread(target=control.set_state, args=({"index": index},))
            thread.start()
            thread.join()
        else:
            control.set_state({"index": index})

    async def reader():
        explorer = quick(steps=8, train=train)
        move(explorer.controls["loss"], 1)
        while "l1" not in trained:
            await asyncio.sleep(0)
        with torch.autocast("cpu", torch.float16):  # a cell that runs meanwhile gets stock torch
            assert torch.ones(1).half().exp().dtype == torch.float16
        move(explorer.controls["loss"], 2)
        while explorer.run.settings["loss"] != "frobenius":
            await asyncio.sleep(0.01)
        return explorer

    explorer = asyncio.run(asyncio.wait_for(reader(), 120))
    assert trained.count("l1") < 8 == trained.count("frobenius")
    assert shown(explorer) and "previous run had loss mse" in explorer.status.value


@pytest.mark.parametrize(("text", "value"), [("4095", 4095), ("4,095", 4095), (" 2^9 ", 512)])
def test_a_typed_value_is_the_one_that_runs(text, value):
    explorer = quick()
    control = explorer.inputs["init_scale"]
    control.box.value = text
    assert shown(explorer) and explorer.run.settings["init_scale"] == value
    assert f"init_scale {control.box.value}," in explorer.picture.value
    explorer.controls["loss"].value = "l1"
    assert explorer.run.settings["init_scale"] == value
    explorer.reset_button.click()
    assert (control.box.value, explorer.run.settings["init_scale"]) == ("2^16", 2**16)


@pytest.mark.parametrize(
    ("text", "message"), [("-1", "must be from"), ("<b>", "&lt;b&gt;"), ("1,5", "ambiguous")]
)
def test_a_typed_value_that_cannot_run_is_refused_and_undone(text, message):
    explorer = quick()
    control, first = explorer.inputs["init_scale"], explorer.run
    control.box.value = text
    assert message in control.caption.value and control.box.value == "2^16"
    assert explorer.run is first and shown(explorer)


def test_while_a_cell_runs_the_old_verdict_is_marked_as_old():
    async def reader():
        explorer = quick()
        explorer.controls["scaler"].set_state({"index": 1})  # no await: the kernel stays busy
        assert "Waiting" in explorer.status.value and explorer.outcome == ""
        assert 'alt="Out of date: ' in explorer.picture.value
        while not explorer.outcome:
            await asyncio.sleep(0.01)
        assert "Out of date" not in explorer.picture.value
        assert "scaler kept" in explorer.picture.value

    asyncio.run(asyncio.wait_for(reader(), 120))


def test_a_figure_keeps_nothing_of_the_one_before():
    explorer = quick("underflow")
    opening = shown(explorer)
    explorer.controls["scale"].index = len(explorer.controls["scale"].options) - 1
    explorer.reset_button.click()
    assert shown(explorer) == opening


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (RuntimeError("<b>oops"), "RuntimeError: &lt;b&gt;oops"),
        (KeyboardInterrupt(), "Interrupted"),
    ],
)
def test_an_error_is_shown_in_place_and_the_next_run_works(error, message):
    def train(settings, seed, device):
        if settings.loss == "l1":
            raise error
        return cases.find("init_scale").train(settings, seed, device)

    explorer = quick(train=train)
    explorer.controls["loss"].value = "l1"
    assert message in explorer.status.value and explorer.picture.layout.visibility == "hidden"
    explorer.controls["loss"].value = "frobenius"
    assert shown(explorer) and explorer.picture.layout.visibility == "visible"
