import math
import random

import numpy as np
import pytest
import torch
from support.state import unchanged

import ampteach
from ampteach import cases

SHORT = {"bn_nan": {"outlier_step": 1}}


def short_run(name, variant="fixed", **more):
    return ampteach.run(name, variant, device="cpu", steps=3, **SHORT.get(name, {}), **more)


@pytest.mark.parametrize("name", cases.NAMES)
@pytest.mark.slow
def test_every_variant_gives_a_whole_record(name):
    assert {"broken", "fixed"} <= cases.find(name).variants.keys()
    for variant in cases.find(name).variants:
        run = short_run(name, variant)
        assert {len(values) for values in run.history.values()} == {3}
        kinds = [type(run.history[key][0]) for key in ("loss", "scale", "skipped")]
        assert kinds == [float, float, bool]
        assert isinstance(run.metrics["eval_loss"], float)
        assert cases.find(name).outcome(run).endswith(".")


@pytest.mark.parametrize("name", cases.NAMES)
def test_seeded_and_leaves_the_global_random_state_alone(name):
    def state():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before, first = state(), short_run(name, seed=1)
    assert state() == before
    torch.manual_seed(99)
    assert unchanged(short_run(name, seed=1).model, first.model.state_dict())
    assert not unchanged(short_run(name, seed=2).model, first.model.state_dict())


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)]
)
def test_the_callers_modes_do_not_matter(context):
    expected = ampteach.run("init_scale", "low_scale", device="cpu", steps=3)
    with context():
        run = ampteach.run("init_scale", "low_scale", device="cpu", steps=3)
    assert (run.history, run.metrics) == (expected.history, expected.metrics)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"case": "frozenbn"}, 'no case "frozenbn"; did you mean "frozen_bn"?'),
        ({"variant": "fix"}, 'did you mean "fixed"?'),
        ({"variant": ["a\nb"]}, "choose from broken, fixed"),
        ({"learning_rate": 1}, 'no frozen_bn parameter "learning_rate"; choose from lr'),
        ({"lr": -0.1}, "lr must be from 1e-06 to 1, got -0.1"),
        ({"lr": math.nan}, "lr must be finite"),
        ({"lr": math.inf}, "lr must be finite"),
        ({"lr": "0.1"}, "lr must be a number"),
        ({"lr": True}, "lr must be a number"),
        ({"steps": 10**9}, "steps must be from 1 to 5000"),
        ({"steps": 10**5000}, "steps must be from 1 to 5000"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"precision": "fp8"}, 'no precision "fp8"'),
        ({"rescale": "no"}, "rescale must be True or False"),
        ({"seed": -1}, "seed must be from 0"),
        ({"device": "gpu"}, 'no device "gpu"'),
        ({"case": "bn_nan", "steps": 10}, "outlier_step must be from 0 to 9, got 60: the bad"),
        ({"case": "bn_nan", "outlier_step": 9999}, "outlier_step must be from 0 to 119, got"),
        ({"case": "bn_nan", "steps": "many"}, "steps must be a number"),
        ({"case": "syncbn_ddp", "unlabelled": 10**5}, "unlabelled must be from 0 to 120, got"),
    ],
)
def test_bad_input_gets_one_line(arguments, message):
    with pytest.raises(ValueError) as error:
        ampteach.run(**{"case": "frozen_bn"} | arguments)
    assert message in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize("name", cases.NAMES)
def test_the_declaration_is_consistent(name):
    case = cases.find(name)
    assert len({claim.name for claim in case.claims}) == len(case.claims) > 0
    for parameter in map(case.parameter, case.controls):
        assert parameter.default in parameter.stops
        assert [parameter.check(stop) for stop in parameter.stops] == list(parameter.stops)
