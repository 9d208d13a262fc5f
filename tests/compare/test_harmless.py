"""compare leaves no trace, refuses clearly, and shows its result."""

import copy
import json
import math
import random
import threading
import types
from dataclasses import replace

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
    model.last = model.table.weight * 2
    state, before = copy.deepcopy(model.state_dict()), random_states()
    result = ampteach.compare(model, lambda model: model(x), autocast=autocast, gradients=True)
    assert result.error < 0.02 and not result.findings, result
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert random_states() == before and torch.equal(x, X) and model.training
    assert all(p.grad is None and p.dtype == torch.float32 for p in model.parameters())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_generators_and_arrays_that_the_model_holds():
    class Noisy(nn.Linear):
        def __init__(self):
            super().__init__(16, 4)
            self.sources = random.Random(0), np.random.default_rng(0), np.random.RandomState(0)
            self.calls = np.zeros(1)

        def forward(self, x):
            self.calls += 1
            return super().forward(x) + sum(s.random() for s in self.sources) + self.calls.item()

    twin = copy.deepcopy(model := Noisy())
    assert ampteach.compare(model, lambda model: model(X)).error < 0.01
    assert torch.equal(model(X), twin(X))


def test_what_is_done_to_a_tensor_itself():
    def run(model):
        model.weight.register_hook(lambda gradient: 2 * gradient)
        model.weight.data = model.weight.data.t()
        model.bias.requires_grad_(False)
        model.total.add_((y := model(X)).mean())
        return y

    model = nn.Linear(16, 16)
    model.total = nn.Buffer(torch.zeros(()))
    model.weight.register_hook(lambda gradient: 3 * gradient)
    weight = model.weight.detach().clone()
    result = ampteach.compare(model, run, gradients=True)
    assert result.gradient_error < 0.01 and ampteach.compare(model, run).error < 0.01
    assert torch.equal(model.weight, weight)
    assert model.bias.requires_grad and not model.total.requires_grad and model.total == 0
    model.weight.sum().backward()
    assert (model.weight.grad == 3).all()


@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_optimizer_that_run_steps_trains_on_as_if_it_had_not(steps_before):
    @torch.enable_grad()
    def step(model):
        optimizers[model].zero_grad()
        (loss := model(X).square().mean()).backward()
        optimizers[model].step()
        return loss

    twin = copy.deepcopy(model := nn.Linear(16, 4))
    optimizers = {m: torch.optim.Adam(m.parameters(), 0.1) for m in (model, twin)}
    for each in (model, twin) * steps_before:
        step(each)
    ampteach.compare(model, step)
    for each in (model, twin) * 2:
        step(each)
    assert torch.equal(model.weight, twin.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hooks_on_weights_and_a_list_of_them_make_no_gradient_error(dtype):
    model = nn.Linear(16, 4).to(dtype)
    model.weight.register_hook(lambda gradient: 3 * gradient)
    weights = list(model.parameters())

    def run(model):
        return model(X.to(dtype)).square().mean() + sum(weight.square().sum() for weight in weights)

    assert ampteach.compare(model, run, gradients=True).gradient_error < 0.01


def test_buffers_that_are_resized():
    class Growing(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.scales.resize_(4).fill_(2)

    model = Growing(16, 4)
    model.scales = nn.Buffer(torch.ones(1))
    assert ampteach.compare(model, lambda model: model(X)).error < 0.01
    assert model.scales.tolist() == [1]


def test_an_error_that_only_16_bits_raise_says_so():
    with pytest.raises(RuntimeError, match="raised in fp16"):
        ampteach.compare(
            nn.Linear(16, 16), lambda model: model(X).masked_fill(X > 1, -1e9), torch.float16
        )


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


class Recorder(nn.Module):
    """It keeps state in every way that a module can, and cannot be copied."""

    def __init__(self):
        super().__init__()
        self.body = drifting.around(drifting.Rotary())
        self.register_buffer("large", torch.zeros(2**17))
        self.found, self.log, self.lock = {}, [], threading.Lock()
        self.memory = types.SimpleNamespace(calls=0, total=torch.zeros(4))
        self.generator = torch.Generator()
        self.body.register_forward_hook(lambda module, args, out: self.found.update(out=out))

    def forward(self, x):
        self.body(x + 0.1 * torch.rand(16, generator=self.generator).to(x.dtype))
        out = self.found["out"]
        self.log.append(out)
        self.memory.calls += 1
        self.memory.total += out.detach()[0, 0]
        self.large[:4] += 1
        self.body[0].weight.data = self.body[0].weight.data * 0.5
        self.added = out
        return out * self.memory.calls


def fingerprint(model):
    tensors = [*model.parameters(), *model.buffers(), model.memory.total]
    return (
        [(id(t), id(t.grad), t.dtype, t.data_ptr(), t.tolist()) for t in tensors],
        [(p.grad.tolist(), len(p._backward_hooks or ())) for p in model.parameters()],
        [{name: id(value) for name, value in vars(m).items()} for m in model.modules()],
        [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()],
        (id(model.found["out"]), len(model.log), model.memory.calls),
        model.generator.get_state().tolist(),
    )


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    ("stored", "autocast"), [(torch.float32, None), (torch.float32, False), (torch.bfloat16, None)]
)
def test_the_model_itself_runs_and_ends_as_it_began(stored, autocast, gradients):
    model, x, given = Recorder().to(stored), torch.randn(1, 600, 16).to(stored), []
    if stored == torch.bfloat16 or autocast is False:
        model.body[1] = drifting.RunningTotal()
    model(x).sum().backward()
    del model.added
    before = fingerprint(model)
    result = ampteach.compare(
        model, lambda m: given.append(m) or m(x), autocast=autocast, gradients=gradients
    )
    assert result.keep_in_fp32 == ["body.1"], result
    assert fingerprint(model) == before and all(m is model for m in given)


@pytest.mark.parametrize("passes", range(1, 5))
def test_an_interrupt_leaves_no_trace(passes):
    model, x, done = Recorder(), torch.randn(1, 600, 16), []
    model(x).sum().backward()
    before = fingerprint(model)

    def run(model):
        done.append(model(x))
        if len(done) == passes:
            raise KeyboardInterrupt
        return done[-1]

    with pytest.raises(KeyboardInterrupt):
        ampteach.compare(model, run)
    assert fingerprint(model) == before


def test_between_forward_and_backward():
    model = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4))
    wanted = torch.autograd.grad(model(X).square().sum(), model[0].weight)[0]
    loss = model(X).square().sum()
    ampteach.compare(model, lambda model: model(X), autocast=False, gradients=True)
    loss.backward()
    assert torch.equal(model[0].weight.grad, wanted)


