"""Where a tensor is under the redirection, and when a move copies. With a GPU, these test CUDA."""

import copy
import gc
import io
import pickle
import weakref
from contextlib import ExitStack

import pytest
import torch
from support.oracle import fake_mode, needs_oracle
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from ampteach import emulate_cuda, fixes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

# A call on a host tensor `h` and a GPU tensor `g`: where its result is, and which of them it is.
CALLS = [
    ("g.to(g.device)", "cuda", "g"),
    ("g.to('cuda')", "cuda", "g"),
    ("g.to(device='cuda:0', dtype=g.dtype)", "cuda", "g"),
    ("g.cuda()", "cuda", "g"),
    ("g.to(g + 1)", "cuda", "g"),
    ("g.type_as(g + 1)", "cuda", "g"),
    ("g.to(torch.float32)", "cuda", "g"),
    ("torch.as_tensor(g, device='cuda')", "cuda", "g"),
    ("h.to(h.device)", "cpu", "h"),
    ("h.cpu()", "cpu", "h"),
    ("h.to('cpu')", "cpu", "h"),
    ("h.copy_(g)", "cpu", "h"),
    ("h.to(g.device)", "cuda", None),
    ("h.to(g)", "cuda", None),
    ("h.type_as(g)", "cuda", None),
    ("h.cuda()", "cuda", None),
    ("g.cpu()", "cpu", None),
    ("g.to(h)", "cpu", None),
    ("g.to(h.device, torch.float16)", "cpu", None),
    ("g.to('cuda', copy=True)", "cuda", None),
    ("g.to('meta')", "meta", None),
    ("g.half()", "cuda", None),
    ("h.sum() * g", "cuda", None),
    ("h.view_as(g)", "cpu", None),
    ("torch.stack([g, g]).max(0).indices", "cuda", None),
    ("torch.add(input=g, other=1)", "cuda", None),
    ("g.new_zeros(2)", "cuda", None),
    ("torch.zeros_like(g)", "cuda", None),
    ("torch.zeros_like(g, device='cpu')", "cpu", None),
    ("torch.zeros(2, device=g.device)", "cuda", None),
    ("torch.zeros(2)", "cpu", None),
]
# Fake tensors cannot make these calls without a driver.
MORE_CALLS = [
    ("g.to(0)", "cuda", "g"),
    ("g.type(g.type())", "cuda", "g"),
    ("g.type(torch.cuda.FloatTensor)", "cuda", "g"),
    ("g.type(torch.FloatTensor)", "cpu", None),
    ("h.type(g.type())", "cuda", None),
    ("h.pin_memory()", "cpu", None),
    ("torch.cuda.FloatTensor([1, 2])", "cuda", None),
    ("torch.as_tensor(h, device='cuda')", "cuda", None),
    ("torch.as_tensor(h.numpy(), device='cuda')", "cuda", None),
    ("torch.asarray(h, device='cuda')", "cuda", None),
    ("torch.tensor([g.sum(), g.sum()])", "cpu", None),
    ("torch.sparse_coo_tensor([[0, 1]], h, device='cuda').coalesce().values()", "cuda", None),
    ("h.to_sparse().cuda().to_dense()", "cuda", None),
    ("h[None].to_sparse_csr().cuda().to_dense()", "cuda", None),
    ("torch.vmap(lambda x: torch.ones((), device=x.device))(g) + 0", "cuda", None),
    ("copy.deepcopy(g)", "cuda", None),
    ("h.new_tensor(g)", "cpu", None),
    ("g.new_tensor(h)", "cuda", None),
    ("torch.from_numpy(g.numpy(force=True))", "cpu", None),
    ("torch.autograd.grad((w := h.clone().requires_grad_()).cuda() @ g, w)[0]", "cpu", None),
    ("torch.autograd.grad((w := g.clone().requires_grad_()).cpu() @ h, w)[0]", "cuda", None),
]


def call(source):
    names = {"h": torch.ones(2), "g": torch.ones(2, device="cuda")}
    result = eval(source, globals(), names)
    return result, names, next((name for name in names if names[name] is result), None)


@pytest.fixture
def redirected():
    with emulate_cuda(redirect=True):
        yield


@pytest.mark.parametrize(("source", "place", "same_as"), CALLS + MORE_CALLS)
def test_a_call_leaves_its_result_where_cuda_does(source, place, same_as, redirected):
    result, names, found = call(source)
    assert (result.device.type, found) == (place, same_as)
    assert (result.is_cuda, result.is_cpu) == (place == "cuda", place == "cpu")
    assert names["g"].is_cuda and not names["h"].is_cuda
    if same_as is None and "view_as" not in source:
        result.zero_()
        assert names["g"].all() and names["h"].all()


