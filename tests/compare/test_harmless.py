"""compare leaves no trace, refuses clearly, and shows its result."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from support import drifting
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampteach
from ampteach.errors import UsageError

X = torch.linspace(-2, 2, 128).reshape(8, 16)


def random_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("autocast", [True, False])
def test_nothing_is_touched(autocast):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(8, 16, max_norm=0.5)  # it rewrites its weights
            self.rest = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(16), nn.Dropout())

        def forward(self, x):
            self.last = self.rest(x) + self.table(torch.arange(8)) + torch.randn_like(x)
            return self.last * (1 + random.random() + np.random.rand())

    model, x = Restless(), X.clone()
    model.last = model.table.weight * 2  # deepcopy refuses such a tensor
    state, before = copy.deepcopy(model.state_dict()), random_states()
    result = ampteach.compare(model, lambda model: model(x), autocast=autocast, gradients=True)
    assert result.error < 0.02 and not result.findings, result
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert random_states() == before and torch.equal(x, X) and model.training
    assert all(p.grad is None and p.dtype == torch.float32 for p in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_tf32_is_off_in_the_reference_only():
    seen = []

    def run(model):
        seen.append(torch.backends.cudnn.conv.fp32_precision)
        return model(X)

    before = torch.backends.cudnn.conv.fp32_precision
    ampteach.compare(nn.Linear(16, 4), run)
    assert seen == ["ieee", before, before] and torch.backends.cudnn.conv.fp32_precision == before


@pytest.mark.parametrize("depth", [4, 64])
def test_the_number_of_passes_has_a_bound_at_any_depth(depth):
    passes, x = [], torch.randn(1, 600, 16)
    model = nn.Sequential(nn.Linear(16, 8), *(Shifted() for _ in range(depth)))
    result = ampteach.compare(model, lambda model: passes.append(1) or model(x))
    assert result.findings and len(passes) <= 20


class Shifted(drifting.Rotary):
    def forward(self, x):
        return x + super().forward(torch.ones_like(x))


@pytest.mark.parametrize(
    "setting", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.float16)]
)
def test_inside_the_callers_own_setting(setting):
    model, x = drifting.around(drifting.Rotary()), torch.randn(1, 600, 16)
    wanted = ampteach.compare(model, lambda model: model(x))
    with setting():
        result = ampteach.compare(model, lambda model: model(x))
    assert result.error == wanted.error and result.findings == wanted.findings


def test_a_model_that_is_half_already():
    model, x = drifting.around(drifting.Energy()).half(), torch.randn(1, 64, 16).half()
    result = ampteach.compare(model, lambda model: model(x))
    assert result.setup == "fp16 autocast" and result.keep_in_fp32 == ["1"]
    assert any("16-bit already" in gap for gap in result.not_checked)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    with ampteach.emulate_cuda():
        result = ampteach.compare(kind(16, 8), lambda model: model(X), gradients=True)
    assert result.error < 0.02 and result.gradient_error < 0.05 and not result.findings


def test_checkpointing_compilation_and_other_methods():
    class Parts(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.compile(nn.Linear(16, 32), backend="eager")
            self.second = nn.Sequential(nn.Linear(32, 32), nn.Dropout(), nn.Linear(32, 4))

        def encode(self, x):
            return {"code": [checkpoint(self.second, self.first(x), use_reentrant=False)]}

    result = ampteach.compare(Parts(), lambda model: model.encode(X), gradients=True)
    assert 0 < result.error < 0.02 and result.gradient_error < 0.02 and not result.findings


def test_no_16_bit_arithmetic_is_said():
    assert "No operator ran in 16 bits" in str(ampteach.compare(nn.Tanh(), lambda model: model(X)))


def locked():
    model = nn.Linear(16, 4)
    model.lock = threading.Lock()
    return model


ORIGINAL, BATCHES = nn.BatchNorm1d(16), torch.Generator()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt2"}, "model must be a torch Module, got str"),
        ({"run": X}, "run must be a function"),
        ({"dtype": torch.float32}, "dtype must be torch.float16 or torch.bfloat16"),
        ({"dtype": "bf16"}, "dtype must be"),
        ({"loss_scale": 8}, "add gradients=True"),
        ({"gradients": True, "loss_scale": 0}, "above 0"),
        ({"run": lambda model: None}, "floating-point tensors, got NoneType"),
        ({"run": lambda model: model(X).argmax()}, "got a torch.int64 tensor"),
        ({"run": lambda model: model(X).sum().item()}, "got float"),
        ({"run": lambda model: X}, "called no module"),
        ({"run": lambda model: model(X).detach(), "gradients": True}, "depends on a trainable"),
        ({"model": ORIGINAL, "run": lambda model: ORIGINAL(X)}, "used the original model"),
        ({"run": lambda model: model(torch.rand(8, 16, generator=BATCHES))}, "a different result"),
        ({"run": lambda model: model(X).sum().backward()}, "pass gradients=True"),
        ({"model": locked()}, "copy.deepcopy fails"),
        ({"model": nn.LazyLinear(4)}, "weights without values"),
        ({"model": nn.DataParallel(nn.Linear(16, 4))}, "pass model.module"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(UsageError, match=message):
        ampteach.compare(**{"model": nn.Linear(16, 4), "run": lambda model: model(X)} | arguments)
    assert ORIGINAL.num_batches_tracked == 0


def test_an_error_of_the_users_function_comes_through():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        ampteach.compare(nn.Linear(3, 4), lambda model: model(X))
    assert ampteach.compare(nn.Linear(16, 4), lambda model: model(X)).error < 0.01


def test_text_html_and_figure():
    name = "<img src=x>\"'"
    model, x = nn.Sequential(nn.Linear(16, 32)), torch.randn(1, 600, 16)
    model.add_module(name, drifting.Rotary())
    result = ampteach.compare(model, lambda model: model(x))
    assert name in str(result) and "angles = positions @ rates" in str(result)
    assert "<img" not in result._repr_html_() and "&lt;img src=x&gt;" in result._repr_html_()
    picture = result.plot()
    assert picture.png.startswith(b"\x89PNG") and name in picture.alt
    exec(result.fix, {"ampteach": ampteach, "model": model})
    assert not ampteach.compare(model, lambda model: model(x)).findings
