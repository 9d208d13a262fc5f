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
