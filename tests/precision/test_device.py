import re
import subprocess
import sys

import pytest
import torch

from ampteach.precision import device


@pytest.mark.parametrize(("available", "expected"), [(True, "cuda"), (False, "cpu")])
def test_cuda_is_used_when_present(monkeypatch, available, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    assert device.choose_device().type == expected


@pytest.mark.parametrize(
    ("wanted", "message"),
    [("cuda", "needs a GPU"), ("cdua", 'did you mean "cuda"'), ("mps", "cpu, cuda"), (3, "device")],
)
def test_a_device_that_is_not_there(monkeypatch, wanted, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=message):
        device.choose_device(wanted)


PYPI = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"


def pretend_gpu(monkeypatch, capability, targets):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", targets.split)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "Some GPU")


@pytest.mark.parametrize(
    ("capability", "targets"),
    [
        ((7, 5), PYPI),
        ((8, 9), PYPI),  # an RTX 4090 runs sm_86's binaries
        ((12, 1), PYPI),
        ((12, 0), "sm_80 sm_90 compute_90"),
        ((9, 0), "sm_90a"),
        ((10, 3), "sm_100f"),
        ((7, 0), ""),
        ((9, 4), "gfx90a gfx942"),
    ],
)
def test_a_gpu_with_kernels_is_chosen(monkeypatch, capability, targets):
    pretend_gpu(monkeypatch, capability, targets)
    assert device.choose_device().type == device.choose_device("cuda:0").type == "cuda"
    assert "not used" not in device.describe(torch.device("cpu"))


@pytest.mark.parametrize(
    ("capability", "targets"),
    [
        ((7, 0), PYPI),  # a V100
        ((6, 1), f"{PYPI} compute_120"),
        ((12, 0), "sm_80 sm_86 sm_90"),
        ((8, 0), "sm_86 compute_86"),
        ((10, 0), "sm_90a compute_90a"),
        ((12, 0), "compute_100f"),
    ],
)
def test_a_gpu_without_kernels_is_not_chosen_and_the_reason_is_given(
    monkeypatch, capability, targets
):
    pretend_gpu(monkeypatch, capability, targets)
    reason = "no kernels for the Some GPU (compute capability {}.{};".format(*capability)
    with pytest.warns(UserWarning, match=re.escape(reason)):
        chosen = device.choose_device()
    assert chosen.type == "cpu" and reason in device.describe(chosen)
    with pytest.raises(ValueError, match=re.escape(reason)):
        device.choose_device("cuda")


def test_says_where_it_runs(monkeypatch):
    assert "the CPU" in device.describe(torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Old GPU")
    monkeypatch.setattr(device, "has_bf16", lambda _: False)
    line = device.describe(torch.device("cuda"))
    assert "a GPU (Old GPU)" in line and "no bf16" in line


def test_tf32_is_turned_off_and_restored():
    before = torch.backends.cudnn.allow_tf32
    with device.turn_off_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.allow_tf32 == before


SET_UPS = [
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "b.cuda.matmul.allow_tf32 = True; b.cudnn.allow_tf32 = False",
    "b.cuda.matmul.fp32_precision = 'tf32'",
    "b.fp32_precision = 'tf32'",
]
SWITCHES = """
import torch
from ampteach.precision.device import turn_off_tf32
b = torch.backends
def state():
    return [x.fp32_precision for x in (b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul)]
{set_up}
before = state()
with turn_off_tf32():
    assert state()[:3] == ["ieee"] * 3
    if "fp32_precision" not in {set_up!r}:  # mixing the two kinds is the caller's own affair
        assert not b.cudnn.allow_tf32 and not b.cuda.matmul.allow_tf32
        assert torch.get_float32_matmul_precision() == "highest"
assert state() == before, (state(), before)
"""


@pytest.mark.slow
@pytest.mark.parametrize("set_up", SET_UPS)
def test_every_tf32_switch_is_off_readable_and_restored(set_up):
    subprocess.run([sys.executable, "-c", SWITCHES.format(set_up=set_up)], check=True)


def test_code_that_reads_the_older_switches_still_works():
    with device.turn_off_tf32():
        with torch.backends.cudnn.flags(enabled=False):  # as transformers' CTC loss does
            assert not torch.backends.cudnn.enabled
        layer, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
        assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))
        assert not torch.backends.cudnn.allow_tf32
