import math

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ampteach
from ampteach.cases.small.fp8 import add_outlier
from ampteach.cases.small.logit_growth import PlainAttention
from ampteach.cases.small.rope_bf16 import MatmulRotary
from ampteach.training.measurements.attention import AttentionProbe
from ampteach.training.networks.decoder import HEAD_SIZE, Rotary
from ampteach.training.networks.fp8_linear import HEADROOM, HISTORY, SCALINGS, Fp8Linear
from ampteach.training.tasks import cipher

TOKENS, TARGETS = next(cipher.cipher_batches(1))


def test_a_score_depends_on_distances_and_not_on_the_future():
    model = cipher.new_decoder(qk_norm=True)
    scores = model(TOKENS)
    torch.testing.assert_close(model(TOKENS[:, :9]), scores[:, :9])
    torch.testing.assert_close(model(TOKENS, first_position=100), scores, atol=1e-4, rtol=0)
    swapped = torch.cat([TOKENS[:, :4].flip(1), TOKENS[:, 4:]], 1)
    assert not torch.allclose(model(swapped)[:, -1], scores[:, -1], atol=1e-3)


def test_the_target_is_a_cipher_of_the_token_three_places_back():
    tokens, targets = cipher.held_out_batch()
    pairs = torch.stack([tokens[:, :-3], targets[:, 3:]]).flatten(1).unique(dim=1)
    assert pairs.shape == (2, 32) and len(pairs[1].unique()) == 32
    assert (targets[:, :3] == cipher.NO_TARGET).all()


def test_a_non_finite_prediction_is_wrong():
    scores = torch.full((*TOKENS.shape, 32), math.nan)
    assert cipher.grade(scores, torch.zeros_like(TARGETS))["accuracy"] == 0


def test_plain_attention_the_fused_one_and_the_probe_agree():
    model = cipher.new_decoder()
    fused, seen = model(TOKENS), []
    model.block.attention = PlainAttention()
    model.block.attention.register_forward_hook(lambda _, qkv, out: seen.extend([qkv[2], out]))
    with AttentionProbe(model) as probe:
        with pytest.raises(ValueError, match="seen nothing"):
            probe.weights()
        torch.testing.assert_close(model(TOKENS), fused)
    torch.testing.assert_close(probe.weights() @ seen[0], seen[1])


def test_the_outlier_changes_nothing_in_fp32():
    plain, boosted = cipher.new_decoder(), cipher.new_decoder()
    add_outlier(boosted, 1e7)
    torch.testing.assert_close(boosted(TOKENS), plain(TOKENS))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_an_fp8_layer_is_near_its_fp32_layer_in_all_three_products(scaling, device):
    linear = nn.Linear(64, 48, bias=False).to(device)
    x, gradient = torch.randn(2, 16, 64).to(device).requires_grad_(), torch.randn(2, 16, 48)

    def products(layer):
        output = layer(x)
        return output, *torch.autograd.grad(output, (x, linear.weight), gradient.to(device))

    for found, exact in zip(products(Fp8Linear(linear, scaling)), products(linear), strict=True):
        assert 0.01 < (found - exact).norm() / exact.norm() < 0.1


def test_a_delayed_scale_remembers_and_then_forgets():
    layer, x = Fp8Linear(nn.Linear(16, 16, bias=False), "delayed"), torch.ones(16, 16)
    fills = []
    for size in (1, 100, *[1] * (HISTORY + 1)):
        layer(size * x)
        fills.append(layer.fill["input"].item() * HEADROOM)
    assert fills == pytest.approx([1, 100, *[0.01] * HISTORY, 1])


def test_an_fp8_layer_refuses_to_drop_a_bias():
    with pytest.raises(ValueError, match="bias=False"):
        Fp8Linear(nn.Linear(16, 16), "tensor")


def test_the_rotary_angles_use_no_matmul_that_autocast_or_tf32_could_round():
    positions = torch.arange(4096)
    for rotary, has_matmul in ((Rotary(), False), (MatmulRotary(), True)):
        with FlopCounterMode(display=False) as matmuls, torch.autocast("cpu", torch.bfloat16):
            cosines, _ = rotary(positions)
        assert (matmuls.get_total_flops() > 0) == has_matmul
        assert torch.equal(cosines, Rotary()(positions)[0]) != has_matmul


def test_the_rope_case_is_fixed_by_the_elementwise_product():
    broken, fixed = (ampteach.run("rope_bf16", variant, steps=1) for variant in ("broken", "fixed"))
    assert type(broken.model.rotary) is MatmulRotary and type(fixed.model.rotary) is Rotary


@pytest.mark.slow
@pytest.mark.parametrize("seed", [117, 1025])  # a long wait at chance; gains that grow if learned
def test_qk_norm_bounds_the_logits_and_learns_on_hard_seeds(seed):
    run = ampteach.run("logit_growth", "fixed", seed)
    assert max(run.history["largest_product"]) < 1.01 * HEAD_SIZE
    assert run.metrics["accuracy"] > 0.8
