"""Loops that test for NaN only after backward, and then skip the update or stop."""

import contextlib

import pytest
import torch
from support import loops
from support.loops import loss_of
from support.watching import complete, kinds
from torch.nn.utils import clip_grad_norm_

import ampteach
from ampteach.fixes import StepGuard

pytestmark = pytest.mark.usefixtures("lateness")


def checks_the_loss(loss, model, optimizer):
    if loss.isfinite():
        optimizer.step()


def uses_step_guard(loss, model, optimizer):
    StepGuard(optimizer).step()


def zeroes_the_nans(loss, model, optimizer):
    for weight in model.parameters():
        weight.grad.nan_to_num_(0, 0, 0)
    optimizer.step()


def has_no_guard(loss, model, optimizer):
    optimizer.step()


GUARDS = [checks_the_loss, uses_step_guard, zeroes_the_nans]


def train(guard, bad, **options):
    model = loops.mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    with ampteach.watch(**options) as watcher:
        for i in range(40):
            optimizer.zero_grad()
            loss = loss_of(model, "loss" if i in bad else None)
            loss.backward()
            guard(loss, model, optimizer)
    return complete(watcher)


@pytest.mark.parametrize("guard", GUARDS)
def test_a_rare_batch_stops_nothing(guard, level):
    report = train(guard, (11, 39), level=level, stop=True)
    assert report.findings == [] and report.caveat is None
    assert [seen.kind for seen in report.observations] == ["singularity"] * (level == "full")


@pytest.mark.parametrize("guard", GUARDS)
def test_most_batches_are_a_finding_and_the_headline_agrees(guard):
    report = train(guard, range(5, 40))
    assert kinds(report) == ["singularity", "lost_updates"]
    assert "applied, but see below for what was lost" in str(report).splitlines()[0]


def test_without_a_guard_the_watch_stops_before_the_update(level):
    with pytest.raises(ampteach.FaultFound, match="the loss"):
        train(has_no_guard, [11], level=level, stop=True)


def breaks(model, optimizer):
    for i in range(20):
        optimizer.zero_grad()
        loss_of(model, "gradient" if i == 12 else None).backward()
        if not clip_grad_norm_(model.parameters(), 1.0).isfinite():
            break
        optimizer.step()


def raises(model, optimizer):
    for i in range(20):
        optimizer.zero_grad()
        loss_of(model, "gradient" if i == 12 else None).backward()
        if not clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise RuntimeError("NaN gradient")
        optimizer.step()


def skips_the_last(model, optimizer):
    for i in range(13):
        optimizer.zero_grad()
        loss_of(model, "gradient" if i == 12 else None).backward()
        if clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()


def does_not_say(model, optimizer):
    for i in range(13):
        optimizer.zero_grad()
        loss_of(model, "gradient" if i == 12 else None).backward()
        StepGuard(optimizer).step()


@pytest.mark.parametrize("loop", [breaks, raises, skips_the_last, does_not_say])
def test_non_finite_gradients_at_the_very_end(loop, level):
    model = loops.mlp()
    with contextlib.suppress(RuntimeError), ampteach.watch(level=level) as watcher:
        loop(model, torch.optim.AdamW(model.parameters()))
    report, kind = complete(watcher), "singularity" if level == "full" else "untraced"
    assert kinds(report) == [kind] * (loop in (breaks, raises))
    assert ("The last backward pass" in (report.caveat or "")) == (loop is does_not_say)


@pytest.mark.parametrize("how", ["raises", "breaks", "fixed"])
def test_a_loop_that_stops_on_the_search_for_a_scale(how):
    model, scaler = loops.mlp(), torch.amp.GradScaler("cpu", 2.0**20)
    optimizer = torch.optim.AdamW(model.parameters())
    with contextlib.suppress(RuntimeError), ampteach.watch(model, optimizer) as watcher:
        for _ in range(20):
            optimizer.zero_grad()
            scaler.scale(loss_of(model)).backward()
            scaler.unscale_(optimizer)
            norm = clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=how == "raises")
            if how == "breaks" and not norm.isfinite():
                break
            scaler.step(optimizer)
            scaler.update()
    report = complete(watcher)
    assert kinds(report) == ["scaler_misuse"] * (how != "fixed")
    assert (report.applied > 10) == (how == "fixed")
