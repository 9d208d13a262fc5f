import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampteach import emulate_cuda
from ampteach.fixes import balance_losses, measure_loss_gradients


def flat_gradient(loss, model):
    parts = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    return torch.cat([part.flatten() for part in parts])


def test_known_norms_and_cosine():
    a, b, unused = (torch.ones((), requires_grad=True) for _ in range(3))
    losses = {"x": 3 * a + 4 * b, "y": -2 * a, "constant": torch.tensor(1.0)}
    measured = measure_loss_gradients(losses, [a, b, unused])
    assert measured.norms == {"x": 5, "y": 2, "constant": 0}
    assert measured.cosines["x", "y"] == measured.cosines["y", "x"] == pytest.approx(-0.6)
    assert a.grad is None


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_fp16_gradients_are_measured_far_outside_fp16s_range(size):
    model, x = nn.Linear(8, 8), torch.randn(16, 8)
    expected = flat_gradient(size * model(x).square().mean(), model).norm().item()
    with emulate_cuda():
        with torch.autocast("cpu", torch.float16):
            loss = size * model(x).square().mean()
        norm = measure_loss_gradients({"loss": loss}, model.parameters()).norms["loss"]
    assert norm == pytest.approx(expected, rel=0.02, abs=0)


def test_a_small_loss_with_a_large_gradient_backs_off():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, 1e-3)
    with torch.autocast("cpu", torch.float16):
        loss = layer(torch.tensor([[1000.0]])).float().sum()
    assert measure_loss_gradients({"l": loss}, layer.parameters()).norms["l"] == 1000


def test_balances_under_a_scaler(net):
    model, images = net
    scaler, optimizer = torch.amp.GradScaler("cpu", 64.0), torch.optim.SGD(model.parameters())
    with emulate_cuda():
        with torch.autocast("cpu", torch.float16):
            logits = model(images)
            main = nn.functional.cross_entropy(logits, torch.arange(8))
            extra = 1e7 * logits.square().mean()
        alone = flat_gradient(main * 64, model) / 64
        scaler.scale(balance_losses(main, extra, model.parameters(), 0.25)).backward()
    scaler.unscale_(optimizer)
    total = torch.cat([p.grad.flatten() for p in model.parameters()])
    assert ((total - alone).norm() / alone.norm()).item() == pytest.approx(0.25, rel=0.05)


def test_a_small_extra_loss_is_not_amplified():
    w = torch.ones((), requires_grad=True)
    assert balance_losses(w, 0.01 * w, [w]).item() == pytest.approx(1.01)


def test_a_non_finite_gradient_is_not_hidden():
    w = torch.zeros((), requires_grad=True)
    assert balance_losses(w, w.sqrt(), [w]).isnan()
    assert balance_losses(w.sqrt(), 0 * w, [w]).isnan()


def test_bad_arguments():
    w = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="one number"):
        measure_loss_gradients({"a": w}, [w])
    with pytest.raises(ValueError, match="no tensor"):
        measure_loss_gradients({"a": w.sum()}, [])
    with pytest.raises(ValueError, match="ratio"):
        balance_losses(w.sum(), w.sum(), [w], math.nan)


def test_a_complex_gradient_counts_both_parts():
    z, x = torch.tensor([3 + 4j], requires_grad=True), torch.ones(1, requires_grad=True)
    losses = {"square": z.abs().square().sum(), "real": (z.real + 0 * x).sum(), "none": x.detach()}
    found = measure_loss_gradients(losses, [z, x])
    assert found.norms == pytest.approx({"square": 10, "real": 1, "none": 0})
    assert found.cosines["square", "real"] == pytest.approx(0.6)


def test_it_never_says_0_for_want_of_a_graph():
    model, other, x = nn.Linear(2, 1), nn.Linear(2, 1), torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="another model's"):
        measure_loss_gradients({"a": model(x)}, other.parameters())
    with pytest.raises(ValueError, match="not detached"):
        measure_loss_gradients({"a": model(x).detach()}, model.parameters())
    with pytest.raises(ValueError, match="use_reentrant=False"):
        measure_loss_gradients({"a": checkpoint(model, x, use_reentrant=True)}, model.parameters())


def test_the_gradient_of_an_activation_can_be_measured():
    hidden = 2 * torch.ones(4, requires_grad=True)
    assert measure_loss_gradients({"a": 3 * hidden.sum()}, [hidden]).norms == {"a": 6}


@pytest.mark.parametrize("constant", [0, 1e4, 1e12])
def test_a_constant_in_the_loss_does_not_change_the_gradient(constant):
    layer = nn.Linear(1, 1, bias=False)
    with torch.autocast("cpu", torch.float16):
        loss = 1e-8 * layer(torch.ones(1)).float().sum() + constant
    norm = measure_loss_gradients({"l": loss}, layer.parameters()).norms["l"]
    assert norm == pytest.approx(1e-8, rel=0.01, abs=0)


@pytest.mark.slow
def test_a_compiled_model_that_has_trained_is_measured_or_refused_with_the_way_out():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1)), torch.randn(4)
    expected = flat_gradient(model(x).sum(), model).norm().item()

    def measure_after_a_step():
        torch.compiler.reset()
        compiled = torch.compile(model, backend="aot_eager")
        compiled(x).sum().backward()
        return measure_loss_gradients({"a": compiled(x).sum()}, model.parameters()).norms["a"]

    with pytest.raises(RuntimeError, match="donated_buffer=False"):
        measure_after_a_step()
    with torch._functorch.config.patch(donated_buffer=False):
        assert measure_after_a_step() == pytest.approx(expected)
