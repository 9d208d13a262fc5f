"""compare runs the reader's own computation, and measures all that it returns."""

import copy
import dataclasses
import types

import pytest
import torch
from support import drifting
from torch import nn

import ampteach
from ampteach.diagnose.compare.flips import Flip

FP16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def _as_on_cuda():
    with ampteach.emulate_cuda():
        yield


def error(value, reference):
    return ((value - reference).norm() / reference.norm()).item()


class Waves(nn.Module):
    def forward(self, x):
        return (1000 * x).sin()


def faulty():
    return nn.Sequential(nn.Linear(16, 32), Waves(), nn.Linear(32, 8))


# A model with 16-bit weights


@pytest.mark.parametrize("autocast", [None, False])
def test_what_is_stored_in_fp32_stays_in_fp32(autocast):
    model, x = drifting.around(drifting.RatesInABuffer()), torch.randn(2, 600, 16).bfloat16()
    model[0].bfloat16(), model[2].bfloat16()
    result = ampteach.compare(model, lambda model: model(x), autocast=autocast)
    true = error(model(x), copy.deepcopy(model).float()(x.float()))
    assert result.setup == "bf16 weights" and not result.findings
    assert result.error == pytest.approx(true, rel=1e-3)
    assert any("16-bit already" in gap for gap in result.not_checked)


def test_autocast_is_added_only_on_request():
    model, x = drifting.around(drifting.Pooling()).bfloat16(), torch.randn(2, 600, 16).bfloat16()
    seen = []

    def run(model):
        seen.append(torch.is_autocast_enabled("cpu"))
        return model(x)

    assert ampteach.compare(model, run).findings and not any(seen)
    assert ampteach.compare(model, run, autocast=True).setup == "bf16 autocast" and seen[-1]


def test_an_autocast_block_of_the_callers_own():
    model, x = nn.Linear(16, 4), torch.randn(8, 16)
    run = torch.autocast("cpu", FP16)(lambda model: 1e-3 * model(x).float().square().mean())
    result = ampteach.compare(model, run, gradients=True)
    assert (result.setup, result.loss_scale) == ("fp16 autocast", 2**16)
    assert "the code itself asks for fp16" in str(ampteach.compare(model, run, BF16))


def test_inputs_that_a_16_bit_model_refuses():
    model, x = nn.Linear(16, 4).half(), torch.randn(8, 16)
    result = ampteach.compare(model, lambda model: model(x))
    assert result.setup == "fp16 autocast" and "autocast was added" in str(result)
    result = ampteach.compare(model, lambda model: model(x), autocast=False)
    assert 0 < result.error < 0.01 and "its inputs were cast" in str(result)


@pytest.mark.parametrize("stored", [torch.float32, FP16])
def test_its_own_fix_can_be_checked(stored):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    model[0].weight.data *= 1e3
    model[1].weight.data *= 1e3
    model, x = model.to(stored), torch.randn(16, 8).half()
    result = ampteach.compare(model, lambda model: model(x), FP16, autocast=False)
    assert result.keep_in_fp32 == ["1"] and "again after loading" in result.fix
    exec(result.fix, {"ampteach": ampteach, "torch": torch, "model": model})
    again = ampteach.compare(model, lambda model: model(x))
    assert again.error < 0.01 and not again.findings and "What happens" not in str(again)
    assert all(0 < layer.error < 0.01 for layer in again.layers)


def test_the_reference_gradient_of_a_16_bit_weight_is_not_rounded():
    model, x = nn.Linear(16, 4).half(), torch.randn(64, 16).half()
    result = ampteach.compare(
        model, lambda model: 1e-9 * model(x).float().square().mean(), gradients=True, loss_scale=1
    )
    assert result.gradient_error == 1 and result.findings[0].kind == "gradient_underflow"


# Caches


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.query = faulty(), nn.Linear(16, 8)

    def forward(self, x, cache, prefill):
        if not prefill:
            return self.query(x) + cache[0]
        if isinstance(cache, list):
            return cache.append(self.key(x))
        cache[0] = self.key(x)


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("new_cache", [dict, list, lambda: torch.zeros(1, 64, 8)])
def test_a_cache_keeps_what_was_written_to_it(new_cache, autocast):
    def run(model):
        model(x, cache := new_cache(), True)
        return model(x, cache, False)

    x = torch.randn(64, 16)
    result = ampteach.compare(Decoder(), run, autocast=autocast)
    assert result.error > 0.25 and result.findings[0].kind == "lost_resolution", result


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 4)

    def forward(self, x, state):
        state.calls.append(1)
        for row in self.layer(x).abs():
            state.total += row
        return state.total


def test_a_16_bit_cache_is_fp32_in_the_reference_and_is_restored():
    model, x = Total().bfloat16(), torch.randn(1000, 16).bfloat16()
    state = types.SimpleNamespace(total=torch.ones(4, dtype=BF16), calls=[])
    result = ampteach.compare(model, lambda model: model(x, state))
    assert result.error > 0.25 and result.findings[0].module == "", result
    assert not result.fix  # no module in fp32 can widen the caller's tensor
    assert state.total.dtype == BF16 and state.total.tolist() == [1] * 4 and not state.calls


