"""Code that was written for CUDA, under emulate_cuda(redirect=True)."""

import inspect
import io
import os
import pickle
import re
import runpy
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ampteach import emulate_cuda
from ampteach.precision.redirect.unsupported import NeedsGpuError

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU nothing is redirected"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "error::UserWarning"),
]
SCRIPTS = Path(__file__).parent.parent / "support/cuda_scripts"


@pytest.fixture
def redirected():
    with emulate_cuda(redirect=True):
        yield


@pytest.mark.parametrize("words", ["recipe.py", "gpt.py", "gpt.py --bf16"])
def test_a_script_learns_in_16_bits(words, redirected, tmp_path, monkeypatch, capsys):
    name, *options = words.split()
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "saved.pt"), *options])
    runpy.run_path(str(SCRIPTS / name))
    assert capsys.readouterr().out.endswith("learned\n")


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.cuda(1, non_blocking=True).half(),
        lambda x: x.to(0).half(),
        lambda x: x.to("cuda:0", torch.float16, True),
        lambda x: x.to(device=torch.device("cuda", 1), dtype=torch.float16),
        lambda x: x.type("torch.cuda.HalfTensor"),
        lambda x: x.type(torch.cuda.HalfTensor),
        lambda x: x.new_ones(2, device="cuda").half(),
        lambda x: torch.tensor([1, 1], device=0, dtype=torch.float16),
        lambda x: torch.as_tensor(x.numpy(), device="cuda").half(),
        lambda x: torch.ones(2, pin_memory=True).cuda().half(),
        lambda x: nn.LayerNorm(2, device="cuda").half().weight,
        lambda x: nn.LayerNorm(2).to(0, torch.float16).weight,
        lambda x: nn.DataParallel(nn.Identity()).cuda()(x).half(),
    ],
)
def test_every_way_onto_the_gpu(make, redirected):
    result = make(torch.ones(2))
    assert result.is_cuda and result.dtype == torch.float16 and result.tolist() == [1, 1]


def test_a_move_is_a_copy(redirected):
    data, layer = torch.ones(2), nn.LayerNorm(2).cuda()
    data.cuda().zero_()
    best = {name: value.cpu() for name, value in layer.state_dict().items()}
    nn.init.zeros_(layer.weight)
    assert data.all() and best["weight"].all() and layer.weight.to("cuda").is_leaf


@pytest.mark.parametrize(
    "autocast",
    [
        lambda: torch.autocast("cuda"),
        lambda: torch.amp.autocast(device_type="cuda", enabled=True),
        lambda: torch.cuda.amp.autocast(),
        lambda: torch.autocast(torch.ones(1).cuda().device.type),
    ],
)
def test_autocast_is_fp16_and_overflows(autocast, redirected):
    with torch.device("cuda"):
        x = torch.full((1, 1), 300.0)
    with autocast():
        assert (x @ x).isinf() and torch.is_autocast_enabled()
        assert torch.get_autocast_dtype("cuda") == torch.float16
        with torch.autocast("cuda", enabled=False):
            assert (x @ x).item() == 90_000


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_to_fp32_widens_also_when_it_is_recomputed(reentrant, redirected):
    x = torch.full((1, 1), 300.0, dtype=torch.float16, device="cuda", requires_grad=True)
    with torch.autocast("cuda"), torch.autocast("cuda", torch.float32):
        with torch.autocast("cuda"):  # it keeps the enclosing dtype
            assert (x @ x).item() == 90_000
        y = checkpoint(lambda x: (x @ x).log(), x, use_reentrant=reentrant)
    y.backward()
    assert y.dtype == torch.float32 and x.grad.item() == pytest.approx(2 / 300, rel=1e-3)


def test_autocast_can_be_switched_on_by_hand(redirected):
    x = torch.ones(1, 1, device="cuda")
    with torch.autocast("cuda", enabled=False):
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        assert (x @ x).dtype == torch.bfloat16


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_any_fused_backend_gives_the_same_attention(backend, dropout, redirected):
    layer = nn.MultiheadAttention(8, 2, dropout, device="cuda")
    q = torch.randn(2, 2, 4, 8, device="cuda")

    def attend():
        torch.manual_seed(0)
        with torch.autocast("cuda"):
            plain = nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=dropout)
            return plain, layer(q[0], q[0], q[0], need_weights=False)[0]

    with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        found = attend()
        assert not torch.backends.cuda.math_sdp_enabled()
    assert all(map(torch.equal, found, attend())) and all(y.is_cuda for y in found)


