"""Non-finite values that the loop computes after the model."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import loops
from support.loops import inputs, loud
from support.watching import complete, kinds
from torch import nn

import ampteach


@pytest.mark.parametrize(
    ("metric", "found", "observed"),
    [
        (lambda out: (out * 1e5 * 1e5).softmax(-1).mean(), ["overflow"], []),
        (lambda out: out[out > 1e3].mean(), [], ["empty_mean"]),
        (lambda out: out.mean(), [], []),
    ],
)
def test_a_validation_metric_that_is_nan(metric, found, observed):
    model = loud()
    with ampteach.watch(model) as watcher, torch.no_grad():
        metric(model(inputs(1))).item()
    report = complete(watcher)
    assert kinds(report) == found and [seen.kind for seen in report.observations] == observed


@pytest.mark.parametrize("tokens", [0, 4])
def test_a_nan_result_that_the_loop_takes_out_through_numpy(tokens):
    model, mask = nn.Linear(8, 8).half(), (torch.arange(4) < tokens).half()[:, None]
    with ampteach.watch() as watcher, torch.no_grad():
        ((model(torch.ones(4, 8).half()) * mask).sum(0) / mask.sum()).numpy()
    assert str(complete(watcher)).startswith("No finding" if tokens else "A result that the loop")


@pytest.mark.parametrize(
    ("metric", "found"),
    [
        (lambda out: F.mse_loss(out, out + 1000), ["overflow"]),
        (lambda out: (1 / F.mse_loss(out, out)).log10(), []),  # the PSNR of a perfect copy
        (lambda out: out.new_tensor(math.inf).maximum(out.mean()), []),
    ],
)
def test_a_validation_metric_that_is_inf(metric, found, lateness):
    model = loud()
    with ampteach.watch(model) as watcher, torch.no_grad():
        assert metric(model(inputs(1))).item() == math.inf
    assert kinds(complete(watcher)) == found


@pytest.mark.parametrize(
    ("result", "found", "headline"),
    [
        (lambda out: (out * 1e5 * 1e5).softmax(-1), ["overflow"], "1 finding"),
        (lambda out: (p := (out * 500).softmax(-1)) * p.log(), [], "A result that the loop"),
        (lambda out: ((out * 0).log() * 0).nan_to_num(), [], "No finding"),
    ],
)
def test_a_nan_result_that_is_followed_by_other_work(result, found, headline):
    model = loud()
    with ampteach.watch(model) as watcher, torch.no_grad():
        result(model(inputs(1))).numpy()
        inputs(1)
    report = complete(watcher)
    assert kinds(report) == found and str(report).startswith(headline), report


def test_a_nan_statistic_of_a_sound_step_has_not_reached_the_loss():
    statistics = []

    def with_statistic(h):
        statistics.append((h.detach() * 0).log().mul(0).mean())
        return h

    model, optimizer, step = loops.amp(loops.around(with_statistic), dtype=torch.bfloat16)
    with ampteach.watch(model, optimizer) as watcher:
        for i in range(12):
            step(i)
            assert math.isnan(statistics.pop().item())
    report = complete(watcher)
    assert report.findings == [] and [seen.kind for seen in report.observations] == ["singularity"]


def validate_after_training(metric, gradients, read):
    model, _, step = loops.amp(loops.mlp(4), lambda m, i: m(loops.data()[0]).float().mean())
    with ampteach.watch() as watcher:
        for i in range(10):
            step(i)
        for _ in range(24):
            with torch.set_grad_enabled(gradients), torch.autocast("cpu", torch.float16):
                out = model.eval()(loops.data()[0])
            read(metric(out))
    return complete(watcher)


READS = {"item": torch.Tensor.item, "print": str, "compare": lambda x: x < 1, "later": id}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    ("metric", "found"),
    [
        (lambda out: (out * 300 + 300).square().sum(), ["overflow"]),
        (lambda out: -(out * 20).softmax(-1).log().mean(), ["underflow"]),
        (lambda out: (out.float().mean() + 100).exp(), []),  # an untrained model's perplexity
        (lambda out: -F.mse_loss(out, out).log10(), []),
        (lambda out: out[out > 1e3].mean(), []),
    ],
)
def test_a_metric_is_judged_however_it_is_read(metric, found, gradients, read):
    report = validate_after_training(metric, gradients, READS[read])
    assert kinds(report) == found and "batches" not in str(report), report


def test_a_few_overflowed_entries_in_a_result():
    spike = torch.tensor([1, 1, 1, 6e4]).half()
    report = validate_after_training(lambda out: (out.abs() + 2) * spike, False, id)
    assert report.findings == [] and "NaN or inf in 25.00% of its entries" in report.caveat


@pytest.mark.parametrize("bad_batch", [None, 5])
def test_what_follows_a_teacher_s_pass_is_training(bad_batch):
    """The scaled fp16 loss overflows, which is harmless, and a guard skips one batch."""
    student, teacher = loops.mlp(), loops.mlp()
    optimizer, scaler = torch.optim.AdamW(student.parameters()), torch.amp.GradScaler("cpu")
    with ampteach.watch() as watcher:
        for i in range(40):
            x = loops.data()[0]
            with torch.autocast("cpu", torch.float16):
                out = student(x)
                with torch.no_grad():
                    target = teacher(x)
            loss = (out - target - (1e3 if i == bad_batch else 2)).square().mean()
            if math.isfinite(loss.item()):
                scaler.scale(loss).backward()
            if i % 2:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert complete(watcher).findings == []


def test_what_the_loop_prepares_for_the_next_pass_is_no_result():
    model = loud()
    with ampteach.watch(model) as watcher, torch.no_grad():
        for _ in range(3):
            model(inputs(1))
            torch.full((4,), 1e9).half(), torch.full((), -1e9).half()  # masks
    assert str(complete(watcher)).startswith("No finding in what was checked.\n")


def test_a_ratio_of_zeros_that_a_hook_logs():
    model = loud()
    model[0].register_forward_hook(lambda _, __, h: [((h * 0).max() / (h * 0).max()).item()] and h)
    with ampteach.watch(model) as watcher, torch.no_grad():
        model(inputs(1)), model(inputs(1))
    report = complete(watcher)
    assert report.findings == [] and len(report.observations) == 1
