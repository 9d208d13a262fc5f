import pytest
import torch
from support import loops
from support.watching import kinds, watched
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampteach


class Two(nn.Module):
    def __init__(self, through):
        super().__init__()
        self.body, self.head, self.through = nn.Linear(8, 8), nn.Linear(8, 1), through
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.head(self.through(self, x))


def report_of(through, steps=14, **options):
    return watched(loops.amp(Two(through), dtype=torch.bfloat16), steps, **options)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("steps", [3, 14])
def test_a_checkpoint_that_cuts_the_graph_is_a_finding(steps, level):
    report = report_of(lambda m, x: checkpoint(m.body, x, use_reentrant=True), steps, level=level)
    (finding,) = report.findings
    assert (finding.kind, finding.module, finding.file) == ("no_gradient", "body", __file__)
    assert "reentrant checkpoint" in finding.cause and not report.observations


@pytest.mark.parametrize("steps", [3, 14])
@pytest.mark.parametrize(
    ("through", "words"),
    [
        (lambda m, x: m.body(x).detach(), "body.weight, body.bias, which got no gradient"),
        (lambda m, x: torch.no_grad()(m.body.__call__)(x), "switched off"),
    ],
)
def test_a_cut_that_may_be_meant_is_an_observation(through, words, steps, level):
    report = report_of(through, steps, level=level)
    (seen,) = report.observations
    assert (seen.kind, seen.module, seen.file) == ("no_gradient", "body", __file__)
    assert words in seen.cause and not report.findings


def test_an_unused_weight_is_named_and_its_module_is_not_accused():
    model = loops.mlp()
    model.mask_token = nn.Parameter(torch.zeros(16))
    report = watched(loops.amp(model, dtype=torch.bfloat16), 12)
    (seen,) = report.observations
    assert "holds mask_token," in seen.cause and not report.findings


def test_gradients_that_the_loop_drops_did_come():
    model = loops.mlp()
    built = loops.amp(model, dtype=torch.bfloat16, between=lambda *_: model[2].zero_grad())
    report = watched(built, 14)
    assert [seen.kind for seen in report.observations] == ["standing_still"] and not report.findings


@pytest.mark.parametrize(
    "through",
    [
        lambda m, x: x,  # a spare module that never runs
        lambda m, x: m.body.requires_grad_(False)(x),
        lambda m, x: m.body(x) if m.calls % 7 == 0 else x,  # an expert that is seldom chosen
        lambda m, x: m.body(x).detach() if m.calls < 13 else m.body(x),  # a warm-up
        lambda m, x: checkpoint(m.body, x.requires_grad_(), use_reentrant=True),
        lambda m, x: checkpoint(m.body, x, use_reentrant=False),
    ],
)
def test_healthy_loops_that_tempt_it(through):
    report = report_of(through)
    assert kinds(report) == [] and "no_gradient" not in str(report)


def test_a_weight_that_no_optimizer_has_is_not_trainable():
    model = Two(lambda m, x: m.body(x).detach())
    built = loops.amp(model, optimizer=torch.optim.Adam(model.head.parameters()))
    assert kinds(watched(built, 14)) == []


def test_an_optimizer_that_steps_inside_backward():
    model = loops.mlp()
    optimizers = {p: torch.optim.SGD([p]) for p in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(
            lambda p: optimizers[p].step() or optimizers[p].zero_grad()
        )
    with ampteach.watch() as watcher:
        for i in range(14):
            loops.mse(model, i).backward()
    assert kinds(watcher.report()) == [] and watcher.report().applied == 4 * 14