def test_a_total_in_a_16_bit_buffer():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            for row in x.abs():
                self.total += row
            return self.total

    model, x = nn.Sequential(nn.Linear(16, 4), Running()).bfloat16(), torch.randn(2000, 16)
    result = ampteach.compare(model, lambda model: model(x.bfloat16()))
    assert result.error > 0.25 and result.keep_in_fp32 == ["1"] and result.fixed_error < 0.01
    assert model[1].total.dtype == BF16 and not model[1].total.any()


def test_a_cache_that_cannot_be_widened_is_named():
    model, x = Total().bfloat16(), torch.randn(8, 16).bfloat16()
    state = types.SimpleNamespace(total=torch.zeros(2, 4, dtype=BF16)[0], calls=[])
    assert "the fp32 reference rounds it too" in str(ampteach.compare(model, lambda m: m(x, state)))


# What run returns


@dataclasses.dataclass(slots=True)
class Record:
    value: object


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda t: torch.distributions.Normal(t, 1.0), ".loc"),
        (lambda t: types.SimpleNamespace(a={"b": [t]}), ".a['b'][0]"),
        (lambda t: Record(t.std().item() * t[0, 0].item()), ".value"),
        (lambda t: t.float().numpy(), ""),
        (lambda t: t[0].tolist(), ""),
        (lambda t: t.to_sparse(), ""),
        (lambda t: torch.fft.rfft(t.float()).conj(), ""),
    ],
)
def test_every_part_of_the_output_is_measured(wrap, path):
    model, x = faulty(), torch.randn(64, 16)
    result = ampteach.compare(model, lambda model: (model[0](x), wrap(model(x))))
    assert result.errors["output[0]"] < 0.01 < result.errors[f"output[1]{path}"] == result.error
    assert result.findings[0].kind == "lost_resolution", result


def test_what_cannot_be_measured_is_named():
    x = torch.randn(8, 16)
    result = ampteach.compare(nn.Linear(16, 4), lambda model: {"y": model(x), "rest": iter([x])})
    assert any("output['rest'] (list_iterator)" in gap for gap in result.not_checked)


@pytest.mark.parametrize("constant", [-100, -1e3, -1e4, -3e4, -1e9, 1e4])
@pytest.mark.parametrize("way", ["fill", "add", "twice", "log_softmax"])
def test_a_masked_constant_does_not_drown_the_error(constant, way):
    model, x, mask = faulty(), torch.randn(64, 16), torch.arange(8) < 2

    def run(model):
        logits = model(x)
        if way == "fill":
            return logits.masked_fill(mask, constant)
        if way == "log_softmax":
            return (logits - abs(constant) * mask).log_softmax(-1)
        return logits + constant * mask + constant * (torch.arange(8) == 0) * (way == "twice")

    result = ampteach.compare(model, run)
    assert result.error > 0.1 and result.keep_in_fp32 == ["0"], result


def test_large_values_are_no_mask():
    model, x = nn.Linear(16, 64), 1e3 * torch.randn(64, 16)
    with torch.autocast("cpu", BF16):
        low = model(x)
    assert ampteach.compare(model, lambda m: m(x)).error == pytest.approx(
        error(low, model(x)), 1e-3
    )


# Padding


class Padded(nn.Module):
    """It is inexact only where `bad` is true."""

    def __init__(self, bad):
        super().__init__()
        self.layer, self.bad = nn.Linear(16, 8), bad

    def forward(self, x, attention_mask=None, encoder_hidden_states=None):
        h = self.layer(x)
        return torch.where(self.bad[..., None], (1000 * h).sin(), h)


REAL = torch.arange(12) >= torch.tensor([0, 5, 9])[:, None]


@pytest.mark.parametrize(
    "take",
    [
        lambda y: y,
        lambda y: y[:, :-1],
        lambda y: y.flatten(0, 1),
        lambda y: y.unflatten(2, (2, 4)).transpose(1, 2),
        lambda y: y.square().sum(-1),
    ],
)
def test_only_real_positions_count(take):
    x = torch.randn(3, 12, 16)
    result = ampteach.compare(Padded(~REAL), lambda model: take(model(x, REAL.long())))
    assert result.error < 0.01 and not result.findings and "Padded positions" in str(result)
    assert ampteach.compare(Padded(REAL), lambda model: take(model(x, REAL.long()))).findings


@pytest.mark.parametrize("real", [REAL, torch.ones_like(REAL)])
def test_a_mask_that_is_set_at_the_padding_hides_no_fault(real):
    x = torch.randn(3, 12, 16)
    result = ampteach.compare(Padded(real), lambda model: model(x, ~real))
    assert result.error > 0.5 and result.findings


def test_the_error_with_the_padding_is_given_too():
    model, x = Padded(~REAL), torch.randn(3, 12, 16)
    everywhere = ampteach.compare(model, lambda model: model(x)).error
    result = ampteach.compare(model, lambda model: model(x, REAL))
    assert f"With them, the output differs from fp32 by {everywhere:.0%}" in str(result)