def test_custom_functions_that_were_defined_earlier():
    seen = []

    def function(cast):
        class Square(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cuda", cast_inputs=cast)
            def forward(ctx, x):
                return x @ x

            @staticmethod
            @torch.amp.custom_bwd(device_type="cuda")
            def backward(ctx, gradient):
                seen.append((gradient.dtype, torch.is_autocast_enabled("cuda")))
                return gradient * torch.ones(1, device="cuda")

        return Square

    functions = [function(torch.float32), function(None)]
    with emulate_cuda(redirect=True):
        for square in functions:
            with torch.autocast("cuda"):
                y = square.apply(torch.eye(2, requires_grad=True).half())
            y.sum().backward()
    assert seen == [(torch.float32, False), (torch.float16, True)]


def test_a_checkpoint_that_was_saved_on_a_gpu(monkeypatch):
    with monkeypatch.context() as saving:
        saving.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        torch.save(torch.ones(2), file := io.BytesIO())
    with emulate_cuda(redirect=True):
        assert torch.load(io.BytesIO(file.getvalue())).tolist() == [1, 1]
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(io.BytesIO(file.getvalue()))


def test_a_prefetcher_with_a_thread_a_stream_and_a_pinned_loader(redirected):
    def fetch():
        stream, done = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True)
        with torch.cuda.device(0), torch.cuda.stream(stream):
            loader = torch.utils.data.DataLoader(range(4), 2, pin_memory=True)
            batches = [batch.cuda(non_blocking=True) for batch in loader]
        torch.cuda.current_stream().wait_stream(stream)
        batches[0].record_stream(stream)
        done.record()
        return torch.cat(batches).tolist(), done.elapsed_time(done)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(fetch).result() == ([0, 1, 2, 3], 0)


def test_the_random_state_can_be_saved_and_restored(redirected):
    state, first = torch.cuda.get_rng_state(), torch.rand(2, device="cuda")
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(2, device="cuda"), first)
    assert isinstance(torch.default_generator, torch.Generator)


@pytest.mark.parametrize("devices", [None, [0], ["cuda:0"], [torch.device("cuda")]])
def test_the_random_state_can_be_forked(devices, redirected):
    with torch.random.fork_rng(devices):
        inside = torch.rand(2, device="cuda")
    assert torch.equal(torch.rand(2, device="cuda"), inside)


def test_a_generator_for_the_gpu(redirected):
    generator = torch.Generator("cuda").manual_seed(1)
    same = pickle.loads(pickle.dumps(generator))
    x = torch.rand(2, generator=generator, device=generator.device)
    assert x.is_cuda and isinstance(generator, torch.Generator)
    assert torch.equal(x, torch.rand(2, generator=same, device="cuda"))
    assert b"ampteach" not in pickle.dumps([generator, torch.Generator()])


def test_cudas_seed_repeats_its_numbers(redirected):
    def draw(seed):
        torch.cuda.manual_seed(seed)
        return torch.rand(2, device="cuda").tolist(), torch.cuda.initial_seed()

    assert draw(5) == draw(5) and draw(5)[0] != draw(6)[0] and draw(5)[1] == 5


def test_ddp_over_nccl(redirected, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[0])
        model(torch.ones(1, device="cuda")).backward()
        assert model.module.bias.grad == 1
        assert model(torch.ones(1)).is_cuda  # DDP moves a batch itself
        assert model.device == torch.device("cuda", 0)
        norm = nn.parallel.DistributedDataParallel(nn.SyncBatchNorm(1).cuda(), device_ids=[0])
        assert norm(torch.tensor([[1.0], [3.0]])).flatten().round().tolist() == [-1, 1]
        with monkeypatch.context() as two_ranks, pytest.raises(NeedsGpuError, match="several"):
            two_ranks.setattr(dist, "get_world_size", lambda group: 2)
            norm.module(torch.ones(2, 1, device="cuda"))
        mesh = init_device_mesh(model.module.bias.device.type, (1,))
        assert dist.get_backend(mesh.get_group()) == "gloo"
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("call", "what"),
    [
        (lambda: torch.cuda.CUDAGraph(), "a CUDA graph"),
        (lambda: torch.cuda.cudart(), "torch.cuda.cudart"),
        (lambda: nn.parallel.scatter(torch.ones(1), [0]), "torch.nn.parallel.scatter"),
        (lambda: torch.mm(*torch.ones(2, 1, 1).cuda().half(), torch.float32), "the operator"),
    ],
)
def test_what_cannot_be_emulated_gets_one_line(call, what, redirected):
    with pytest.raises(RuntimeError, match=f"^{what}.* cannot be emulated on a CPU; .*GPU$"):
        call()


ARGUMENTS = {
    "device": lambda: 0,
    "peer_device": lambda: 0,
    "seed": lambda: 0,
    "fraction": lambda: 0.5,
    "stream": lambda: torch.cuda.current_stream(),
    "obj": lambda: torch.ones(1, device="cuda"),
    "new_state": lambda: torch.cuda.get_rng_state(),
    "new_states": lambda: torch.cuda.get_rng_state_all(),
}
REFUSED = re.compile(
    r"Storage|[Gg]raph|[Pp]ool|Allocator|change_current|External|_external|_handle|GreenContext"
    r"|caching_allocator_(alloc|delete)|cudart|check_error|export_dot"
)


