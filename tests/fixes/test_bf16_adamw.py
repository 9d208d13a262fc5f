import copy
import io
import math

import pytest
import torch

from ampteach import fixes

ROUNDINGS = ["kahan", "stochastic"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def descend(optimizer, weight, steps, seed=0):
    """Gradients that bf16 holds exactly, and that mostly point one way."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        gradient = (1 + torch.randn(weight.shape, generator=generator)).bfloat16()
        weight.grad = gradient.to(weight)
        optimizer.step()
    return weight.detach().float().cpu()


def ones(dtype=torch.bfloat16, device="cpu"):
    return torch.full((512,), 1.5, dtype=dtype, device=device, requires_grad=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("value", [1.001, -1.001, 3e-20, 255.4])
def test_stochastic_rounding_picks_a_neighbour_and_is_right_on_average(value, device):
    rounded = fixes.stochastic_round(torch.full((200_000,), value, device=device))
    low, high = rounded.unique().cpu()
    assert rounded.dtype == torch.bfloat16 and torch.nextafter(low, high) == high
    assert abs(rounded.double().mean().item() - value) < 0.01 * (high - low).item()


def test_stochastic_rounding_leaves_exact_and_special_values_alone():
    exact = torch.tensor([0.0, -0.0, 1.0, -2.5, math.inf, -math.inf]).repeat(100)
    assert torch.equal(fixes.stochastic_round(exact).float(), exact)
    every_bit_set = torch.full((100,), -1, dtype=torch.int32).view(torch.float32)
    assert fixes.stochastic_round(every_bit_set).isnan().all()
    with pytest.raises(ValueError, match=r"must be torch\.float32"):
        fixes.stochastic_round(exact.half())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_small_steps_land_where_stock_adamw_loses_them(rounding, device):
    wide, stock, ours = ones(torch.float32), ones(), ones(device=device)
    right = descend(torch.optim.AdamW([wide], 2e-4, weight_decay=0.1), wide, 300) - 1.5
    assert (descend(torch.optim.AdamW([stock], 2e-4, weight_decay=0.1), stock, 300) == 1.5).all()
    optimizer = fixes.BF16AdamW([ours], 2e-4, weight_decay=0.1, rounding=rounding)
    moved = descend(optimizer, ours, 300) - 1.5
    assert moved.mean().item() == pytest.approx(right.mean().item(), rel=0.05)
    if rounding == "kahan":
        assert (moved - right).abs().max() < 2**-7


def test_fp32_parameters_get_stock_adamw():
    stock, ours = ones(torch.float32), ones(torch.float32)
    expected = descend(torch.optim.AdamW([stock], 1e-2, weight_decay=0.1), stock, 20)
    found = descend(fixes.BF16AdamW([ours], 1e-2, weight_decay=0.1), ours, 20)
    torch.testing.assert_close(found, expected)


def test_the_mean_of_squares_decays():
    weight = ones()
    optimizer = fixes.BF16AdamW([weight])
    descend(optimizer, weight, 5)
    before = optimizer.state[weight]["exp_avg_sq"].float().mean()
    weight.grad.zero_()
    for _ in range(200):
        optimizer.step()
    after = optimizer.state[weight]["exp_avg_sq"].float().mean()
    assert (after / before).item() == pytest.approx(0.999**200, rel=0.02)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_it_resumes_exactly_and_leaves_the_global_generator_alone(rounding):
    state, first = torch.get_rng_state(), ones()
    optimizer = fixes.BF16AdamW([first], rounding=rounding, seed=3)
    descend(optimizer, first, 5)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    second = copy.deepcopy(first)
    resumed = fixes.BF16AdamW([second])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(descend(resumed, second, 9, seed=1), descend(optimizer, first, 9, seed=1))
    assert torch.equal(state, torch.get_rng_state())


def test_it_takes_a_closure_and_skips_weights_without_a_gradient():
    used, unused = ones(), ones()

    def closure():
        (loss := used.sum()).backward()
        return loss

    assert fixes.BF16AdamW([used, unused], lr=0.1).step(closure) == 768
    assert (used < 1.5).all() and (unused == 1.5).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": -1}, "lr must be finite and at least 0"),
        ({"eps": math.nan}, "eps must be finite"),
        ({"betas": (0.9, 1)}, "betas must be two numbers"),
        ({"rounding": "nearest"}, 'must be "kahan" or "stochastic"'),
        ({"seed": 0.5}, "seed must be a whole number"),
        ({"params": [ones(torch.float16)]}, "a parameter is torch.float16"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        fixes.BF16AdamW(**{"params": [ones()]} | settings)


def test_sparse_gradients_are_refused():
    table = torch.nn.Embedding(4, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="no sparse gradients"):
        fixes.BF16AdamW(table.parameters()).step()


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_the_first_moment_is_unbiased(rounding):
    weight = ones()
    optimizer = fixes.BF16AdamW([weight], betas=(0.99, 0.999), rounding=rounding)
    weight.grad = torch.linspace(1, 2, 512).bfloat16()
    for _ in range(500):
        optimizer.step()
    reached = optimizer.state[weight]["exp_avg"].float() / weight.grad.float()
    assert reached.mean().item() == pytest.approx(1 - 0.99**500, abs=0.005)


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("size", "finite"), [(1e20, True), (1e30, True), (math.nan, False)])
def test_a_huge_gradient_is_survived_and_a_nan_is_not_hidden(rounding, size, finite):
    weight = ones()
    optimizer = fixes.BF16AdamW([weight], rounding=rounding)
    for gradient in (1, size, 1):
        weight.grad = torch.full_like(weight, gradient)
        optimizer.step()
    assert (weight.isfinite() == finite).all()


def test_it_continues_from_stock_adamw_the_same_on_every_replica():
    start = ones()
    descend(stock := torch.optim.AdamW([start], 1e-2), start, 3)
    replicas = [copy.deepcopy(start) for _ in range(2)]
    optimizers = [fixes.BF16AdamW([weight], rounding="stochastic") for weight in replicas]
    for optimizer in optimizers:
        optimizer.load_state_dict(copy.deepcopy(stock.state_dict()))
    first, second = (descend(*pair, 3, seed=1) for pair in zip(optimizers, replicas, strict=True))
    assert torch.equal(first, second) and optimizers[0].param_groups[0]["rounding"] == "stochastic"
    assert first.mean().item() == pytest.approx(
        descend(stock, start, 3, 1).mean().item(), abs=0.005
    )


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda weights: torch.optim.AdamW(weights, amsgrad=True), "amsgrad"),
        (lambda weights: torch.optim.Adam(weights, weight_decay=0.1), "Adam's"),
        (torch.optim.SGD, "no betas"),
    ],
)
def test_the_checkpoint_of_another_algorithm_is_refused_on_loading(make, reason):
    with pytest.raises(ValueError, match=reason):
        fixes.BF16AdamW([ones()]).load_state_dict(make([ones()]).state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_number_gets_its_own_update_whatever_the_shapes(dtype):
    """Larger than a bucket, with rows that are too, empty, strided, and one that starts late."""
    shapes = [(), (0, 3), (700, 1000), (2, 600_000), (5,), (4, 3, 2, 2)]
    ours = [torch.randn(shape).to(dtype) for shape in shapes]
    ours[-1] = ours[-1].contiguous(memory_format=torch.channels_last)
    masters = [weight.float().clone() for weight in ours]
    optimizers = fixes.BF16AdamW(ours, 0.1), torch.optim.AdamW(masters, 0.1)
    for step in range(3):
        for place, (weight, master) in enumerate(zip(ours, masters, strict=True)):
            if step or place != 4:
                weight.grad = torch.randn(weight.shape).to(dtype)
                master.grad = weight.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    for weight, master in zip(ours, masters, strict=True):
        torch.testing.assert_close(weight.float(), master, atol=0.003, rtol=2**-8)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_steps_too_small_for_a_bf16_carry_still_land(rounding):
    weight = torch.full((2**14,), 1.5, dtype=torch.bfloat16, requires_grad=True)
    optimizer = fixes.BF16AdamW([weight], 2e-6, weight_decay=0, rounding=rounding)
    weight.grad = torch.ones_like(weight)
    for _ in range(2000):
        optimizer.step()
    held = weight.double() + optimizer.state[weight].get("carry", 0)
    assert 1.5 - held.mean().item() == pytest.approx(2000 * 2e-6, rel=0.05)
