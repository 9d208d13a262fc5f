import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ampteach import emulate_cuda
from ampteach.precision import _torch_private as private
from ampteach.precision import kernels
from ampteach.precision.emulation import is_emulating


def emulating():
    with torch.autocast("cpu", torch.float16):
        return torch.ones(1).half().exp().dtype == torch.float32


def state():
    keys = [private.operators_with_kernel(key) for key in ("CPU", "AutocastCPU")]
    tables = [
        torch._C._dispatch_dump(f"aten::{op}")
        for op in ("mm", "cat", "exp", "convolution", "index_add")
    ]
    return keys, tables, torch.backends.mha.get_fastpath_enabled()


def test_private_torch_interfaces_are_still_there():
    assert "aten::conv2d" in private.operators_with_kernel("AutocastCPU")
    assert private.argument_names(private.operator("aten::softmax.int"))[-1] == "dtype"
    assert hasattr(torch.library.Library, "_destroy")
    with torch.autocast("cpu", torch.float16), private.below_cpu_autocast():
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32


def test_nests_and_leaves_no_trace():
    before = state()
    with emulate_cuda():
        with emulate_cuda():
            assert emulating()
        assert emulating() and is_emulating()
    assert not emulating() and not is_emulating()
    assert state() == before


def test_an_error_inside_restores_torch():
    with pytest.raises(KeyboardInterrupt), emulate_cuda():
        raise KeyboardInterrupt
    assert not emulating()


def test_an_error_while_installing_restores_torch(monkeypatch):
    before = state()
    monkeypatch.setattr(kernels, "WIDENED", ("no_such_operator",))
    with pytest.raises(Exception, match="no_such_operator"), emulate_cuda():
        pass
    assert state() == before


def test_threads_share_one_installation():
    def enter(_):
        with emulate_cuda():
            return emulating()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(enter, range(40)))
    assert not emulating()


def test_prints_no_warning():
    code = "import ampteach\nwith ampteach.emulate_cuda(): pass"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_only_cpu_tensors_are_affected(device):
    x = torch.randn(16, 16, device=device)
    with torch.autocast(device, torch.float16):
        stock = (x @ x).softmax(0)
        with emulate_cuda():
            emulated = (x @ x).softmax(0)
    assert emulated.dtype == torch.float32
    assert torch.equal(emulated, stock.float()) == (device == "cuda")
