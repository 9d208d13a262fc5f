"""Lesson 11's loop, taken from the cells that a reader copies, against the course's failures."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from ampteach import bundled
from ampteach.cases.small.logit_growth import PlainAttention
from ampteach.precision.conditions import conditions
from ampteach.training.measurements.attention import AttentionProbe
from ampteach.training.tasks.cipher import (
    cipher_batches,
    held_out_batch,
    new_decoder,
    token_loss,
    uneven_batches,
)

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
FP32, FP16, BF16 = DTYPES


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def loop(request):
    book = json.loads((bundled.folder("notebooks") / "11_speed_and_loop.ipynb").read_text("utf-8"))
    cells = [cell for cell in book["cells"] if "take-home" in cell["metadata"].get("tags", ())]
    code = "\n".join("".join(cell["source"]) for cell in cells)
    names = {"device": torch.device(request.param)}
    exec(code.replace("device = lesson.start()", ""), names)
    with conditions(names["device"]):
        yield names


def weights(parts):
    return nn.utils.parameters_to_vector(parts["model"].parameters()).detach()


def spoil_gradients(parts):
    return parts["model"].head.weight.register_hook(lambda gradient: gradient * math.nan)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_update_is_the_clipped_step_of_the_whole_batch(loop, dtype):
    parts, batches = loop["set_up"](dtype), uneven_batches(0, device=loop["device"])
    model = parts["model"].eval()
    model.head.weight.detach().mul_(4)
    parts["optimizer"] = torch.optim.SGD(model.parameters(), lr=1)
    parts["scheduler"] = torch.optim.lr_scheduler.LambdaLR(parts["optimizer"], lambda _: 1)
    parts["scaler"] = torch.amp.GradScaler(loop["device"].type, 1024, enabled=dtype == torch.half)
    tokens, targets = (torch.cat(part) for part in zip(*batches, strict=True))
    loss = token_loss(model(tokens), targets)
    gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, list(model.parameters())))
    before, entry = weights(parts), loop["update"](parts, batches, dtype)
    assert gradient.norm() > 1.5 and entry["loss"] == pytest.approx(loss.item(), rel=0.01)
    assert (before - weights(parts) - gradient / gradient.norm()).norm() < 0.03


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_nan_step_moves_nothing_and_the_next_one_works(loop, dtype):
    parts, batches = loop["set_up"](dtype, 1024), uneven_batches(0, device=loop["device"])
    before = weights(parts)
    with spoil_gradients(parts):
        assert not loop["update"](parts, batches, dtype)["applied"]
    assert torch.equal(weights(parts), before) and not parts["optimizer"].state
    assert parts["scheduler"].last_epoch == 0
    assert parts["scaler"].get_scale() == (512 if dtype == torch.float16 else 1)
    assert loop["update"](parts, batches, dtype)["applied"] and weights(parts).isfinite().all()


def test_a_batch_without_targets_gives_no_nan_and_is_skipped(loop):
    parts, (tokens, targets) = loop["set_up"](torch.bfloat16), uneven_batches(0)[0]
    empty = tokens.to(loop["device"]), torch.full_like(targets, -100, device=loop["device"])
    before, entry = weights(parts), loop["update"](parts, [empty], torch.bfloat16)
    assert (entry["loss"], entry["problem"]) == (0, "zero gradient")
    assert torch.equal(weights(parts), before)


def test_a_run_that_only_skips_is_stopped(loop, tmp_path):
    parts = loop["set_up"](torch.bfloat16)
    with spoil_gradients(parts), pytest.raises(RuntimeError, match="no update was applied"):
        loop["train"](parts, torch.bfloat16, tmp_path / "run.pt")


@pytest.mark.parametrize(("saved", "resumed"), [DTYPES[:0:-1], DTYPES[1:]])
def test_a_checkpoint_resumes_in_another_precision(loop, saved, resumed, tmp_path):
    first, second = loop["set_up"](saved), loop["set_up"](resumed, seed=1)
    loop["save"](first, 7, tmp_path / "run.pt")
    assert loop["load"](second, tmp_path / "run.pt") == 7
    assert torch.equal(weights(first), weights(second))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_learns_and_resumes_exactly(loop, dtype, tmp_path):
    def train(name, stop_at=None):
        parts = loop["set_up"](dtype, 2.0**24)
        return loop["train"](parts, dtype, tmp_path / name, stop_at), weights(parts)

    whole, expected = train("whole.pt")
    assert sum(entry["applied"] for entry in whole) == 100 and whole[-1]["validation"] < 0.5
    train("broken off.pt", stop_at=60)
    rest, found = train("broken off.pt")
    assert rest[-1]["validation"] < 0.5 and not train("whole.pt")[0]
    if loop["device"].type == "cpu":  # a GPU's kernels may add up in any order
        assert repr(rest) == repr(whole[50:]) and torch.equal(found, expected)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def feed(loop, change):
    """Give the loop `change(step, micro_batches)` for its data. It may also alter the model."""
    loop["lesson"] = SimpleNamespace(
        new_decoder=new_decoder,
        held_out_batch=held_out_batch,
        uneven_batches=lambda step, device: change(step, uneven_batches(step, device=device)),
    )


def spoil_at(loop, module, is_bad, spoil):
    """On the training steps that `is_bad` picks, pass the module's output through `spoil`."""
    now = SimpleNamespace(bad=False)

    def note(step, batches):
        now.bad = is_bad(step)
        return batches

    feed(loop, note)
    module.register_forward_hook(lambda m, _, out: spoil(out) if now.bad and m.training else out)