def public_calls(module):
    """Each public function and class, with the arguments that torch's own version requires."""
    for name in module.__all__:
        value = getattr(module, name, None)
        if not callable(value) or (isinstance(value, type) and issubclass(value, BaseException)):
            continue
        try:
            wanted = inspect.signature(value).parameters.values()
        except ValueError:
            wanted = []
        required = [p.name for p in wanted if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        yield name, required


@pytest.mark.parametrize("module", [torch.cuda, torch.accelerator])
def test_every_public_name_works_or_gets_one_line(module):
    calls, refused = dict(public_calls(module)), []
    with emulate_cuda(redirect=True):
        for name, required in calls.items():
            try:
                result = getattr(module, name)(*[ARGUMENTS.get(p, int)() for p in required])
                if hasattr(result, "__enter__"):
                    with result:
                        pass
            except NeedsGpuError as error:
                assert re.fullmatch(".* cannot be emulated on a CPU; .*GPU", str(error))
                refused.append(name)
    assert len(calls) > 15 and refused == [name for name in calls if REFUSED.search(name)]


def test_the_gpu_has_every_property_of_a_real_one(redirected):
    real = getattr(torch._C, "_CudaDeviceProperties", None) or pytest.skip("a build without CUDA")
    ours = torch.cuda.get_device_properties(0)
    assert [name for name in dir(real) if name[0] != "_" and not hasattr(ours, name)] == []


def test_a_script_that_uses_the_accelerator_alone(redirected):
    device = torch.accelerator.current_accelerator()
    torch.accelerator.set_device_index(1)  # as the second rank does
    start, stream = torch.Event(enable_timing=True), torch.Stream(device)
    with stream:
        start.record()
        x = torch.ones(1, device=device)
    assert x.device == torch.device("cuda", torch.accelerator.current_device_index())
    with torch.accelerator.device_index(0):
        assert torch.ones(1).cuda().get_device() == 0
    assert torch.cuda.current_device() == 1 and torch.get_device_module() is torch.cuda
    assert isinstance(torch.accelerator.current_stream(), torch.Stream)


@pytest.mark.filterwarnings("ignore:This instance was constructed with capturable")
def test_a_capturable_optimizer_steps(redirected):
    weight = torch.ones(1, device="cuda", requires_grad=True)
    weight.backward()
    torch.optim.Adam([weight], 0.5, capturable=True).step()
    assert weight.item() == pytest.approx(0.5, abs=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_can_call_what_is_replaced(redirected):
    def square(x):
        with torch.autocast("cuda", enabled=False):
            return x @ x, torch.is_autocast_enabled()

    assert torch.jit.script(square)(torch.full((1, 1), 3.0, device="cuda")) == (9, False)


def test_transformers_asks_again_whether_there_is_a_gpu():
    is_available = pytest.importorskip("transformers.utils").is_torch_cuda_available
    assert not is_available()
    with emulate_cuda(redirect=True):
        assert is_available()
    assert not is_available()


def test_a_triton_kernel_gets_one_line(redirected):
    @pytest.importorskip("triton").jit
    def kernel(pointer):
        pass

    with pytest.raises(RuntimeError, match="a Triton kernel cannot be emulated"):
        kernel[(1,)](torch.ones(1, device="cuda"))


@pytest.mark.parametrize("loaded", ["before", "inside"])
def test_transformers_fetches_no_kernels_for_cuda(loaded, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2, n_positions=4)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    model = transformers.GPT2Model.from_pretrained(tmp_path) if loaded == "before" else None
    with emulate_cuda(redirect=True):
        model = model or transformers.GPT2Model.from_pretrained(tmp_path, device_map="cuda")
        output = model.cuda().train()(torch.arange(4, device=model.device)[None])
        assert output.last_hidden_state.is_cuda
    assert "DISABLE_KERNEL_MAPPING" not in os.environ


def state():
    owners = (torch, torch.cuda, torch.accelerator, torch.autocast, torch.amp.GradScaler)
    owners += (torch.autograd, torch.cuda.device, torch.cuda.CUDAGraph, threading.Thread, dist)
    attributes = [{name: id(value) for name, value in vars(owner).items()} for owner in owners]
    modes = torch.overrides._get_current_function_mode_stack()
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    return attributes, modes, autocast, list(warnings.filters)


def test_it_nests_and_leaves_no_trace_after_an_error():
    with emulate_cuda(redirect=True):  # torch imports some of its parts on first use
        from torch.cuda import is_available
    before = state()
    with pytest.raises(KeyboardInterrupt), emulate_cuda(redirect=True):
        with emulate_cuda(redirect=True), emulate_cuda():
            assert is_available()
        assert torch.ones(1).cuda() == 1
        torch.set_default_device("cuda")
        torch.set_autocast_enabled("cuda", True)
        raise KeyboardInterrupt
    assert state() == before and not is_available() and not torch.ones(1).is_cuda


def test_it_is_off_by_default_and_where_there_is_a_gpu(monkeypatch):
    with emulate_cuda():
        assert not torch.cuda.is_available()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    before = state()
    with emulate_cuda(redirect=True):
        assert state() == before
