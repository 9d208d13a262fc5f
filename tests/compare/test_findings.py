"""What compare finds, and that its fix works when it is pasted."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import drifting
from support.drifting import around
from torch import nn
from torch.utils.checkpoint import checkpoint

import ampteach

FP16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def _as_on_cuda():
    with ampteach.emulate_cuda():
        yield


def plain_error(model, x, dtype, autocast=True, fix=""):
    """What a user would measure by hand."""
    with torch.no_grad():
        reference, model = model(x), copy.deepcopy(model)
        exec(fix, {"ampteach": ampteach, "torch": torch, "model": model})
        if not (autocast or fix):
            model.to(dtype)
        with torch.autocast("cpu", dtype, enabled=autocast):
            low = model(x if autocast else x.to(dtype))
    return ((low - reference).norm() / reference.norm()).item()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("middle", "offset", "dtype", "autocast", "kind"),
    [
        (drifting.NormByMoments, 8, BF16, True, "cancellation"),
        (drifting.NormByMoments, 16, FP16, True, "cancellation"),
        (drifting.Rotary, 0, BF16, True, "lost_resolution"),
        (drifting.RatesInABuffer, 0, BF16, False, "lost_resolution"),
        (drifting.Energy, 0, FP16, True, "overflow"),
        (drifting.RunningTotal, 0, BF16, True, "swallowed_sum"),
        (drifting.RunningTotal, 0, BF16, False, "swallowed_sum"),
        (drifting.Pooling, 0, BF16, False, "swallowed_sum"),
        (drifting.Faint, 0, FP16, True, "underflow"),
    ],
)
def test_the_module_the_line_and_a_fix_that_works(middle, offset, dtype, autocast, kind, seed):
    torch.manual_seed(seed)
    model, x = around(middle(), offset), torch.randn(2, 600, 16)
    result = ampteach.compare(model, lambda model: model(x), dtype, autocast=autocast)
    assert result.error == pytest.approx(plain_error(model, x, dtype, autocast), rel=1e-3)
    first = result.findings[0]
    assert (first.kind, first.module) == (kind, "1"), result
    assert (first.file, first.line) == (drifting.__file__, drifting.marked_line(middle))
    assert result.keep_in_fp32 == ["1"] and first.fix == result.fix
    fixed = plain_error(model, x, dtype, autocast, result.fix)
    assert fixed == pytest.approx(result.fixed_error, rel=1e-3) and fixed < result.error / 2


def test_own_error_stands_apart_from_what_is_inherited():
    model, x = around(drifting.NormByMoments(), 8), torch.randn(2, 64, 16)
    layers = {row.module: row for row in ampteach.compare(model, lambda m: m(x)).layers}
    assert list(layers) == ["0", "1", "2", ""]
    assert layers["1"].inherited < 0.01 < 0.5 < layers["1"].own
    assert layers["2"].own < 0.01 < 0.5 < layers["2"].inherited
    with torch.no_grad():  # the definition, by hand
        given = model[0](x)
        with torch.autocast("cpu", BF16):
            low = model[1](given.bfloat16())
        own = (low - model[1](given)).norm() / model[1](given).norm()
    assert layers["1"].own == pytest.approx(own.item(), rel=1e-3)


def test_a_few_percent_are_ordinary():
    model, x = around(drifting.NormInFp32(), 8), torch.randn(2, 256, 16)
    result = ampteach.compare(model, lambda model: model(x))
    assert 0.02 < result.error < 0.05 and not result.findings and not result.fix
    assert "ordinary rounding" in str(result)


@pytest.mark.parametrize("between", [nn.Identity(), drifting.Gain(1.0)], ids=["half", "fp32"])
def test_the_module_that_rounds_the_input_is_the_one_to_keep(between):
    model = nn.Sequential(drifting.offset_layer(200), between, drifting.NormInFp32())
    x = torch.randn(64, 16)
    result = ampteach.compare(model, lambda model: model(x))
    assert (result.findings[0].kind, result.findings[0].module) == ("cancellation", "2"), result
    assert result.keep_in_fp32 == ["0"] and plain_error(model, x, BF16, fix=result.fix) < 0.01


def test_a_rounded_index():
    model, x = around(drifting.Table()), torch.randn(2, 64, 16)
    result = ampteach.compare(model, lambda model: model(x))
    assert result.findings[0].kind == "lost_resolution", result
    assert plain_error(model, x, BF16, fix=result.fix) < 0.01


def test_two_faults_and_a_harmless_one():
    class Unused(nn.Module):
        def __init__(self):
            super().__init__()
            self.side = drifting.Rotary()

        def forward(self, x):
            return x + 1e-4 * self.side(x)

    model = around(nn.Sequential(drifting.NormByMoments(), Unused(), drifting.Rotary()), 8)
    x = torch.randn(1, 600, 16)
    result = ampteach.compare(model, lambda model: model(x))
    assert [f.module for f in result.findings] == result.keep_in_fp32 == ["1.0", "1.2"], result
    assert "Each of them is needed" in result.verdict


def test_an_overflow_hides_the_next():
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(4)))
    for layer, gain in zip(model, (1, 1e6, 1e-6, 1), strict=True):
        layer.weight.data *= gain
    x = torch.randn(16, 8)
    result = ampteach.compare(model, lambda model: model(x), FP16)
    assert result.error == math.inf and result.findings[0].kind == "overflow"
    assert result.keep_in_fp32 == ["1", "2"], result
    assert [row.own is None for row in result.layers[:4]] == [False, False, True, False]


def test_a_loss_does_not_hide_the_error_of_the_outputs():
    model, x = around(drifting.Rotary()), torch.randn(2, 600, 16)
    result = ampteach.compare(model, lambda model: F.mse_loss(model(x), x[..., :4]))
    assert result.error < 0.02 and result.keep_in_fp32 == ["1"]


def test_a_fault_outside_the_model():
    model, x = drifting.offset_layer(8), torch.randn(64, 16)

    def run(model):
        h = model(x)
        return (h * h).mean(1) - h.mean(1) * h.mean(1)

    first = ampteach.compare(model, run).findings[0]
    assert (first.kind, first.file) == ("cancellation", __file__) and "h * h" in first.source


def test_a_cast_that_is_written_into_the_model():
    class Stubborn(nn.Module):
        def forward(self, x):
            return x * torch.arange(600.0).bfloat16().float().cos()[:, None]

    model, x = around(Stubborn()), torch.randn(2, 600, 16)
    result = ampteach.compare(model, lambda model: model(x))
    assert result.findings[0].kind == "lost_resolution", result
    assert result.keep_in_fp32 == ["1"] and result.fixed_error < result.error / 10


def test_a_fault_that_no_module_holds():
    def run(model):
        return model(x) * torch.arange(600.0).bfloat16().float().cos()[:, None]

    x = torch.randn(2, 600, 16)
    result = ampteach.compare(around(nn.Identity()), run)
    assert result.findings[0].kind == "lost_resolution" and not result.keep_in_fp32, result
    assert not result.fix and not result.findings[0].fix  # none was run


def test_code_that_asks_for_the_dtype():
    class Guarded(nn.Module):
        def forward(self, x):
            return x * 1e-3 / (x.abs() * 1e-3 + torch.finfo(x.dtype).eps)

    model, x = around(Guarded()), torch.randn(64, 16)
    assert ampteach.compare(model, lambda model: model(x)).findings[0].kind == "different_path"


def test_nan_in_fp32_too():
    result = ampteach.compare(nn.Linear(4, 4), lambda model: (model(torch.ones(4)) * 0 - 1).log())
    assert math.isnan(result.error) and "fp32 too" in result.findings[0].cause


def test_gradients_that_are_nan_in_fp32_too():
    model, x = nn.Linear(8, 4), torch.randn(64, 8)
    result = ampteach.compare(model, lambda m: (0 * m(x)).square().sum().sqrt(), gradients=True)
    assert math.isnan(result.gradient_error) and "No finding" not in str(result)
    assert [(f.kind, f.phase) for f in result.findings] == [("untraced", "backward")]


def test_a_part_is_preferred_to_the_whole_model():
    class Waves(nn.Linear):
        def __init__(self):
            super().__init__(8, 4)
            self.phase = nn.Linear(8, 4)

        def forward(self, x):
            return super().forward(x) + (1000 * self.phase(x)).sin()

    x = torch.randn(64, 8)
    assert ampteach.compare(Waves(), lambda model: model(x)).keep_in_fp32 == ["phase"]


@pytest.mark.parametrize("fill", [-math.inf, None])
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_masked_logits_are_no_error(dtype, fill):
    x = torch.randn(8, 16)

    def run(model):
        logits = model(x)
        return logits.masked_fill(x > 1, fill or torch.finfo(logits.dtype).min)

    result = ampteach.compare(nn.Linear(16, 16), run, dtype)
    assert 0 < result.error < 0.01 and not result.findings


def test_gradients_that_underflow_without_a_scale():
    model, x = around(nn.Tanh()), torch.randn(64, 16)

    def run(model):
        return 1e-7 * model(x).float().square().mean()

    bare = ampteach.compare(model, run, FP16, gradients=True, loss_scale=1)
    assert bare.error < 0.01 and bare.gradient_error > 0.5
    assert (bare.findings[0].kind, bare.findings[0].phase) == ("gradient_underflow", "backward")
    scaled = ampteach.compare(model, run, FP16, gradients=True)
    assert scaled.gradient_error < 0.01 and scaled.loss_scale == 2**16 and not scaled.findings


@pytest.mark.parametrize(
    ("size", "given", "kind"),
    [
        (1e-7, 1, "gradient_underflow"),
        (1e-5, 1, "gradient_underflow"),  # only some of them become 0
        (1e-11, None, "gradient_underflow"),
        (1, 2**30, "overflow"),
    ],
)
def test_a_loss_scale_is_the_fix_where_it_is_enough(size, given, kind):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)), torch.randn(64, 16)

    def run(model):
        return size * model(x).float().square().mean()

    result = ampteach.compare(model, run, FP16, gradients=True, loss_scale=given)
    assert [(f.kind, f.fix) for f in result.findings] == [(kind, result.fix)], result
    assert not result.keep_in_fp32 and result.fixed_gradient_error < 0.01

    exec(result.fix, pasted := {})
    scaler = torch.amp.GradScaler("cpu", init_scale=pasted["loss_scale"])
    with torch.autocast("cpu", FP16):
        loss = run(model)
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    found = torch.cat([p.grad.flatten() for p in model.parameters()]).double()
    wanted = torch.cat([g.flatten() for g in torch.autograd.grad(run(model), model.parameters())])
    by_hand = (found - wanted).norm() / wanted.double().norm()
    assert by_hand.item() == pytest.approx(result.fixed_gradient_error, rel=0.01)


@pytest.mark.parametrize("split", [0, 1])
def test_gradients_inside_a_reentrant_checkpoint(split):
    model, x = around(drifting.Rotary()), torch.randn(1, 600, 16, requires_grad=True)

    def run(model):
        return checkpoint(model[split:], model[:split](x), use_reentrant=True)

    plain = ampteach.compare(model, lambda model: model(x), gradients=True)
    result = ampteach.compare(model, run, gradients=True)
    assert (
        result.gradient_error == pytest.approx(plain.gradient_error) and plain.gradient_error > 0.05
    )
    assert "Checkpoint" in run(model).grad_fn.name()  # it is reentrant again


def test_rounding_that_lies_several_modules_before_the_harm():
    class Waves(nn.Module):
        def forward(self, x):
            return (1000 * x).sin()

    before = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh()
    model, x = nn.Sequential(*before, Waves(), nn.Linear(32, 4)), torch.randn(64, 16)
    result = ampteach.compare(model, lambda model: model(x))
    assert result.keep_in_fp32 == ["0"] and plain_error(model, x, BF16, fix=result.fix) < 0.01
    assert [(f.kind, f.module, f.fix) for f in result.findings] == [
        ("lost_resolution", "3", result.fix)
    ]


def test_a_derivative_that_overflows_at_any_scale():
    class Inverse(nn.Module):
        def forward(self, x):
            return (1e-3 * (x.abs() + 1)).reciprocal() * 1e-3

    model, x = around(Inverse()), torch.randn(64, 16)
    result = ampteach.compare(model, lambda model: model(x), FP16, gradients=True, autocast=False)
    first = result.findings[0]
    assert result.error < 0.01 and result.gradient_error == math.inf
    assert (first.kind, first.phase, first.module) == ("overflow", "backward", "1"), result
    assert "reciprocal" in first.source and result.fixed_gradient_error < 0.01


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_a_transformer_with_dropout_is_clean(dtype, autocast):
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.3, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 3), torch.randn(2, 24, 32)
    mask = nn.Transformer.generate_square_subsequent_mask(24)
    result = ampteach.compare(
        model, lambda model: model(x, mask), dtype, autocast=autocast, gradients=True
    )
    assert result.error < 0.02 and not result.findings, result
    assert max(row.own for row in result.layers) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
def test_a_resnet_is_clean(training):
    model, x = torchvision.models.resnet18().train(training), torch.randn(8, 3, 64, 64)
    result = ampteach.compare(model, lambda model: model(x), gradients=True)
    assert not result.findings and max(row.own for row in result.layers) < 0.02, result


@pytest.mark.cuda
def test_on_a_gpu():
    model, x = around(drifting.Rotary()).cuda(), torch.randn(2, 600, 16, device="cuda")
    assert ampteach.compare(model, lambda model: model(x)).keep_in_fp32 == ["1"]
    layer = nn.TransformerEncoderLayer(64, 4, 64, dropout=0.3, batch_first=True).cuda()
    x = torch.randn(2, 128, 64, device="cuda")
    for training in (True, False):
        result = ampteach.compare(layer.train(training), lambda layer: layer(x), gradients=True)
        assert result.error < 0.02 and not result.findings, result
