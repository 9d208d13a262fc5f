"""Faults whose numbers look like those of another cause get their own."""

import gc

import pytest
import torch
import torch.nn.functional as F
from support import loops
from support.watching import complete, kinds, observed, watched

import ampteach

BF16 = torch.bfloat16
pytestmark = pytest.mark.usefixtures("lateness")


def first_kind(loss, dtype=BF16):
    return kinds(watched(loops.amp(loops.mlp(), loss, dtype), 8))[:1]


@pytest.mark.parametrize("stored", [torch.float32, BF16])
@pytest.mark.parametrize(
    ("points", "rounded"),
    [
        (torch.arange(256) / 256, False),
        (torch.arange(-256, 256) / 256, False),
        ((torch.arange(128) + 0.5) / 128, False),
        (torch.linspace(0, 1, 200), True),
    ],
)
def test_an_exact_grid_has_not_been_rounded(points, rounded, stored):
    points = points.bfloat16().to(stored)

    def loss(model, i):
        return model((points[:, None] * 2.0 ** torch.arange(8) * 6.28).sin()).float().mean()

    assert first_kind(loss) == ["lost_resolution"] * rounded


MASK = torch.zeros(32, 8).index_fill(0, torch.tensor(3), -1e6)


@pytest.mark.parametrize(
    ("spoil", "kind"),
    [
        (lambda x: x.index_put((torch.tensor(3), torch.tensor(3)), x.min() * 1e6), "overflow"),
        (lambda x: x.masked_fill(x == x.min(), -1e6), "lost_constant"),
        (lambda x: x + MASK, "lost_constant"),
        (lambda x: MASK, "lost_constant"),
        (lambda x: x + MASK[:, :1], "lost_constant"),
    ],
)
def test_an_outlier_is_no_constant(spoil, kind):
    def loss(model, i):
        return model(spoil(loops.data()[0])).float().mean()

    assert first_kind(loss, torch.float16) == [kind]


KNOWN = torch.arange(32)[:, None] != torch.full((32, 8), 3)  # no entry of row 3
LENGTHS = KNOWN.sum(1).float()


@pytest.mark.parametrize(
    ("divide", "kind"),
    [
        (lambda x: x.sum(1) / KNOWN.sum(1), "empty_mean"),
        (lambda x: x.sum(1) / KNOWN.sum(1).float(), "empty_mean"),
        (lambda x: x.sum(1) / KNOWN.float().sum(1), "empty_mean"),
        (lambda x: 2 * x.sum(1) / ((KNOWN.sum(1) + KNOWN.sum(1)) / 2), "empty_mean"),
        (lambda x: x.sum(1) / LENGTHS, "empty_mean"),
        (lambda x: x[3].sum() / len(x[3][KNOWN[3]]), "empty_mean"),
        (lambda x: x[3].sum() / x[3].abs().sum(), "singularity"),
        (lambda x: x[3].norm() / x[3].norm().detach(), "singularity"),
        (lambda x: x / (x.detach() * 9).round().amax(1, keepdim=True), "singularity"),
        (lambda x: x / KNOWN.long().amax(1, keepdim=True), "singularity"),
    ],
)
def test_zero_over_zero_is_a_mean_only_if_a_sum_is_divided_by_a_count(divide, kind):
    def loss(model, i):
        x = (model(loops.data()[0]).float().abs() + 1) * KNOWN
        return divide(x).mean() if i == 6 else x.mean()

    assert first_kind(loss) == [kind]


BANNED = torch.arange(8) == 7
NO_KEY = (torch.arange(32) == 3)[:, None]


@pytest.mark.parametrize(
    ("reduce", "operator"),
    [
        (lambda x: x.masked_fill(NO_KEY, -torch.inf).amax(1).mean(), "amax"),
        (lambda x: x.masked_fill(NO_KEY, -torch.inf).logsumexp(1).mean(), "logsumexp"),
        (lambda x: torch.where(NO_KEY, torch.inf, x).amin(1).mean(), "amin"),
        (
            lambda x: F.cross_entropy(
                x.masked_fill(BANNED, -torch.inf), torch.zeros(32).long(), label_smoothing=0.1
            ),
            "sum",
        ),
    ],
)
def test_a_mask_that_leaks_is_no_bad_data(reduce, operator):
    built = loops.amp(loops.mlp(8), lambda model, i: reduce(model(loops.data()[0]).float()), BF16)
    first = watched(built, 3).findings[0]
    assert first.kind == "leaked_mask" and f"Then {operator}, on line" in first.cause


def test_an_infinity_that_is_put_into_the_data_is_bad_data():
    def loss(model, i):
        x, y = loops.data()
        y[3, 0] = torch.inf
        return (model(x) - y).square().mean()

    assert first_kind(loss) == ["bad_input"]


def test_rounding_is_not_ruled_out_behind_a_selection():
    def loss(model, i):
        x = model(loops.data()[0])
        return x.float()[(x * 0 + 1).sigmoid().pow(0) > 0.999].mean()

    (first, *_) = watched(loops.amp(loops.mlp(), loss, BF16), 3).findings
    assert first.kind == "empty_mean" and "not known whether rounding" in first.cause


# optimizer_nan and non_finite_state


@pytest.mark.parametrize("spoils", ["weights", "gradients"])
def test_the_optimizer_is_not_blamed_for_what_the_loop_wrote(spoils, level):
    def between(scaler, optimizer):
        scaler.unscale_(optimizer)
        tensor = model[2].bias.data if spoils == "weights" else model[2].bias.grad
        if optimizer.state:
            tensor.copy_((tensor * 0) / (tensor * 0))

    model = loops.mlp()
    report = watched(loops.amp(model, between=between, init_scale=4.0), 4, level=level)
    assert "step made" not in str(report)
    assert level == "light" or kinds(report) == ["singularity"]


def test_a_learning_rate_of_nan_is_named(level):
    model, optimizer, step = loops.amp(loops.mlp(), dtype=BF16)
    optimizer.param_groups[0]["lr"] = torch.nan
    (finding,) = watched((model, optimizer, step), 2, level=level).findings
    assert "learning rate is nan" in finding.cause


def test_huge_state_of_an_optimizer_that_is_gone_is_finite(level):
    def train():
        built = loops.amp(loops.mlp(), lambda m, i: loops.mse(m, i) * (1e14 if i == 8 else 1), BF16)
        for i in range(12):
            built[2](i)

    with ampteach.watch(level=level) as watcher:
        train()
        gc.collect()
    assert observed(complete(watcher)) == []