@needs_oracle
@pytest.mark.parametrize(("source", "place", "same_as"), CALLS)
def test_the_expectations_are_those_of_fake_cuda_tensors(source, place, same_as):
    with fake_mode():
        result, _, found = call(source)
    assert (result.device.type, found) == (place, same_as)


def test_the_device_is_a_real_one(redirected):
    device = nn.Linear(1, 1).cuda().weight.device
    assert type(device) is torch.device and str(device) == "cuda:0"
    assert pickle.loads(pickle.dumps(device)) == device == torch.device("cuda", 0)


def test_a_model_is_moved_once(redirected):
    model = nn.BatchNorm1d(2).cuda()
    held = model.state_dict()
    model.to("cuda").cuda().to(held["weight"]).to(model.weight.device)
    assert all(held[name].data_ptr() == now.data_ptr() for name, now in model.state_dict().items())
    assert all(value.is_cpu for value in model.to("cpu").state_dict().values())
    assert all(value.is_cuda for value in held.values())


def test_a_moved_leaf_is_no_leaf(redirected):
    weight = torch.ones(1, requires_grad=True)
    moved = weight.cuda()
    (2 * moved).backward()
    assert not moved.is_leaf and weight.grad == 2 and weight.grad.is_cpu


def test_what_torch_makes_beside_a_gpu_tensor_is_on_the_gpu(redirected):
    model = nn.LSTM(2, 2).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    packed = pack_padded_sequence(torch.ones(3, 1, 2, device="cuda"), [2])
    output, lengths = pad_packed_sequence(model(packed)[0])
    output.sum().backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    weight = model.weight_ih_l0
    sample = torch.distributions.Normal(output, 1).sample()
    assert all(t.is_cuda for t in (norm, weight.grad, optimizer.state[weight]["exp_avg"], sample))
    assert lengths.is_cpu and packed.batch_sizes.is_cpu and packed.is_cuda


def test_gradients_are_on_the_gpu_in_hooks_and_custom_functions(redirected):
    seen = []

    class Same(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            seen.append(gradient.device.type)
            return gradient

    layer = nn.Linear(1, 1).cuda()
    layer.register_full_backward_hook(lambda _, a, b: seen.extend(g.device.type for g in a + b))
    layer.weight.register_hook(lambda gradient: seen.append(gradient.device.type))
    x = torch.ones(1, device="cuda", requires_grad=True)
    (2 * Same.apply(2 * layer(x))).backward()
    assert seen == ["cuda"] * 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_keeps_its_results_on_the_gpu(redirected):
    unit = torch.jit.CompilationUnit("def twice(x):\n    return 2 * x\n")
    assert unit.twice(torch.ones(1, device="cuda")).is_cuda and unit.twice(torch.ones(1)).is_cpu


def test_the_default_device(redirected):
    with torch.device("cuda"):
        assert torch.ones(1).is_cuda and torch.tensor(1).is_cuda and nn.Linear(1, 1).bias.is_cuda
        assert torch.ones(1, device="cpu").is_cpu
        assert torch.get_default_device() == torch.device("cuda", 0)
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    try:
        assert isinstance(torch.ones(1), torch.cuda.DoubleTensor)
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).type() == "torch.FloatTensor"


@pytest.mark.parametrize(
    ("where", "place"),
    [
        ("cuda", "cuda"),
        (torch.device("cuda:0"), "cuda"),
        (lambda s, _: s.cuda(), "cuda"),
        ("cpu", "cpu"),
    ],
)
def test_a_checkpoint_is_loaded_where_the_script_says(where, place, redirected):
    torch.save(torch.ones(2, device="cuda"), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), where)
    assert loaded.device.type == place and loaded.tolist() == [1, 1]


def test_a_tensor_stays_on_the_gpu_until_it_is_freed(redirected):
    x = torch.ones(2, device="cuda")[0]
    storage = weakref.ref(x.untyped_storage())
    gc.collect()
    assert x.is_cuda and vars(x) == {}
    del x
    assert storage() is None


@pytest.mark.parametrize("order", [1, -1], ids=["inside", "around"])
def test_with_another_function_mode(order):
    with ExitStack() as stack:
        for block in [emulate_cuda(redirect=True), fixes.in_fp32()][::order]:
            stack.enter_context(block)
        x = torch.ones(2).cuda()
        assert x.is_cuda and x.device.type == "cuda" and x.to(x.device) is x
        assert x.half().is_cuda and x.half().dtype == torch.float32 and x.cpu().is_cpu


def test_amp_that_depends_on_the_weights_device_is_on(redirected):
    layer = nn.Linear(2, 2).cuda()
    with torch.autocast("cuda", enabled=layer.weight.device.type == "cuda"):
        assert layer(torch.ones(2, device=layer.weight.device)).dtype == torch.float16
