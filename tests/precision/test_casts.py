"""The emulated rules against CUDA's, for every operator that has a rule on either device."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision  # noqa: F401  (registers its operators)
from support.oracle import cuda_autocast, fake_mode, needs_oracle
from support.probes import PROBES, arguments
from torch import nn

from ampteach import emulate_cuda
from ampteach.precision import _torch_private as private
from ampteach.precision import fft
from ampteach.precision.cuda_rules import CUDA_RULES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ON_CUDA = private.operators_with_kernel("AutocastCUDA")
RULED = ON_CUDA | private.operators_with_kernel("AutocastCPU")
HALVES = [torch.float16, torch.bfloat16]

_UNCHECKED = {
    "exists only on CUDA": """_cudnn_rnn cudnn_convolution cudnn_convolution_transpose
        _thnn_fused_gru_cell _thnn_fused_lstm_cell _scaled_dot_product_flash_attention""",
    "a kernel behind a public operator, which CUDA's autocast never reaches": """mkldnn_rnn_layer
        _grid_sampler_2d_cpu_fallback _native_multi_head_attention""",
    "its fake kernel needs a driver": """ctc_loss.IntList ctc_loss.Tensor geqrf gru_cell lstm_cell
        fake_quantize_per_tensor_affine""",
    "the shape of its result depends on the data": "linalg_lstsq torchvision::nms",
    "takes named tensors, which fake tensors do not support": """cumprod.dimname cumsum.dimname
        log_softmax.Dimname softmax.Dimname prod.dim_Dimname sum.dim_DimnameList
        norm.names_ScalarOpt_dim index_copy.dimname""",
}
UNCHECKED = {
    name if "::" in name else f"aten::{name}": reason
    for reason, names in _UNCHECKED.items()
    for name in names.split()
}
# No rule on CUDA, and a CPU kernel that refuses 16 bits. Fake kernels refuse nothing.
NO_HALF_KERNEL = re.compile(
    r"linalg_|cholesky|inverse|svd|lu_|qr|triangular|polar|margin_loss_forward"
)


def dtypes(name, first, rest, device):
    try:
        result = private.operator(name)(*arguments(name, first, rest, device))
    except (RuntimeError, NotImplementedError, AssertionError):
        return "refused"
    return [part.dtype for part in (result if isinstance(result, tuple | list) else [result])]


def input_dtypes(name, half):
    uniform = [(torch.float32, torch.float32), (half, half)]
    return uniform + [(half, torch.float32), (torch.float32, half)] * (name in ON_CUDA)


def test_every_rule_of_this_torch_is_in_the_table():
    assert ON_CUDA - CUDA_RULES.keys() == set()


def test_every_ruled_operator_is_probed_or_listed():
    assert RULED - PROBES.keys() - UNCHECKED.keys() == set()


def test_the_docs_list_what_cannot_be_checked():
    page = (Path(__file__).parents[2] / "docs/emulation.md").read_text(encoding="utf-8")
    packets = {name.partition("::")[2].partition(".")[0] for name in UNCHECKED}
    assert [name for name in packets if f"`{name}`" not in page] == []


@needs_oracle
@pytest.mark.parametrize("name", sorted(RULED - UNCHECKED.keys()))
def test_rule_matches_the_oracle(name):
    for half in HALVES:
        for first, rest in input_dtypes(name, half):
            with fake_mode(), cuda_autocast(half):
                expected = dtypes(name, first, rest, "cuda")
            if first == rest == torch.float32 and name != "aten::binary_cross_entropy":
                assert expected != "refused", "the probe is not a valid call"
            with emulate_cuda(), torch.autocast("cpu", half):
                if name not in ON_CUDA and NO_HALF_KERNEL.search(name):
                    with fake_mode():
                        got = dtypes(name, first, rest, "cpu")
                else:
                    got = dtypes(name, first, rest, "cpu")
            if name == "aten::trace" or (name in fft.NAMES and first == torch.bfloat16):
                continue  # only a real kernel shows what CUDA does: see test_against_h100
            assert got == expected, f"autocast to {half}, inputs {first} and {rest}"


@needs_oracle
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU nothing is redirected")
def test_autocast_to_fp32_matches_the_oracle():
    names = sorted(ON_CUDA - UNCHECKED.keys())
    calls = [(name, *pair) for name in names for pair in input_dtypes(name, torch.float16)]
    with fake_mode(), cuda_autocast(torch.float32):
        expected = {call: dtypes(*call, "cuda") for call in calls}
    with emulate_cuda(redirect=True), torch.autocast("cuda", torch.float32):
        assert {call: dtypes(*call, "cuda") for call in calls} == expected


@pytest.mark.cuda
@pytest.mark.parametrize("name", sorted(ON_CUDA & PROBES.keys()))
def test_rule_matches_a_real_gpu(name):
    for first, rest in input_dtypes(name, torch.float16):
        with torch.autocast("cuda", torch.float16):
            expected = dtypes(name, first, rest, "cuda")
        with emulate_cuda(), torch.autocast("cpu", torch.float16):
            assert dtypes(name, first, rest, "cpu") == expected, f"inputs {first} and {rest}"


@pytest.fixture
def fp16():
    with emulate_cuda(), torch.autocast("cpu", torch.float16):
        yield


def test_exp_and_sum_do_not_overflow(fp16):
    x = torch.full((10_000,), 12.0, dtype=torch.float16)
    assert x.exp()[0].item() == pytest.approx(162754.79)
    assert x.sum().item() == 120_000


def test_a_named_dtype_integers_and_fp64_are_left_alone(fp16):
    x = torch.ones(4, dtype=torch.float16)
    assert x.sum(dtype=torch.float16).dtype == torch.float16
    assert x.softmax(0, torch.float16).dtype == torch.float16
    assert x.long().sum().dtype == torch.int64
    assert x.double().exp().dtype == torch.float64


def test_binary_cross_entropy_is_refused(fp16):
    with pytest.raises(RuntimeError, match="with_logits"):
        F.binary_cross_entropy(torch.rand(3), torch.rand(3))


def test_cross_entropy_takes_its_log_softmax_in_fp16(fp16):
    logits = torch.tensor([[60000.0, -60000.0]], dtype=torch.float16)
    assert F.cross_entropy(logits, torch.tensor([1])).isinf()


def test_the_weight_cache_survives(fp16):
    layer, x = nn.Linear(2, 2), torch.ones(1, 2)
    before = layer(x)
    layer.weight.data += 1
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell])
def test_recurrent_layers_run_in_the_low_precision(kind, half):
    layer, x = kind(4, 4), torch.randn(3, 4)

    def output():
        result = layer(x)
        return result[0] if isinstance(result, tuple) else result

    with emulate_cuda():
        with torch.autocast("cpu", half):
            got = output()
        got.sum().backward()
    assert got.dtype == (half if isinstance(layer, nn.RNNCellBase) else torch.float16)
    torch.testing.assert_close(got.float(), output(), atol=0.03, rtol=0)
    assert all(p.grad.dtype == torch.float32 for p in layer.parameters())


def test_attention_in_eval_mode_follows_the_rules(fp16):
    layer, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)
    with torch.no_grad():
        assert layer(x, x, x, need_weights=False)[0].dtype == torch.float16
