"""What a finding says about numbers is true, and the code that it advises works."""

import math
import re

import pytest
import torch
from support import faults
from support.watching import watched

import ampteach
from ampteach.diagnose.experiment.rerun.causes import smallest_change

HALF = [torch.float16, torch.bfloat16]


def stated_limits(sentence):
    """The least and the most of a value that can be rounded away, and the absolute floor."""
    least, most = re.search(r"between 1/(\d+) and 1/(\d+)", sentence).groups()
    floor = re.search(r"at least (\S+)\.", sentence)
    return 1 / int(least), 1 / int(most), float(floor[1]) if floor else 0.0


@pytest.mark.parametrize("dtype", HALF)
@pytest.mark.parametrize("direction", [-1, 1])
def test_the_stated_threshold_holds_for_every_weight(dtype, direction):
    least, most, floor = stated_limits(smallest_change(dtype, "weight"))
    weights = torch.arange(1, 2**15, dtype=torch.int16).view(dtype).double()
    weights = weights[(weights > 1e-30) & (weights < torch.finfo(dtype).max)]

    def moves(share, margin):
        change = margin * (share * weights).clamp(min=floor)
        return (weights + direction * change).to(dtype) != weights

    assert not moves(least, 0.99).any() and moves(most, 1.01).all()
    # Neither limit could be tighter.
    assert moves(least, 1.02).any() and not moves(most, 0.98).all()


def test_a_stuck_weight_is_told_that_threshold():
    model = torch.nn.Linear(16, 16, bias=False).bfloat16()
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with ampteach.watch(model, optimizer) as watcher:
        for _ in range(12):
            optimizer.zero_grad()
            model(torch.ones(16).bfloat16()).sum().backward()
            optimizer.step()
    (finding,) = watcher.report().findings
    least, most, _ = stated_limits(finding.cause)
    assert finding.kind == "swallowed_update" and least < 0.0025 < most


@pytest.mark.parametrize("dtype", [torch.float32, *HALF])
@pytest.mark.parametrize("kind", ["masked_row", "lost_constant"])
def test_the_advice_for_a_fully_masked_row_works(kind, dtype):
    loop = next(loop for loop in faults.FAULTY.values() if loop.kind == kind)
    with ampteach.emulate_cuda():
        fix = watched(loop.build(False), loop.steps).findings[0].fix

    # Logits below -16 are those at which finfo.min, added as a mask, overflows fp16.
    scores = (torch.arange(16.0).view(4, 4) - 40).to(dtype).requires_grad_()
    masked = ~(torch.ones(4, 4, dtype=torch.bool).tril() & torch.tensor([False, True, True, True]))
    names = {"torch": torch, "scores": scores, "masked": masked}
    exec(fix, names)
    weights = names["weights"]
    (weights * torch.arange(4)).sum().backward()

    assert not weights[0].any() and scores.grad.isfinite().all()
    assert torch.equal(weights[1:], scores.masked_fill(masked, -math.inf).softmax(-1)[1:])


def test_the_island_that_is_advised_for_a_member_of_a_module_list_works():
    source = "def forward(self, x):\n    return self.norm(self.layers[0](x))"
    exec(compile(source, "site-packages/library.py", "exec"), names := {})
    model = type("FromALibrary", (torch.nn.Module,), {"forward": names["forward"]})()
    model.layers, model.norm = torch.nn.ModuleList([torch.nn.Linear(8, 8)]), torch.nn.LayerNorm(8)
    model.layers[0].weight.data *= 5000

    def findings():
        with ampteach.watch(model) as watcher, torch.no_grad():
            model(100 * torch.randn(4, 8).half())
        return watcher.report().findings

    model.half()
    (finding,) = findings()
    exec(finding.fix, {"ampteach": ampteach, "model": model})
    assert "fp32_island" in finding.fix and findings() == []
