import base64
import dataclasses
import random
import re

import pytest
import torch

import ampteach
from ampteach import cases
from ampteach.teaching.explorer import Explorer


def shown(explorer):
    """The picture, once it is certain that a run succeeded."""
    assert 'role="alert"' not in explorer.status.value, explorer.status.value
    png = base64.b64decode(re.search(r'base64,([^"]+)', explorer.picture.value)[1])
    assert png.startswith(b"\x89PNG")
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
def test_every_control_retrains_and_redraws(name):
    explorer = ampteach.explore(name, device="cpu")
    for key, control in explorer.controls.items():
        before = shown(explorer)
        assert not getattr(control, "continuous_update", False)
        control.index = 0 if control.index else len(control.options) - 1
        assert shown(explorer) != before
        assert explorer.run.settings[key] == control.value
        assert explorer.case.outcome(explorer.run)[:20] in explorer.picture.value
        explorer.reset_button.click()


@pytest.mark.parametrize("name", cases.NAMES)
def test_every_stop_of_every_control_gives_a_figure(name):
    explorer, rng = (
        quick(name, steps={"bn_nan": 120, "syncbn_ddp": 60}.get(name, 12)),
        random.Random(0),
    )
    orders = {c: rng.sample(range(n := len(c.options)), n) for c in explorer.controls.values()}
    for turn in range(max(map(len, orders.values()))):
        explorer._resetting = True  # move all the controls, and train once
        for control, order in orders.items():
            control.index = order[turn % len(order)]
        explorer._resetting = False
        explorer._refresh()
        assert shown(explorer)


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


def test_shows_progress():
    explorer, seen = quick(), []
    explorer.progress.observe(lambda change: seen.append(change.new), "value")
    explorer.controls["scaler"].value = "kept"
    assert any(0 < value <= 1 for value in seen)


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