@pytest.mark.parametrize("outside", [False, True])
def test_16_bit_buffers_survive_inference_mode(outside):
    model = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4)).bfloat16()
    with torch.inference_mode(outside):
        run = torch.inference_mode()(lambda model: model(X.bfloat16()))
        assert ampteach.compare(model, run).error < 0.05
        kept = torch.inference_mode()(X.bfloat16)()
        assert ampteach.compare(model, torch.inference_mode()(lambda m: m(kept))).error < 0.05
        assert ampteach.compare(model[0], lambda m: m(kept)).error < 0.05
    assert kept.dtype == torch.bfloat16 and kept.is_inference()
    assert not any(t.is_inference() or t.dtype == torch.float32 for t in model.buffers())
    model(X.bfloat16()).sum().backward()
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    with ampteach.emulate_cuda():
        result = ampteach.compare(kind(16, 8), lambda model: model(X), gradients=True)
    assert result.error < 0.02 and result.gradient_error < 0.05 and not result.findings


def test_an_encoder_that_would_use_nested_tensors():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval().bfloat16(), X.view(2, 4, 16).bfloat16()
    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    result = ampteach.compare(model, lambda model: model(x, src_key_padding_mask=padding))
    assert result.error < 0.02 and not result.findings and torch.backends.mha.get_fastpath_enabled()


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


BATCHES = torch.Generator()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt2"}, "model must be a torch Module, got str"),
        ({"run": X}, "run must be a function"),
        ({"dtype": torch.float32}, "dtype must be torch.float16 or torch.bfloat16"),
        ({"dtype": "bf16"}, "dtype must be"),
        ({"loss_scale": 8}, "add gradients=True"),
        ({"gradients": True, "loss_scale": 0}, "above 0"),
        ({"run": lambda model: None}, "tensors or numbers, got NoneType"),
        ({"run": lambda model: model(X[:0])}, "got an empty tensor"),
        (
            {"run": lambda m: m(X).detach() * torch.ones(4, requires_grad=True), "gradients": True},
            "depends on a trainable weight of the model",
        ),
        ({"run": lambda model: X}, "called no module"),
        ({"run": lambda model: model(X).detach(), "gradients": True}, "depends on a trainable"),
        ({"run": lambda model: model(torch.rand(8, 16, generator=BATCHES))}, "a different result"),
        ({"run": lambda model: model(X).sum().backward()}, "pass gradients=True"),
        ({"model": nn.Linear(16, 4).double()}, "the model is fp64"),
        ({"model": nn.LazyLinear(4)}, "weights without values"),
        ({"model": nn.DataParallel(nn.Linear(16, 4))}, "pass model.module"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(UsageError, match=message):
        ampteach.compare(**{"model": nn.Linear(16, 4), "run": lambda model: model(X)} | arguments)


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
    assert all("own: the error that" in text for text in (str(result), result._repr_html_()))
    picture = result.plot()
    assert picture.png.startswith(b"\x89PNG") and name in picture.alt
    exec(result.fix, {"ampteach": ampteach, "model": model})
    assert not ampteach.compare(model, lambda model: model(x)).findings


def test_json(tmp_path):
    model, x = drifting.around(drifting.Energy()), torch.randn(1, 64, 16)
    with ampteach.emulate_cuda():
        result = ampteach.compare(model, lambda model: model(x), torch.float16)
    text = result.to_json(tmp_path / "result.json")
    saved = json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail)
    assert saved == json.loads(text) and saved["fix"] == result.fix
    assert saved["findings"][0]["kind"] == "overflow"
    assert saved["error"] == result.error
    assert json.loads(replace(result, error=math.inf).to_json())["error"] == "Infinity"