def nan_loss(scores):
    return scores * math.nan


def nan_gradient(scores):
    return scores + (scores * 0).sqrt()  # adds 0, but the slope of sqrt at 0 is infinite


def problems(log):
    return {step: entry["problem"] for step, entry in enumerate(log) if not entry["applied"]}


def validation_of_checkpoint(loop, path):
    parts = loop["set_up"](FP32)
    loop["load"](parts, path)
    return loop["validate"](parts["model"], FP32)


@pytest.mark.slow
@pytest.mark.parametrize("spoil", [nan_loss, nan_gradient])
def test_one_nan_batch_in_fifty_never_wears_the_scale_down(loop, spoil, path):
    loop["UPDATES"], loop["SAVE_EVERY"] = 1200, 400  # a stock scaler is at 2**-8 by then
    parts = loop["set_up"](FP16)
    spoil_at(loop, parts["model"], lambda step: step % 50 == 49, spoil)
    log = loop["train"](parts, FP16, path)
    assert set(range(49, len(log), 50)) <= set(problems(log)) and len(problems(log)) < 30
    assert all(entry["norm"] > 0 for entry in log if entry["applied"])
    assert parts["scaler"].get_scale() >= 512 and log[-1]["validation"] < 0.01


def test_a_non_finite_loss_leaves_the_scaler_as_it_was(loop, path):
    parts = loop["set_up"](FP16, 1024)
    spoil_at(loop, parts["model"], lambda step: step > 0, nan_loss)
    loop["train"](parts, FP16, path, stop_at=1)
    before = parts["scaler"].state_dict()
    loop["lesson"].uneven_batches(1, loop["device"])
    entry = loop["update"](parts, uneven_batches(1, device=loop["device"]), FP16)
    assert entry["problem"] == "non-finite loss" and parts["scaler"].state_dict() == before


@pytest.mark.parametrize(
    ("dtype", "spoil", "message"),
    [
        (FP16, nan_gradient, "loss scale is 0.5, below MIN_SCALE"),
        (BF16, nan_gradient, "no update was applied .* non-finite gradient"),
        (FP16, nan_loss, "no update was applied .* non-finite loss"),
    ],
)
def test_a_lasting_fault_stops_the_run_with_its_symptom(loop, dtype, spoil, message, path):
    parts = loop["set_up"](dtype)
    spoil_at(loop, parts["model"], lambda step: step >= 25, spoil)
    with pytest.raises(RuntimeError, match=message):
        loop["train"](parts, dtype, path)
    assert validation_of_checkpoint(loop, path) < 3.2  # it starts at 3.6


@pytest.mark.parametrize("init_scale", [1, 2.0**16])
def test_tiny_gradients_are_scaled_or_else_not_logged_as_applied(loop, init_scale):
    def entry_in(dtype):
        parts = loop["set_up"](dtype, init_scale)
        parts["model"].eval().register_forward_hook(lambda *call: call[-1] * 1e-6)
        return loop["update"](parts, uneven_batches(0, device=loop["device"]), dtype)

    if init_scale == 1:
        assert entry_in(FP16)["problem"] == "zero gradient"
    else:
        assert entry_in(FP16)["norm"] == pytest.approx(entry_in(FP32)["norm"], rel=0.01)


def test_a_scaler_that_is_rebuilt_on_every_step_stops_the_run(loop, path):
    parts = loop["set_up"](FP16)

    def rebuild(step, batches):
        parts["scaler"] = torch.amp.GradScaler(loop["device"].type, 2.0**32)
        return batches

    feed(loop, rebuild)
    with pytest.raises(RuntimeError, match="no update was applied in 50 steps"):
        loop["train"](parts, FP16, path)


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_16_bit_weights_are_refused_unless_they_are_frozen(loop, dtype, path):
    parts = loop["set_up"](dtype)
    parts["model"].head.to(dtype)
    with pytest.raises(TypeError, match=f"head.weight is {dtype}"):
        loop["train"](parts, dtype, path)
    parts["model"].head.requires_grad_(False)
    assert not problems(loop["train"](parts, dtype, path, stop_at=2))