def test_an_encoders_mask_hides_nothing_of_a_decoder_of_the_same_length():
    def run(model):
        return model[1](x, encoder_hidden_states=model[0](x, attention_mask=REAL))

    x = torch.randn(3, 12, 16)
    model = nn.ModuleList([Padded(torch.zeros_like(REAL)), Padded(~REAL)])
    assert ampteach.compare(model, run).findings[0].module == "1"


@pytest.mark.parametrize("batch_first", [True, False])
def test_the_padding_of_torchs_own_attention(batch_first):
    def run(model):
        return model[1](model[0](x, src_key_padding_mask=~REAL))

    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    bad = ~REAL if batch_first else ~REAL.T
    x = torch.randn(*bad.shape, 16)
    result = ampteach.compare(nn.ModuleList([layer, Padded(bad)]).eval(), run)
    assert result.error < 0.01 and not result.findings, result


# Token ids and indices


def test_the_share_of_indices_that_differ_and_the_first_flip():
    model, x = nn.Linear(16, 100), torch.randn(2000, 16)
    with torch.autocast("cpu", BF16):
        low = model(x).argmax(-1)
    logits = model(x)
    wanted = logits.argmax(-1)
    row = (low != wanted).nonzero()[0].item()
    result = ampteach.compare(model, lambda model: model(x).argmax(-1))
    assert result.mismatches == {"output": (low != wanted).float().mean().item()}
    flip = result.flip
    assert (flip.position, flip.chosen, flip.wanted) == ([row], low[row], wanted[row])
    assert flip.margin == pytest.approx((logits[row].max() - logits[row, low[row]]).item(), 1e-3)
    assert [f.kind for f in result.findings] == ["different_path"] and "near-tie" in str(result)
    assert not (result.keep_in_fp32 or result.fix)


def decode(model, choose):
    tokens, logits = torch.arange(256), []
    for _ in range(12):
        logits.append(model(tokens))
        tokens = choose(logits[-1])
    return torch.stack(logits)


@pytest.mark.parametrize(
    "choose",
    [
        lambda logits: logits.argmax(-1),
        lambda logits: logits.max(-1).indices,
        lambda logits: logits.topk(2).indices[:, 0],
        lambda logits: (20 * logits.float()).softmax(-1).multinomial(1)[:, 0],
    ],
)
def test_decoding_blames_a_layer_only_if_it_is_at_fault(choose):
    model = nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 256))
    result = ampteach.compare(model, lambda model: decode(model, choose))
    assert result.error > 0.0625 and [f.kind for f in result.findings] == ["different_path"], result
    assert not result.keep_in_fp32
    model[2] = Waves()
    result = ampteach.compare(model, lambda model: decode(model, choose))
    assert result.findings[0].kind == "lost_resolution" and result.keep_in_fp32 == ["1"], result


def test_scores_that_are_ruined_are_no_near_tie():
    class Nearest(nn.Module):
        def __init__(self):
            super().__init__()
            self.codes = nn.Parameter(30 + torch.randn(32, 16))

        def forward(self, x):
            distances = (x * x).sum(1, keepdim=True) - 2 * x @ self.codes.T
            return self.codes[(distances + self.codes.square().sum(1)).argmin(1)] - 30

    x = 30 + torch.randn(64, 16)
    result = ampteach.compare(nn.Sequential(Nearest()), lambda model: model(x))
    assert result.keep_in_fp32 == ["0"] and result.fixed_error == 0, result
    assert result.findings[0].kind == "cancellation"


def test_a_small_margin_between_ruined_scores_is_no_near_tie():
    assert "near-tie" in str(Flip("argmax", 1, [0], 0, 1, margin=0.01, spread=1, error=0.01))
    assert "near-tie" not in str(Flip("argmax", 1, [0], 0, 1, margin=0.01, spread=1, error=1.2))


def test_integers_that_were_rounded_as_floats():
    def run(model):
        return (model(x) + 1000).long()

    x = torch.randn(64, 16)
    (finding,) = ampteach.compare(nn.Linear(16, 4), run).findings
    assert "to integers" in finding.cause and ".long()" in finding.source


def test_sequences_of_different_lengths_and_text():
    def run(model):
        ids = torch.ones(3 if model(x).dtype == BF16 else 4, dtype=torch.long)
        return ids, "abcd"[: len(ids)]

    x = torch.randn(8, 16)
    result = ampteach.compare(nn.Linear(16, 4), run)
    assert result.mismatches["output[0]"] == 0.25 and result.mismatches["output[1]"] > 0
    assert [f.kind for f in result.findings] == ["different_path"]


def test_a_flipped_prediction_does_not_hide_a_fault_in_backward():
    def run(model):
        logits = model(x)
        return 1e-7 * logits.float().square().mean(), logits.argmax(-1)

    x = torch.randn(8000, 16)
    result = ampteach.compare(nn.Linear(16, 100), run, FP16, gradients=True, loss_scale=1)
    assert result.mismatches["output[1]"] and result.findings[0].kind == "gradient_underflow"
