"""A run whose numbers stay finite, and which does not train, gets a caveat."""

import contextlib
import copy
import re

import pytest
import torch
from support import loops
from support.loops import loss_of
from support.watching import complete, kinds, observed, watched

import ampteach

BF16 = torch.bfloat16
pytestmark = pytest.mark.usefixtures("lateness")


@pytest.mark.parametrize(
    ("is_undone", "steps", "seen"),
    [
        (lambda i: True, 14, True),
        (lambda i: i >= 8, 80, True),
        (lambda i: i == 8, 60, False),  # as after a search for the learning rate
        (lambda i: i < 3, 30, False),  # as after a warm-up for torch.compile
    ],
)
def test_updates_that_the_loop_undoes(is_undone, steps, seen, level):
    model, _, step = loops.amp(loops.mlp(), dtype=BF16)
    saved = copy.deepcopy(model.state_dict())
    with ampteach.watch(level=level) as watcher:
        for i in range(steps):
            step(i)
            if is_undone(i):
                model.load_state_dict(saved)
    report = complete(watcher)
    assert observed(report) == ["standing_still"] * seen
    assert "no lasting effect" in report.caveat if seen else report.caveat is None


@pytest.mark.parametrize("body", ["left out", "frozen", "updated by hand", "a model of its own"])
def test_an_optimizer_that_holds_a_small_part_of_the_model(body, level):
    model = loops.mlp()
    optimizer = torch.optim.AdamW(model[2].parameters())
    model[0].requires_grad_(body != "frozen")
    with ampteach.watch(level=level) as watcher:
        for _ in range(12):
            (optimizer if "own" in body else model).zero_grad()
            loss_of((lambda x: model[2](model[0](x))) if "own" in body else model).backward()
            optimizer.step()
            for weight in model[0].parameters() if "hand" in body else ():
                weight.data -= 0.01 * weight.grad
    report = complete(watcher)
    assert observed(report) == ["standing_still"] * (body == "left out")
    assert str(report).startswith("288 of 321" if body == "left out" else "No finding")


def stalling(how, level):
    """A run that trains for 12 steps of 64."""
    model = loops.mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with ampteach.watch(level=level) as watcher:
        for i in range(64):
            stalled = how if i >= 12 else None
            if how == "other weights" and i == 12:
                model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
            if stalled != "no step":
                model.zero_grad()
            with torch.set_grad_enabled(stalled != "no grad mode"):
                loss = loss_of(model) * (stalled != "no labels")
            if stalled in ("a stand-in", "no backward"):
                loss = (-loss).log()
            if stalled == "a stand-in":
                loss = 0 * sum(weight.sum() for weight in model.parameters())
            if loss.requires_grad and stalled != "no backward":
                loss.backward()
            if stalled != "no step":
                optimizer.step()
    return complete(watcher)


@pytest.mark.parametrize(
    ("how", "headline"),
    [
        (None, "No finding"),
        ("no step", "52 of 64 backward passes came after the last step"),
        ("no grad mode", "52 of 64 steps had no backward"),
        ("no labels", r"On at least \d+ of 64 updates, every gradient was 0"),
        ("other weights", "321 of 321 trainable elements get gradients"),
    ],
)
def test_a_run_that_stops_training_after_a_healthy_start(how, headline, level):
    report = stalling(how, level)
    assert len(observed(report)) == bool(how) and re.match(headline, str(report)), report


@pytest.mark.parametrize("how", ["a stand-in", "no backward"])
def test_a_nan_loss_that_is_dropped_while_the_optimizer_steps_on(how):
    report = stalling(how, "full")
    assert kinds(report) == ["singularity", "lost_batches"] and "52 of 64" in str(report)


@pytest.mark.parametrize(("spoiled", "seen"), [(31, ["overflow"]), (3, [])])
def test_a_loss_over_the_few_entries_that_are_finite(spoiled, seen):
    def loss(model, i):
        each = model(loops.data()[0]).abs()[:, 0] + 1
        each = each * 300 * (1 + 299 * (torch.arange(32) < spoiled)).half()
        return each[each.isfinite()].float().mean() / 300

    report = watched(loops.amp(loops.mlp(), loss, init_scale=1.0), 12)
    assert observed(report) == seen and ("the loop hid that" in str(report)) == bool(seen)


@pytest.mark.parametrize("why", ["a NaN loss", "a spike guard", "the model raises"])
def test_a_loop_that_never_reaches_its_first_backward_pass(why, level):
    model = loops.mlp(1) if why != "the model raises" else torch.nn.Linear(7, 1)
    with ampteach.watch(level=level) as watcher:
        for _ in range(24):
            with contextlib.suppress(RuntimeError):
                loss = loss_of(model, "loss" if why == "a NaN loss" else None)
                if loss.isfinite() and loss < 1e-6:
                    loss.backward()
    report = complete(watcher)
    if (why, level) == ("a NaN loss", "full"):
        assert kinds(report) == ["singularity", "lost_batches"] and "24 of 24" in str(report)
    else:
        assert report.findings == [] and "Nothing was trained: 24 forward" in report.caveat


