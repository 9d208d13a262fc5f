import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampteach import emulate_cuda
from ampteach.fixes import in_fp32
from ampteach.fixes.fp32.functions import NO_ARITHMETIC

HALF = [torch.float16, torch.bfloat16]


def large(dtype=torch.float16):
    return torch.full((2, 2), 320.0, dtype=dtype)


@pytest.mark.parametrize("dtype", HALF)
def test_operands_are_widened_and_autocast_is_off(dtype):
    x = large(dtype)
    with emulate_cuda(), torch.autocast("cpu", dtype):
        with in_fp32():
            assert not torch.is_autocast_enabled("cpu")
            results = [
                x @ x,
                2 * x * x,
                F.linear(input=x, weight=x),
                torch.stack([x, x]).sum(0) * x,
            ]
            with torch.autocast("cpu", dtype):
                results.append(x @ x)
        assert (x @ x).dtype == dtype
    assert all(r.dtype == torch.float32 and (r == 204_800).all() for r in results)


def test_as_a_decorator_it_can_be_called_again_and_ends_at_an_interrupt():
    @in_fp32()
    def square(x):
        if x is None:
            raise KeyboardInterrupt
        return x * x

    assert square(large()).isfinite().all() and square(large()).isfinite().all()
    with torch.autocast("cpu"):
        with pytest.raises(KeyboardInterrupt):
            square(None)
        assert torch.is_autocast_enabled("cpu") and (large() * large()).isinf().all()


@pytest.mark.parametrize(
    "request_",
    [
        lambda x, half: x.half(),
        lambda x, half: x.bfloat16(),
        lambda x, half: x.to(torch.float16),
        lambda x, half: x.to("cpu", half.dtype),
        lambda x, half: x.to(dtype=torch.bfloat16),
        lambda x, half: x.to(half),
        lambda x, half: x.type_as(half),
        lambda x, half: x.type(torch.float16),
        lambda x, half: x.type(torch.HalfTensor),
        lambda x, half: x.type(half.type()),
        lambda x, half: torch.tensor([2049.0], dtype=torch.float16),
        lambda x, half: torch.full_like(half, 2049),
        lambda x, half: half.new_full((1,), 2049),
        lambda x, half: x.sum(dtype=torch.float16),
    ],
)
def test_a_request_for_16_bits_gives_fp32(request_):
    x, half = torch.tensor([2049.0]), torch.ones(1).half()
    with in_fp32():
        result = request_(x, half)
    assert result.dtype == torch.float32 and result.item() == 2049


def test_a_module_cast_inside_stays_fp32_and_other_dtypes_are_left_alone():
    with in_fp32():
        layers = nn.Linear(1, 1).half(), nn.Linear(1, 1).to(torch.bfloat16)
        others = torch.ones(1).double() * 2, torch.arange(2) * 2, torch.ones(1).long()
    assert [layer.weight.dtype for layer in layers] == [torch.float32] * 2
    assert [t.dtype for t in others] == [torch.float64, torch.int64, torch.int64]


def add_to_rows(x, y):
    for row in x:
        row += y[0]


def add_to_entry(x, y):
    x[1, 0] += y[0, 0]


INDEX = torch.tensor([1, 0])


@pytest.mark.parametrize(
    "write",
    [
        add_to_rows,
        add_to_entry,
        lambda x, y: x.add_(y),
        lambda x, y: x.copy_(y),
        lambda x, y: x.data.lerp_(y, 0.5),
        lambda x, y: x.T[0].mul_(y[0]),
        lambda x, y: x.to(x.device).view(-1)[1:].zero_(),
        lambda x, y: x.detach().chunk(2)[1].fill_(7),
        lambda x, y: x.__setitem__(INDEX, y),
        lambda x, y: x.index_add_(0, INDEX, y),
        lambda x, y: x.addmm_(y, y),
        lambda x, y: torch.mm(y, y, out=x),
        lambda x, y: torch.ops.aten.add_.Tensor(x, y),
        lambda x, y: torch._foreach_add_([x], [y]),
        lambda x, y: F.relu(x, inplace=True),
        lambda x, y: nn.init.constant_(x, 3),
        lambda x, y: F.embedding(INDEX, x, max_norm=1.0),
        lambda x, y: F.batch_norm(y, x[0], x[1], training=True),
        lambda x, y: F.instance_norm(y[None], x[0], x[1]),
        lambda x, y: torch.batch_norm(y, None, None, x[0], x[1], True, 0.1, 1e-5, False),
    ],
)
def test_a_write_lands_in_the_16_bit_tensor(write):
    expected, y = torch.tensor([[-1.0, 2], [3, 4]]), torch.tensor([[5.0, 6], [7, 9]])
    x = expected.half()
    before = x.clone()
    write(expected, y)
    with in_fp32():
        write(x, y)
    assert torch.equal(x, expected.half()) and not torch.equal(x, before)