@pytest.mark.parametrize("fault", ["validation", "weight", "buffer"])
def test_a_non_finite_state_never_replaces_the_checkpoint(loop, fault, path):
    parts = loop["set_up"](BF16)
    model = parts["model"]
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    loop["validate_and_save"](parts, BF16, 1, path)
    good = path.read_bytes()
    if fault == "validation":
        model.register_forward_hook(lambda *call: call[-1] * math.nan)
    else:
        (model.mask if fault == "buffer" else model.norm.gain.detach())[0] = math.inf
    message = {"validation": "validation loss nan", "weight": "norm.gain", "buffer": "mask"}[fault]
    with pytest.raises(RuntimeError, match=f"{message} .*at step 2; this state was not saved"):
        loop["validate_and_save"](parts, BF16, 2, path)
    assert path.read_bytes() == good and list(path.parent.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_run_that_diverges_keeps_its_good_checkpoint(loop, dtype, path):
    parts = loop["set_up"](dtype)

    def raise_lr(step, batches):
        if step == 75:
            parts["scheduler"].base_lrs = [100.0]
        return batches

    feed(loop, raise_lr)
    stops = pytest.raises(RuntimeError, match="not saved")
    with stops if dtype == FP16 else pytest.warns(UserWarning, match="has risen from"):
        loop["train"](parts, dtype, path)
    assert validation_of_checkpoint(loop, path) < 0.1
    assert dtype == FP16 or validation_of_checkpoint(loop, f"{path}.worse") > 2


@pytest.mark.slow
def test_logits_that_grow_past_fp16_stop_the_run(loop, path):
    loop["UPDATES"] = 400
    parts = loop["set_up"](FP16)
    parts["model"].block.attention = PlainAttention()
    parts["scheduler"].base_lrs = [0.2]
    with pytest.raises(RuntimeError, match=r"not saved|non-finite"):
        loop["train"](parts, FP16, path)
    with AttentionProbe(parts["model"]) as probe:
        assert math.isfinite(loop["validate"](parts["model"], FP32))
    assert probe.products().abs().max() > torch.finfo(FP16).max
    assert math.isfinite(validation_of_checkpoint(loop, path))


class PaddedAttention(nn.Module):
    """With left padding, a causal mask leaves the first query no key at all."""

    padded = False

    def forward(self, q, k, v):
        masked = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).triu(1)
        masked[:, 0] = self.padded and self.training
        return (q @ k.mT / 4).masked_fill(masked, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_a_fully_masked_row_is_skipped_if_rare_and_stops_the_run_if_not(loop, dtype, path):
    parts = loop["set_up"](dtype)
    parts["model"].block.attention = attention = PaddedAttention()

    def pad(step, batches):
        attention.padded = step == 3 or step >= 6
        return batches

    feed(loop, pad)
    assert problems(loop["train"](parts, dtype, path, stop_at=6)) == {3: "non-finite gradient"}
    with pytest.raises(RuntimeError, match="non-finite"):
        loop["train"](parts, dtype, path)
    assert weights(parts).isfinite().all()


class TokenBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.mT).mT


def with_batchnorm(loop, dtype, outlier, at):
    """Set up with a linear layer and a BatchNorm, whose input is `outlier` times too large once."""
    parts = loop["set_up"](dtype, 1024)
    model, norm = parts["model"], TokenBatchNorm(64, affine=False)
    model.embed.extend([nn.Linear(64, 64).requires_grad_(False), norm]).to(loop["device"])
    spoil_at(loop, model.embed[0], lambda step: step == at, lambda x: x * outlier)
    return parts, norm


def test_an_overflow_does_not_reach_batchnorms_statistics(loop, path):
    parts, norm = with_batchnorm(loop, FP16, 1e7, at=20)
    log = loop["train"](parts, FP16, path, stop_at=25)
    assert problems(log) == {20: "non-finite loss"} and math.isfinite(log[-1]["validation"])
    assert norm.running_var.max() < 1 and norm.num_batches_tracked == 2 * 24


