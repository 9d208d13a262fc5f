"""The site's recorded runs are fresh, and a change that makes them stale is noticed."""

import dataclasses
import shutil

import pytest

from ampteach import cases
from ampteach.cases.declaration import Variant
from ampteach.cases.small import init_scale
from website import ROOT, recordings, staleness
from website.explore_cells import explored_cases
from website.fingerprint import fingerprint
from website.grid import grid, point, suggested_values

EXPLORED = explored_cases()
CASE = init_scale.CASE


def why_stale(case, suggestions=None):
    points = grid(case, suggestions or EXPLORED[case.name])
    return staleness.why_stale(case, points, recordings.read(case.name))


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPLORED)
def test_a_recording_is_fresh(name):
    reason = why_stale(cases.find(name))
    assert reason is None, f"The recording of {name} is stale: {reason}. Run make recordings."


def test_nothing_else_is_recorded():
    assert {path.stem for path in recordings.FOLDER.iterdir()} == EXPLORED.keys()


def with_parameter(name, **changes):
    changed = dataclasses.replace(CASE.parameter(name), **changes)
    parameters = tuple(changed if p.name == name else p for p in CASE.parameters)
    return dataclasses.replace(CASE, parameters=parameters)


def test_a_changed_declaration_is_noticed():
    assert "defaults" in why_stale(with_parameter("steps", default=61))
    assert "stops" in why_stale(with_parameter("backoff", stops=(0.1, 0.5, 0.6)))
    assert "controls" in why_stale(dataclasses.replace(CASE, controls=CASE.controls[:-1]))
    assert "panels" in why_stale(dataclasses.replace(CASE, panels=("loss",)))
    added = {"new": Variant("new", {"init_scale": 2.0**-24, "backoff": 0.1, "loss": "l1"})}
    assert "other settings" in why_stale(dataclasses.replace(CASE, variants=CASE.variants | added))


def test_a_new_suggestion_is_noticed():
    suggestions = [*EXPLORED[CASE.name], "Reset, set `backoff` to 0.1, and lower `init_scale`."]
    assert "other settings" in why_stale(CASE, suggestions)


def test_changed_behaviour_is_noticed_though_the_code_of_the_case_is_the_same(monkeypatch):
    autocast = init_scale.autocast
    monkeypatch.setattr(init_scale, "autocast", lambda device, _: autocast(device, "bf16"))
    assert "other steps are skipped" in why_stale(CASE)


def test_a_changed_loss_is_noticed(monkeypatch):
    distance = init_scale.DISTANCES["frobenius"]
    monkeypatch.setitem(init_scale.DISTANCES, "frobenius", lambda a, b: 1.05 * distance(a, b))
    assert "loss at step 0" in why_stale(CASE)


@pytest.mark.parametrize(
    ("file", "old", "new", "noticed"),
    [
        ("cases/small/bn_nan.py", "lr=0.02", "lr=0.0201", True),
        ("cases/small/bn_nan.py", "finite but wrong", "wrong", True),
        ("cases/small/bn_nan.py", "average.lerp_(", "buffer.lerp_(", True),
        ("fixes/guard.py", "class BatchNormGuard:", "class BatchNormGuard(dict):", True),
        ("training/networks/models.py", "def small_bn_net(", "@cache\ndef small_bn_net(", True),
        ("cases/small/bn_nan.py", "# GradScaler refuses", "\n    # The scaler refuses", False),
        ("cases/small/bn_nan.py", "Three untrained", "Some untrained", False),
        ("cases/small/bn_nan.py", "without the bad image all is well", "all is well", False),
        ("cases/small/frozen_bn.py", "MOMENTUM = 0.9", "MOMENTUM = 0.8", False),
        ("training/networks/models.py", "def upscaler(", "@cache\ndef upscaler(", False),
    ],
)
def test_the_fingerprint_follows_only_code_that_runs(tmp_path, file, old, new, noticed):
    package = tmp_path / "ampteach"
    shutil.copytree(ROOT / "ampteach", package, ignore=shutil.ignore_patterns("__pycache__"))
    source = (package / file).read_text("utf-8")
    assert old in source
    (package / file).write_text(source.replace(old, new), "utf-8")
    assert (fingerprint("bn_nan", tmp_path) != fingerprint("bn_nan")) == noticed


def test_changed_code_makes_a_recording_stale():
    recording = recordings.read(CASE.name) | {"code": fingerprint("bn_nan")}
    assert "code" in staleness.why_runs_are_wrong(CASE, recording)


def test_a_suggestion_is_read_clause_by_clause():
    text = "Reset, choose `kept`, and try every `loss`. Then set `backoff` to 0.99."
    losses = list(CASE.parameter("loss").stops)
    assert suggested_values(CASE, text) == {"scaler": ["kept"], "loss": losses, "backoff": [0.99]}
    assert point(CASE, {"scaler": "kept", "loss": "l1", "backoff": 0.99}) in grid(CASE, [text])


@pytest.mark.parametrize("name", EXPLORED)
def test_the_grid_has_the_start_the_fix_and_every_stop(name):
    case = cases.find(name)
    points = grid(case, EXPLORED[name])
    assert points[0] == point(case, {}) and point(case, case.variants["fixed"].changes) in points
    for control in case.controls:
        assert all(point(case, {control: s}) in points for s in case.parameter(control).stops)


def test_recording_keeps_known_runs_and_trains_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(recordings, "FOLDER", tmp_path)
    case = cases.find("lbfgs")
    points = [point(case, {"line_search": True}), point(case, {})]
    kept = {"settings": list(points[0]), "outcome": "from before"}
    recordings.write(case.name, recordings.record(case, points, [kept]))
    old, new = recordings.read(case.name)["runs"]
    assert old == kept
    assert "non-finite" in new["outcome"] and new["curves"]["loss"][-1] is None
