"""One trial for each fix. It asserts the right result, and does not catch a refusal."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from ampteach import fixes
from support.matrix.models import NeedsFp32
from support.matrix.settings import ON_TWO_RANKS

BF16 = torch.bfloat16
LEEWAY = 1.5  # times the error that bf16 makes in a sound model


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def flat(tensors):
    return torch.cat([whole(tensor.detach()).float().flatten() for tensor in tensors])


def gradient(model):
    return flat(weight.grad for weight in model.parameters())


def error(found, expected):
    return ((found.float() - expected).norm() / expected.norm()).item()


def losses_of(logits):
    scores = logits.float().flatten(0, -2)
    return F.cross_entropy(scores, torch.arange(len(scores)) % 32, reduction="none")


def statistics(model):
    return flat(buffer for name, buffer in model.named_buffers() if "running" in name)


def precision_errors(cell, fix, autocast):
    """Of the logits and, in training, of the gradient, against fp32's."""
    plain, (model, run) = cell.plain(), cell.build(fix)
    with cell.grad_mode():
        expected = [cell.logits(plain, rank) for rank in cell.ranks]
        with torch.autocast("cpu", BF16, enabled=autocast):
            logits = cell.logits(run, dtype=None if autocast else BF16)
    assert logits.dtype == BF16, "the rest of the model must stay in 16 bits"
    errors = [error(logits, expected[cell.rank])]
    if cell.trains:
        sum(losses_of(part).mean() / len(expected) for part in expected).backward()
        losses_of(logits).mean().backward()
        errors.append(error(gradient(model), gradient(plain)))
    assert list(model.state_dict()) == list(plain.state_dict())
    return errors


def usual_errors(cell, autocast):
    """Those of the same model without a fragile part and without a fix, on this rank's batch."""

    def make_sound(model):
        for part in model.to(torch.float32 if autocast else BF16).modules():
            if isinstance(part, NeedsFp32):
                part.offset = 0

    as_usual = cell.setting in (*ON_TWO_RANKS, "inference")
    return precision_errors(
        cell if as_usual else replace(cell, setting="eager"), make_sound, autocast
    )


def keeps_precision(apply, place, autocast, cell):
    errors = precision_errors(cell, partial(apply, getattr(cell.architecture, place)), autocast)
    for found, usual in zip(errors, usual_errors(cell, autocast), strict=True):
        assert found < LEEWAY * usual, (found, usual)


def island(name, model):
    fixes.fp32_island(model.get_submodule(name))


def island_among_bf16(name, model):
    fixes.fp32_island(model.to(BF16).get_submodule(name))


def cast_except(name, model, narrow=True):
    fixes.cast_except(model, BF16, [name], narrow)


def cast_except_under_autocast(cell):
    """FSDP2 wants one dtype in each unit, so the kept module is sharded by itself."""
    keeps_precision(cast_except, "inner", True, replace(cell, own_units=(cell.architecture.inner,)))


