"""No sound loop gets a finding. HEALTHY_LOOPS=1000 in the environment tries more of them."""

import os

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from support import idioms
from support.watching import complete

import ampteach

LOOPS = int(os.environ.get("HEALTHY_LOOPS", 40))
PLAINEST = {part: choices[0] for part, choices in idioms.CHOICES.items()}


def watched(recipe, level):
    torch.manual_seed(0)
    with ampteach.emulate_cuda():
        loop = idioms.Loop(recipe)
        rebuilds = recipe["between steps"] in ("resume", "roll back", "new phase")
        models = None if recipe["watch is given"] == "nothing" else list(loop.models)
        known = recipe["watch is given"] == "everything" and not rebuilds
        with ampteach.watch(models, loop.optimizers if known else None, level=level) as watcher:
            for i in range(idioms.STEPS):
                loop.step(i)
    assert all(weight.isfinite().all() for weight in loop.models.parameters())
    return complete(watcher)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:.*have requires_grad")
@pytest.mark.parametrize("depth", ["full", "light"])
@settings(
    max_examples=LOOPS,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(recipe=idioms.recipes)
@example(
    recipe=PLAINEST
    | {
        "scale": 2.0**19,
        "loss is computed": "after it",
        "schedule": "restarts",
        "between steps": "resume",
    }
)
@example(
    recipe=PLAINEST
    | {
        "scale": 2.0**16,
        "growth": 4,
        "loss": "cross entropy",
        "loss is computed": "inside autocast",
        "before unscaling": "clip to a scaled bound",
        "optimizer": "Adam",
        "optimizers": "two models",
        "between steps": "roll back",
    }
)
def test_no_finding(depth, recipe):
    report = watched(recipe, depth)
    assert report.applied and not report.findings, report
