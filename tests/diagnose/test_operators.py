"""torch's own samples of its operators give the same bits with and without `watch`.

By default this takes every 20th operator and those known to be delicate. AMPTEACH_ALL_OPERATORS=1
takes them all.
"""

import os
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support.watching import complete, pretend_gpu
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._pytree import tree_leaves, tree_map

import ampteach

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

DELICATE = {
    *("nn.functional.ctc_loss", "nn.functional.bilinear", "nn.functional.linear", "cdist"),
    *("linalg.svdvals", "linalg.eigvalsh", "linalg.pinv", "pinverse", "linalg.polar"),
    *("matrix_exp", "ldexp", "mvlgamma", "chunk", "narrow", "to", "prod", "cumprod", "matmul"),
}
SAMPLES = 3
# Under any dispatch mode torch takes another formula for these, and the last bit can differ.
ROUNDED_GRADIENT = {"prod", "masked.prod", *(["cumprod"] if torch.__version__ < "2.14" else [])}
ROUNDED_IF_COMPLEX = {"matmul", "__rmatmul__"}


@pytest.fixture(scope="module")
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    stride = 1 if os.environ.get("AMPTEACH_ALL_OPERATORS") else 20
    chosen = [op for i, op in enumerate(op_db) if i % stride == 0 or op.name in DELICATE]
    uninitialised = ("empty", "resize", "jiterator")
    return [op for op in chosen if not any(word in op.name for word in uninitialised)]


def outcome(op, sample, device, autocast, inference):
    """The results and the gradients, or the types of the exceptions."""

    def fresh(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.detach().clone().requires_grad_(value.requires_grad and not inference)

    torch.manual_seed(0)
    given = tree_map(fresh, (sample.input, sample.args, sample.kwargs))
    try:
        with torch.inference_mode(inference), torch.autocast(device, torch.bfloat16, autocast):
            results = tree_leaves(op(given[0], *given[1], **given[2]))
    except Exception as error:
        return {type(error).__name__: 0}, None
    results = [t for t in results if isinstance(t, torch.Tensor)]
    inputs = [t for t in tree_leaves(given) if isinstance(t, torch.Tensor) and t.requires_grad]
    losses = [t.abs().sum() for t in results if t.requires_grad and t.layout == torch.strided]
    if device != "cpu":  # many of a GPU's backward kernels do not repeat their own bits
        losses = []
    try:
        gradients = torch.autograd.grad(losses, inputs, allow_unused=True) if losses else None
    except Exception as error:
        gradients = {type(error).__name__: 0}
    return [t.detach() for t in results], gradients


def differs(got, expected, exact):
    try:
        tolerance = {"rtol": 0, "atol": 0} if exact else {}
        torch.testing.assert_close(got, expected, equal_nan=True, **tolerance)
    except (AssertionError, TypeError):
        return True
    return False


@pytest.mark.parametrize(
    ("device", "dtype", "setting"),
    [
        ("cpu", torch.float32, ""),
        ("cpu", torch.float32, "autocast queued"),
        ("cpu", torch.float32, "autocast inference"),
        ("cpu", torch.bfloat16, "autocast emulated"),
        ("cpu", torch.bfloat16, "autocast emulated inference"),
        ("cpu", torch.complex64, "inference"),
        pytest.param("cuda", torch.float32, "autocast", marks=pytest.mark.cuda),
        pytest.param("cuda", torch.float32, "autocast inference", marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_the_same_results_and_no_new_exception(operators, device, dtype, setting, monkeypatch):
    if "queued" in setting:
        pretend_gpu(monkeypatch)
    how = device, "autocast" in setting, "inference" in setting
    changed, compared = set(), 0
    with ampteach.emulate_cuda() if "emulated" in setting else nullcontext():
        for op in (op for op in operators if dtype in op.supported_dtypes(device)):
            with_gradients = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
            samples = list(op.sample_inputs(device, dtype, requires_grad=with_gradients))
            samples = samples[:: max(1, len(samples) // SAMPLES)]
            expected = [outcome(op, sample, *how) for sample in samples]
            with ampteach.watch() as watcher:
                got = [outcome(op, sample, *how) for sample in samples]
            complete(watcher)
            exact = device == "cpu" and not (dtype.is_complex and op.name in ROUNDED_IF_COMPLEX)
            for (results, gradients), wanted in zip(got, expected, strict=True):
                compared += 1
                if differs(results, wanted[0], exact):
                    changed.add(op.name)
                if differs(gradients, wanted[1], op.name not in ROUNDED_GRADIENT):
                    changed.add(f"gradient of {op.name}")
    assert changed == set() and compared > 50


def changed_by_watch(cases, autocast):
    """The names of those whose results or gradients differ. A case is a function and a sample."""
    expected = [outcome(*case, "cpu", autocast, False) for case in cases.values()]
    with ampteach.watch() as watcher:
        got = [outcome(*case, "cpu", autocast, False) for case in cases.values()]
    complete(watcher)
    assert sum(isinstance(results, list) for results, _ in expected) > len(cases) / 2
    return [name for name, *pair in zip(cases, got, expected, strict=True) if differs(*pair, True)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_fast_paths_of_attention_in_eval_mode(dtype):
    layer = torch.nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
    x = torch.randn(4, 6, 16)

    def results():
        with torch.no_grad(), torch.autocast("cpu", dtype):
            return layer(x), *layer.self_attn(x, x, x)

    with ampteach.watch() as watcher:
        got = results()
    complete(watcher)
    torch.testing.assert_close(got, results(), rtol=0, atol=0)


@pytest.mark.parametrize("emulated", [False, True])
def test_modules_and_functions_that_have_no_samples_as_operators(emulated):
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.opinfo.core import SampleInput

    def rand(*shape):
        return torch.rand(shape, requires_grad=True)

    cases = {
        "affine_grid": (F.affine_grid, SampleInput(rand(2, 2, 3), (2, 1, 4, 4), False)),
        "affine_grid 3d": (F.affine_grid, SampleInput(rand(2, 3, 4), (2, 1, 3, 4, 4), False)),
        "conv_tbc": (F.conv_tbc, SampleInput(rand(5, 2, 3), rand(2, 3, 4), rand(4))),
        "gumbel_softmax": (F.gumbel_softmax, SampleInput(rand(4, 4))),
    }
    for info in module_db:
        given = info.module_inputs_func(info, "cpu", torch.float32, True, training=True)[0]
        built, call = given.constructor_input, given.forward_input
        module = info.module_cls(*built.args, **built.kwargs)
        if call and call.args and not isinstance(module, LazyModuleMixin):
            sample = SampleInput(call.args[0], args=call.args[1:], kwargs=call.kwargs)
            cases[info.name] = module, sample
    with ampteach.emulate_cuda() if emulated else nullcontext():
        assert changed_by_watch(cases, autocast=True) == []