def test_an_in_place_call_returns_its_tensor_and_has_a_gradient():
    weight = large().requires_grad_()
    x = weight.clone()
    with in_fp32():
        assert x.mul_(3) is x
    x.sum().backward()
    assert (weight.grad == 3).all()


def test_every_view_of_torch_is_known():
    """Against torch's own schemas, so that a new kind of view cannot lose writes unnoticed."""
    operators = (getattr(torch.ops.aten, name, None) for name in dir(torch.Tensor))
    views = {
        operator.__name__
        for operator in operators
        if hasattr(operator, "overloads")
        and any(getattr(operator, overload).is_view for overload in operator.overloads())
    }
    properties = {"H", "T", "mH", "mT", "imag"}  # seen as __get__
    not_for_dense_floats = {name for name in views if "indices" in name or name.startswith("_")}
    not_for_dense_floats |= {"coalesce", "align_as", "align_to", "refine_names", "rename"}
    assert len(views) > 30
    assert views - NO_ARITHMETIC - properties - not_for_dense_floats <= {"to", "data"}


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y)
        return x * y

    @staticmethod
    def backward(ctx, gradient):
        (y,) = ctx.saved_tensors
        return gradient * (y * y) / y, None  # the square overflows fp16


def test_it_holds_in_the_backward_of_a_custom_function_and_only_there():
    inside, outside = (torch.ones(2, 2, requires_grad=True) for _ in range(2))
    with in_fp32():
        result = Product.apply(inside, large())
    (result + Product.apply(outside, large())).sum().backward()
    assert (inside.grad == 320).all() and outside.grad.isinf().all()


def test_a_custom_functions_graph_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        with in_fp32():
            result = Product.apply(torch.ones(2, 2, requires_grad=True), large())
        node = weakref.ref(result.grad_fn)
        del result
        assert node() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("block_is", ["outside", "inside"])
def test_it_holds_under_checkpointing(reentrant, block_is):
    def root_of_square(x):
        return (x * x).sqrt()

    x = large().requires_grad_()
    if block_is == "outside":
        with in_fp32():
            result = checkpoint(root_of_square, x, use_reentrant=reentrant)
    else:
        result = checkpoint(in_fp32()(root_of_square), x, use_reentrant=reentrant)
    result.sum().backward()
    assert (x.grad == 1).all()


def test_a_checkpoint_around_it_is_still_recomputed_in_16_bits():
    dtypes = []

    def run(x):
        dtypes.append((x := x.sin()).dtype)
        with in_fp32():
            return x.exp()

    checkpoint(run, large().requires_grad_(), use_reentrant=False).sum().backward()
    assert dtypes == [torch.float16] * 2


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_with_16_bit_weights(kind):
    layer, x = kind(3, 4).half(), torch.randn(5, 2, 3)
    with in_fp32():
        found = layer(x)[0]
    torch.testing.assert_close(found, layer.float()(x)[0])


def test_an_optimizer_step_inside_moves_16_bit_weights():
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        weight = torch.ones(4, dtype=torch.bfloat16, requires_grad=True)
        with in_fp32():
            weight.sum().backward()
            torch.optim.SGD([weight], lr=0.25, **options).step()
        assert (weight == 0.75).all() and math.isclose(weight.grad.sum(), 4)


@pytest.mark.slow
@pytest.mark.parametrize("breaks", [False, True])
def test_it_holds_when_compiled(breaks):
    def run(x, total):
        with in_fp32():
            square = x * x
            if breaks:
                torch._dynamo.graph_break()
            total += square.half().sqrt()
            result = checkpoint(lambda x: (x * x).sqrt(), x, use_reentrant=False)
        return result, x * x

    x, total = large().requires_grad_(), torch.zeros(2, 2).half()
    inside, outside = torch.compile(run, backend="aot_eager", fullgraph=not breaks)(x, total)
    inside.sum().backward()
    assert (inside == 320).all() and (total == 320).all() and (x.grad == 1).all()
    assert outside.isinf().all()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_copy_made_by_indexing_is_fp32_and_a_view_is_not(compiled):
    @in_fp32()
    def run(x):
        copies = [x[INDEX], x.T.contiguous(), x.T.reshape(-1)]
        views = [x[0], x.contiguous(), x.reshape(-1)]
        views[0].zero_()
        return [copy.mul_(320) for copy in copies], views

    run = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    copies, views = run(x := large())
    assert all((copy == 102_400).all() for copy in copies) and not x[0].any()
    assert all(view.dtype == torch.float16 for view in views)


def test_a_decorated_generator_is_inside_it_only_while_it_runs():
    @in_fp32()
    def squares():
        yield large() * large()

    for square in squares():
        assert square.isfinite().all() and (large() * large()).isinf().all()