@pytest.mark.parametrize(("passes", "headline"), [(5, "No finding"), (24, "Nothing was trained")])
def test_passes_in_eval_mode_that_record_gradients(passes, headline, level):
    model = loops.mlp().eval()
    with ampteach.watch(level=level) as watcher:
        for _ in range(passes):
            loss_of(model)
    assert str(complete(watcher)).startswith(headline)


def test_a_nan_loss_that_is_replaced_from_the_first_step(level):
    model = loops.mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with ampteach.watch(level=level) as watcher:
        for _ in range(30):
            assert not loss_of(model, "output").isfinite()
            torch.tensor(0.0, requires_grad=True).backward()
            optimizer.step()
    assert kinds(complete(watcher))[:2] == ["overflow", "lost_batches"]


def test_a_run_whose_last_batches_are_all_lost():
    model = loops.mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with ampteach.watch(level="light") as watcher:
        for i in range(70):
            if (loss := loss_of(model, "output" if i >= 40 else None)).isfinite():
                loss.backward()
                optimizer.step()
    assert complete(watcher).caveat == "The last 30 batches were all lost."


@pytest.mark.parametrize("schedule", ["one cycle", "by hand"])
def test_a_run_that_is_resumed_at_a_low_rate(schedule, level):
    model = loops.mlp().to(BF16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2 if schedule == "by hand" else 1e-7)
    if schedule == "one cycle":
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, 1000, div_factor=1e4)

    def step(i):
        loops.pure_half(model, optimizer, BF16)
        optimizer.step()

    step(0)
    optimizer.param_groups[0]["lr"] = 1e-6
    report = watched((model, optimizer, step), 20, level=level)
    assert report.findings == [] and "past its peak" in report.caveat


def scheduled(peak, factor, steps, level, start=0):
    """A model with bf16 weights, whose learning rate on step i is `peak * factor(i)`."""
    model = loops.mlp().to(BF16)
    optimizer = torch.optim.AdamW(model.parameters(), peak)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    schedule.load_state_dict(schedule.state_dict() | {"last_epoch": start})
    optimizer.param_groups[0]["lr"] = peak * factor(start)
    with ampteach.watch(level=level) as watcher:
        for _ in range(steps):
            loops.pure_half(model, optimizer, BF16)
            optimizer.step()
            schedule.step()
    return complete(watcher)


@pytest.mark.parametrize(("warm_up", "steps"), [(3, 12), (4, 20), (5, 30), (7, 16), (10, 40)])
def test_updates_that_are_rounded_away_even_at_the_peak(warm_up, steps, level):
    def factor(i):
        return min(i / warm_up, (steps - i) / (steps - warm_up))

    assert kinds(scheduled(2e-5, factor, steps, level)) == ["swallowed_update"]


@pytest.mark.parametrize(
    ("factor", "start"), [(lambda i: i / 1e7, 0), (lambda i: 1 - i / 1e5, 10**5 - 40)]
)
def test_the_first_or_the_last_steps_of_a_long_schedule(factor, start, level):
    report = scheduled(1e-2, factor, 30, level, start)
    assert report.findings == [] and "Watch the steps around that peak" in report.caveat


@pytest.mark.parametrize("solved", [True, False])
def test_a_ranking_loss_of_zero_from_the_start(solved, level):
    model = torch.nn.Linear(8, 1, bias=False)
    torch.nn.init.ones_(model.weight)

    def loss(model, i):
        x = loops.data()[0]
        return (model(x) - model(x + 1)).float().relu().mean() if solved else model(x).mean() * 0

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    report = watched(loops.amp(model, loss, BF16, optimizer), 30, level=level)
    assert kinds(report) == ([] if solved else ["standing_still"])
    assert not solved or "nothing left to learn" in report.caveat


def test_a_dropped_term_loses_no_batch():
    def loss(model, i):
        main, empty = loss_of(model), model(loops.data()[0])[:0].mean()
        return main if empty.isnan() else main + empty

    assert observed(watched(loops.amp(loops.mlp(), loss), 30)) == []


@pytest.mark.parametrize("keeps_scaler", [False, True])
def test_a_job_that_is_resumed_again_and_again(keeps_scaler, level):
    saved = None
    with ampteach.watch(level=level) as watcher:
        for _ in range(12):
            model, scaler = loops.mlp(), torch.amp.GradScaler("cpu", 2.0**22)
            optimizer = torch.optim.AdamW(model.parameters())
            if saved and keeps_scaler:
                scaler.load_state_dict(saved)
            for _ in range(4):
                optimizer.zero_grad()
                scaler.scale(loss_of(model)).backward()
                scaler.step(optimizer)
                scaler.update()
            saved = scaler.state_dict()
    assert kinds(complete(watcher)) == ["lost_updates"] * (not keeps_scaler)