class InFp32(nn.Module):
    """Stands for a reader's own `forward`, with a block around the fragile line."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        with fixes.in_fp32():
            result = self.inner(x)
        return result.to(x.dtype)


def block(name, model):
    for part in list(model.get_submodule(name).modules()):
        for key, child in part.named_children():
            if isinstance(child, NeedsFp32):
                setattr(part, key, InFp32(child))


def freeze(cell):
    model, run = cell.build(fixes.freeze_batchnorm)
    before = statistics(model)
    run.train()
    with cell.grad_mode():
        loss = losses_of(cell.logits(run)).mean()
    if cell.trains:
        loss.backward()
    layers = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
    assert torch.equal(statistics(model), before)
    assert all(layer.weight.grad is None for layer in layers)


def guard(cell):
    model, run = cell.build(fixes.BatchNormGuard)
    batch, seen = cell.architecture.batch(), [statistics(model)]
    run.train()
    for inputs in (batch, batch / 0):
        with cell.grad_mode():
            loss = cell.architecture.logits(run, inputs).sum()
        if cell.trains:
            loss.backward()
        seen.append(statistics(model))
    assert not torch.equal(seen[0], seen[1]) and torch.equal(seen[1], seen[2])


def recalibrate(cell):
    (model, run), batches = cell.build(), [cell.architecture.batch(seed) for seed in range(2)]
    expected = statistics(fixes.recalibrate_batchnorm(cell.plain(), batches))
    cell.architecture.logits(run, batches[0]).sum().backward()  # compiled, gathered, changed
    with cell.grad_mode():
        fixes.recalibrate_batchnorm(run, batches)
    torch.testing.assert_close(statistics(model), expected)


def rescale(cell):
    (model, run), batch = cell.build(), cell.architecture.batch()
    if not batch.is_floating_point():
        fixes.rescale_filters(cell.plain().get_decoder(), batch)
    cell.architecture.logits(run.train(), batch).sum().backward()
    before = cell.architecture.logits(run.eval(), batch)
    before.sum().backward()
    with cell.grad_mode():
        fixes.rescale_filters(run, batch)
    assert error(cell.architecture.logits(run, batch), before) < 1e-4
    variances = flat(buffer for name, buffer in model.named_buffers() if "running_var" in name)
    assert (variances - 1).abs().max() < 1e-4


def two_losses(logits):
    return losses_of(logits).mean(), 100 * logits.float().square().mean()


def true_gradients(cell):
    """Of each of the two losses, averaged over the ranks."""
    plain = cell.plain()
    by_rank = [two_losses(cell.logits(plain, rank)) for rank in cell.ranks]
    means = [sum(losses) / len(losses) for losses in zip(*by_rank, strict=True)]
    return [
        flat(torch.autograd.grad(m, list(plain.parameters()), retain_graph=True)) for m in means
    ]


def measure(cell):
    (main, extra), (model, run) = true_gradients(cell), cell.build()
    group = dist.group.WORLD if len(cell.ranks) > 1 else None
    with cell.grad_mode():
        losses = dict(zip("ab", two_losses(cell.logits(run)), strict=True))
        found = fixes.measure_loss_gradients(losses, model.parameters(), group)
    assert found.norms == pytest.approx({"a": main.norm().item(), "b": extra.norm().item()}, 1e-3)
    assert found.cosines["a", "b"] == pytest.approx(
        F.cosine_similarity(main, extra, 0).item(), abs=1e-3
    )
    assert all(weight.grad is None for weight in model.parameters())


def balance(cell):
    (main, extra), (model, run) = true_gradients(cell), cell.build()
    with cell.grad_mode():
        fixes.balance_losses(*two_losses(cell.logits(run)), model.parameters(), 0.5).backward()
    assert error(gradient(model), main + 0.5 * extra * main.norm() / extra.norm()) < 1e-3


def masked_mean(cell):
    plain, (model, run) = cell.plain(), cell.build()
    joined = [losses_of(cell.logits(plain, rank))[: 2 + 5 * rank] for rank in cell.ranks]
    (expected := torch.cat(joined).mean()).backward()
    with cell.grad_mode():
        losses = losses_of(cell.logits(run))
        mean = fixes.global_masked_mean(losses, torch.arange(len(losses)) < 2 + 5 * cell.rank)
    if cell.trains:
        mean.backward()
        assert error(gradient(model), gradient(plain)) < 1e-3
    else:
        assert mean.item() == pytest.approx(expected.item(), rel=1e-4)


def bf16_adamw(rounding, cell):
    """The same gradients go to stock AdamW in fp32. Steps of this size are lost in plain bf16."""
    model, run = cell.build(lambda model: model.to(BF16))
    start = flat(model.parameters())
    master = start.clone().requires_grad_()
    ours = fixes.BF16AdamW(model.parameters(), 1e-4, rounding=rounding)
    stock = torch.optim.AdamW([master], 1e-4)
    losses_of(cell.logits(run, dtype=BF16)).mean().backward()
    master.grad = gradient(model)
    for _ in range(40):
        ours.step(), stock.step()
    moved, expected = flat(model.parameters()) - start, master.detach() - start
    assert (moved @ expected / expected.square().sum()).item() == pytest.approx(1, abs=0.06)
    return moved


def step_guard(cell):
    """On two ranks, only the second has the bad batch."""
    plain, (model, run) = cell.plain(), cell.build()
    sum(losses_of(cell.logits(plain, rank)).mean() for rank in cell.ranks).backward()
    expected, start = gradient(plain) / len(cell.ranks), flat(model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    guard, applied = fixes.StepGuard(optimizer, max_norm=0.1), []
    for factor in (math.nan if cell.rank == cell.ranks[-1] else 1, 1):
        optimizer.zero_grad()
        (losses_of(cell.logits(run)).mean() * factor).backward()
        applied.append(guard.step())
    assert applied == [False, True] and guard.norm == pytest.approx(
        expected.norm().item(), rel=1e-3
    )
    assert error(start - flat(model.parameters()), 0.1 * expected / expected.norm()) < 1e-3


def scale_floor(cell):
    model, run = cell.build()
    scaler, optimizer = torch.amp.GradScaler("cpu", 4.0), torch.optim.SGD(model.parameters())
    steps = 0
    with pytest.raises(fixes.ScaleCollapseError):
        while (steps := steps + 1) < 10:
            optimizer.zero_grad()
            scaler.scale(cell.logits(run).sum() * math.nan).backward()
            scaler.step(optimizer), scaler.update()
            fixes.stop_if_scale_collapsed(scaler, floor=1)
    assert steps == 3


TRIALS = {
    "island": partial(keeps_precision, island, "inner", True),
    "island_around_blocks": partial(keeps_precision, island, "outer", True),
    "island_in_bf16": partial(keeps_precision, island_among_bf16, "inner", False),
    "island_in_bf16_around_blocks": partial(keeps_precision, island_among_bf16, "outer", False),
    "in_fp32": partial(keeps_precision, block, "inner", True),
    "cast_except": partial(keeps_precision, cast_except, "inner", False),
    "cast_except_under_autocast": cast_except_under_autocast,
    "cast_except_wide": partial(
        keeps_precision, partial(cast_except, narrow=False), "inner", False
    ),
    "freeze": freeze,
    "guard": guard,
    "recalibrate": recalibrate,
    "rescale": rescale,
    "measure": measure,
    "balance": balance,
    "masked_mean": masked_mean,
    "kahan": partial(bf16_adamw, "kahan"),
    "stochastic": partial(bf16_adamw, "stochastic"),
    "step_guard": step_guard,
    "scale_floor": scale_floor,
}