@pytest.mark.slow
def test_an_outlier_that_only_inflates_the_statistics_shows_at_validation(loop, path):
    loop["UPDATES"], loop["SAVE_EVERY"] = 200, 100
    parts, _ = with_batchnorm(loop, BF16, 1e7, at=199)
    loop["train"](parts, BF16, path, stop_at=100)
    good = path.read_bytes()
    with pytest.warns(UserWarning, match="has risen from"):
        assert not problems(loop["train"](parts, BF16, path))
    assert path.read_bytes() == good


def test_validation_leaves_a_frozen_batchnorm_frozen(loop):
    parts, norm = with_batchnorm(loop, FP32, 1, at=None)
    norm.eval()
    loop["validate"](parts["model"], FP32)
    assert [module for module in parts["model"].modules() if not module.training] == [norm]


def shuffle_labels(batches):
    return [(tokens, targets.roll(1, 0)) for tokens, targets in batches]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_spike_is_skipped_also_just_after_a_resume(loop, dtype, tmp_path):
    def train(name, stop_at=None):
        parts = loop["set_up"](dtype, 256)  # low, so that the growth interval is state too
        return loop["train"](parts, dtype, tmp_path / name, stop_at), parts

    feed(loop, lambda step, batches: shuffle_labels(batches) if step == 76 else batches)
    whole, expected = train("whole.pt")
    assert problems(whole) == {76: "loss spike"} and whole[-1]["validation"] < 0.1
    train("broken off.pt", stop_at=76)
    rest, found = train("broken off.pt")
    assert problems(rest) == {1: "loss spike"}
    if loop["device"].type == "cpu":
        assert repr(rest) == repr(whole[75:]) and torch.equal(weights(found), weights(expected))
        assert found["scaler"].state_dict() == expected["scaler"].state_dict()


@pytest.mark.slow
def test_a_real_change_of_the_data_costs_three_batches(loop, path):
    def change_cipher(step, batches):
        other = cipher_batches(2, step, loop["device"], cipher=1)
        return list(other) if step >= 100 else batches

    loop["UPDATES"] = 250
    feed(loop, change_cipher)
    with pytest.warns(UserWarning, match="has risen from"):  # validation is still the old task
        log = loop["train"](loop["set_up"](BF16), BF16, path)
    assert problems(log) == dict.fromkeys([100, 101, 102], "loss spike") and log[-1]["loss"] < 0.1


@pytest.mark.parametrize(
    "loss_at",
    [
        lambda step: 3 + 0.3 * torch.randn(()).item(),
        lambda step: 1e-3 * torch.randn(()).exp().item(),
        lambda step: -50 - step / 10,
        lambda step: 1 + step / 10,
        lambda step: 5 if step % 5 == 0 else 1,
    ],
    ids=["noisy", "near zero", "negative", "rising", "two sources"],
)
def test_sound_losses_are_no_spikes(loop, loss_at):
    history = loop["History"]()
    spikes = sum(history.record_and_test(loss_at(step)) for step in range(2000))
    assert spikes <= 1 and len(history.losses) == 50


def test_a_run_that_diverges_before_its_first_validation_keeps_its_start(loop, path):
    loop["LR"] = 100.0
    with pytest.warns(UserWarning, match="has risen from"):
        loop["train"](loop["set_up"](FP32), FP32, path, stop_at=25)
    assert validation_of_checkpoint(loop, path) < 4


def test_after_an_interrupt_in_validation_the_model_is_in_train_mode(loop):
    def interrupt(*call):
        raise KeyboardInterrupt

    model = loop["set_up"](FP32)["model"]
    with model.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        loop["validate"](model, FP32)
    assert all(module.training for module in model.modules())


def test_a_run_that_stops_before_its_first_save_starts_again_from_the_start(loop, path):
    parts = loop["set_up"](FP32)
    first, second = (loop["train"](parts, FP32, path, stop_at=3) for _ in range(2))
    assert [entry["lr"] for entry in first] == [entry["lr"] for entry in second]
    assert second[0]["loss"] == pytest.approx(first[0]["loss"])


def test_batches_without_labels_do_not_make_the_others_spikes(loop, path):
    def unlabel(step, batches):
        return batches if step % 16 == 15 else [(x, torch.full_like(y, -100)) for x, y in batches]

    feed(loop, unlabel)
    log = loop["train"](loop["set_up"](FP32), FP32, path, stop_at=16)
    assert log[-1]["applied"] and set(problems(log).values()) == {"zero gradient"}


def test_a_weight_of_minus_infinity_is_not_saved(loop, path):
    parts = loop["set_up"](FP32)
    parts["model"].norm.gain.detach()[0] = -math.inf
    with pytest.raises(RuntimeError, match=r"norm\.gain is non-finite"):
        loop["validate_and_save"](parts, FP32, 1, path)
