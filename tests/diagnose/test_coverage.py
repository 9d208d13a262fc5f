"""A report says "No finding" only of 16-bit arithmetic that it has watched."""

import pytest
import torch
from support import loops

import ampteach

pytestmark = pytest.mark.parametrize("level", ["full", "light"])


def headline(watcher):
    report = watcher.report()
    assert report.findings == []
    assert ("No finding" in str(report)) == ("No finding" in report._repr_html_())
    return str(report).splitlines()[0]


def train(level, device_type="cpu", weights=torch.float32, **autocast):
    model = loops.mlp().to(weights)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ampteach.watch(model, optimizer, level=level) as watcher:
        with torch.autocast(device_type, **autocast):
            loss = model(torch.randn(4, 8, dtype=weights)).float().square().mean()
        loss.backward()
        optimizer.step()
    return headline(watcher)


def test_a_block_that_only_builds_a_model(level):
    with ampteach.watch(level=level) as watcher:
        torch.optim.Adam(loops.mlp().half().parameters())
    assert headline(watcher).startswith("Nothing was watched")


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_a_cuda_loop_without_a_gpu(level, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    first = train(level, "cuda")
    assert first.startswith("No 16-bit arithmetic was watched") and "emulate_cuda" in first
    assert "1 of 1 updates" in first


def test_autocast_that_is_switched_off(level):
    first = train(level, enabled=False)
    assert first.startswith("No 16-bit arithmetic was watched") and "Switch torch.autocast" in first


def test_a_cast_for_a_checkpoint_is_no_arithmetic(level):
    model, optimizer, _ = loops.amp(loops.mlp(), dtype=torch.bfloat16)
    with ampteach.watch(model, optimizer, level=level) as watcher:
        loops.mse(model, 0).backward()
        optimizer.step()
        model.half().state_dict()
    assert headline(watcher).startswith("No 16-bit arithmetic was watched")


def test_autocast_and_16_bit_weights_both_count(level):
    assert train(level).startswith("No finding")
    assert train(level, weights=torch.bfloat16, enabled=False).startswith("No finding")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is nothing to redirect")
@pytest.mark.parametrize("named", ["cpu", "cuda"])
def test_autocast_counts_only_for_the_emulated_device_that_the_model_is_on(named, level):
    with ampteach.emulate_cuda(redirect=True), ampteach.watch(level=level) as watcher:
        model = torch.nn.Linear(4, 4).cuda()
        with torch.autocast(named, torch.bfloat16):
            model(torch.ones(4, device="cuda"))
    assert str(watcher.report()).startswith("No finding" if named == "cuda" else "No 16-bit")
