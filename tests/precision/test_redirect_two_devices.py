"""The GPU and the host each have an autocast and a generator. With a GPU, these test CUDA."""

from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from support.oracle import fake_mode, needs_oracle
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from ampteach import compare, emulate_cuda, fixes

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU nothing is redirected")

# Nested blocks, the outermost first. Then the dtype of a matmul on the GPU, and of one on the host.
NESTINGS = [
    ([("cuda",)], FP16, FP32),
    ([("cpu", BF16)], FP32, BF16),
    ([("cuda",), ("cpu", None, False)], FP16, FP32),
    ([("cuda",), ("cpu", BF16)], FP16, BF16),
    ([("cpu", BF16), ("cuda",)], FP16, BF16),
    ([("cuda", BF16), ("cpu", FP16), ("cuda",)], BF16, FP16),
    ([("cuda",), ("cpu", BF16), ("cpu", None, False)], FP16, FP32),
    ([("cuda",), ("cuda", None, False)], FP32, FP32),
]


@pytest.fixture
def redirected():
    with emulate_cuda(redirect=True):
        yield


def nested(blocks):
    stack = ExitStack()
    for arguments in blocks:
        stack.enter_context(torch.autocast(*arguments))
    return stack


def dtypes_in(blocks):
    g, h = torch.ones(1, 1, device="cuda"), torch.ones(1, 1)
    with nested(blocks):
        assert torch.is_autocast_enabled("cuda") == ((g @ g).dtype != FP32)
        assert torch.is_autocast_enabled("cpu") == ((h @ h).dtype != FP32)
        return (g @ g).dtype, (h @ h).dtype


@pytest.mark.parametrize(("blocks", "on_gpu", "on_host"), NESTINGS)
def test_autocast_applies_to_the_device_that_it_names(blocks, on_gpu, on_host, redirected):
    assert dtypes_in(blocks) == (on_gpu, on_host) and dtypes_in([]) == (FP32, FP32)


@needs_oracle
@pytest.mark.parametrize(("blocks", "on_gpu", "on_host"), NESTINGS)
def test_the_expectations_are_those_of_fake_cuda_tensors(blocks, on_gpu, on_host, monkeypatch):
    monkeypatch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    with fake_mode():
        assert dtypes_in(blocks) == (on_gpu, on_host)


def test_work_on_the_host_neither_overflows_nor_is_refused(redirected):
    x = torch.full((1, 1), 300.0, device="cuda")
    with torch.autocast("cuda"):
        assert (x.cpu() @ x.cpu()).item() == 90_000
        assert F.binary_cross_entropy(torch.ones(1), torch.ones(1)) == 0


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("blocks", "on_gpu", "on_host"), NESTINGS)
def test_a_checkpoint_recomputes_alike(blocks, on_gpu, on_host, reentrant, redirected):
    seen, h = [], torch.ones(1, 1)

    def function(g):
        seen.append(((g @ g).dtype, (h @ h).dtype))
        return (g @ g).float().exp()

    with nested(blocks):
        g = torch.ones(1, 1, device="cuda", requires_grad=True)
        y = checkpoint(function, g, use_reentrant=reentrant)
    y.backward()
    assert seen == [(on_gpu, on_host)] * 2


@pytest.mark.parametrize("blocks", [blocks for blocks, *_ in NESTINGS])
def test_in_fp32_switches_both_off(blocks, redirected):
    with nested(blocks), fixes.in_fp32():
        assert dtypes_in([]) == (FP32, FP32)


@no_gpu
def test_a_model_that_was_never_moved_counts_as_on_both_devices(redirected):
    x = torch.ones(1, 1)
    with torch.autocast("cuda"):
        assert (x @ x).dtype == FP16
        x.cuda()
        assert (x @ x).dtype == FP32 and nn.Linear(1, 1)(x).dtype == FP16
    with torch.autocast("cpu", BF16):
        assert nn.Linear(1, 1)(x.cuda()).dtype == BF16


@no_gpu
def test_a_decorator_from_before_the_redirection_switches_autocast_off():
    square = torch.autocast("cuda", enabled=False)(lambda x: x @ x)
    with emulate_cuda(redirect=True), torch.autocast("cuda"):
        assert square(torch.ones(1, 1, device="cuda")).dtype == FP32
    assert not torch.is_autocast_enabled("cuda")


DRAWS = [
    lambda: torch.rand(8),
    lambda: torch.randn_like(torch.ones(8)),
    lambda: torch.randint(100, (8,), device="cpu"),
    lambda: torch.normal(0, 1, (8,)),
    lambda: torch.ones(8).multinomial(8),
    lambda: nn.Linear(8, 1).weight,
    lambda: nn.Embedding(8, 1).weight,
    lambda: nn.init.trunc_normal_(torch.ones(8)),
    lambda: next(iter(DataLoader(range(20), 20, shuffle=True))),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_seed_for_the_gpu_leaves_the_host_alone(draw, redirected):
    torch.manual_seed(0)
    expected, noise = [draw().tolist() for _ in range(3)], []
    torch.manual_seed(0)
    for values in expected:
        torch.cuda.manual_seed(1)
        assert draw().tolist() == values and torch.initial_seed() == 0
        noise.append(F.dropout(torch.rand(8, device="cuda")).tolist())
    assert noise[0] == noise[1] == noise[2]


def draw_on_both():
    return torch.rand(4).tolist(), torch.rand(4, device="cuda").tolist()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("gpu_seed", [0, 1])
def test_a_run_resumes_with_both_states(gpu_seed, order, redirected):
    torch.manual_seed(0)
    torch.cuda.manual_seed(gpu_seed)
    saved = [(owner, owner.get_rng_state().clone()) for owner in (torch, torch.cuda)]
    expected = draw_on_both()
    torch.manual_seed(2)
    for owner, state in saved[::order]:
        owner.set_rng_state(state)
    assert draw_on_both() == expected


def test_forks_and_checkpoints_keep_both_states(redirected):
    torch.manual_seed(0)
    torch.cuda.manual_seed(1)
    with torch.random.fork_rng():
        inside = draw_on_both()
        torch.manual_seed(2)
    assert draw_on_both() == inside
    x = torch.ones(8, device="cuda", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x) * torch.rand(8).cuda(), x, use_reentrant=True)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_compare_can_repeat_the_draws_of_both(redirected):
    torch.manual_seed(0)
    torch.cuda.manual_seed(1)
    model = nn.Sequential(nn.Dropout(), nn.Linear(4, 4)).cuda()
    with torch.random.fork_rng():
        expected = draw_on_both()
    compare(model, lambda model: model(torch.rand(8, 4).cuda()))
    assert draw_on_both() == expected
