"""The light level: what it costs the device, what it leaves compiled, and when it looks closer."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import loops
from support.watching import complete, kinds, pretend_gpu, watched
from torch import nn

import ampteach
from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core import devices
from ampteach.diagnose.watch.escalation import TRACED_STEPS, Escalation


def healthy_loop(name, device="cpu"):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).to(device)
    model.mask = nn.Buffer(torch.full((4,), -math.inf, device=device))
    dtype = torch.float16 if name == "scaler" else torch.bfloat16
    x = torch.randn(16, 8, device=device, dtype=dtype if name == "half weights" else None)
    optimizer = torch.optim.Adam(model.to(x.dtype).parameters(), 0.02, fused=True)
    scaler = torch.amp.GradScaler(device, 16.0, enabled=name == "scaler")

    def step(i):
        optimizer.zero_grad(set_to_none=False)
        for _ in range(3 if name == "accumulation" else 1):
            with torch.autocast(device, dtype):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return model, optimizer, step


LOOPS = ["scaler", "accumulation", "half weights"]
SETTLED = 5  # steps, by which a buffer of -inf is known as a mask, and accumulation as such


@pytest.mark.parametrize("name", LOOPS)
def test_one_read_a_step_and_never_of_that_step(name, monkeypatch):
    pretend_gpu(monkeypatch)
    model, optimizer, step = healthy_loop(name)
    reads, ages, now = [], {}, 0
    for method in ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "numpy"):
        stock = getattr(torch.Tensor, method)
        monkeypatch.setattr(torch.Tensor, method, lambda t, f=stock: reads.append(now) or f(t))

    class Dated(devices.Transfer):
        def __init__(self, numbers):
            super().__init__(numbers)
            self.sent = now

        def read(self):
            ages[now] = now - self.sent
            return super().read()

    monkeypatch.setattr(devices, "Transfer", Dated)
    with ampteach.watch(model, optimizer, level="light") as watcher:
        for now in range(30):  # the close steps are among them
            step(now)
            assert private.modes() == []
        assert all(reads.count(i) == 1 and ages[i] >= 1 for i in range(SETTLED, 30))
    assert complete(watcher).applied == 30


@pytest.mark.cuda
@pytest.mark.parametrize("name", LOOPS)
def test_a_gpu_is_never_synchronised(name):
    model, optimizer, step = healthy_loop(name, "cuda")
    with ampteach.watch(model, optimizer, level="light") as watcher:
        for i in range(SETTLED):
            step(i)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for i in range(SETTLED, 30):
                step(i)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert complete(watcher).applied == 30


class Broken(nn.Module):
    """Two graphs, with an autocast block across the break."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = self.first(x)
            torch._dynamo.graph_break()
            return self.second(x).float()


def compiled_graphs(what, watching):
    torch.compiler.reset()
    graphs, model = [], Broken()
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", 4.0)

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op != "placeholder"])
        return graph

    def compiled(name, function):
        return torch.compile(function, backend=backend) if what == name else function

    forward, update = compiled("model", model), compiled("update", lambda: scaler.step(optimizer))

    def step(x):
        optimizer.zero_grad()
        scaler.scale(forward(x).sum()).backward()
        update()
        scaler.update()

    step = compiled("step", step)
    for _ in range(2):  # a second watch must not compile anything again
        with ampteach.watch(level="light") if watching else nullcontext() as watcher:
            for _ in range(2):
                step(torch.randn(3, 4))
    return graphs, watcher


@pytest.mark.slow
@pytest.mark.parametrize("what", ["model", "update", "step"])
def test_the_same_compiled_graphs(what):
    expected, _ = compiled_graphs(what, watching=False)
    got, watcher = compiled_graphs(what, watching=True)
    report = complete(watcher)
    assert got == expected != [] and (report.applied, report.attempted) == (2, 2)


@pytest.mark.slow
def test_a_compiled_model_is_traced_after_damage_and_then_compiled_again():
    calls, inner = [], loops.around(lambda h: h.float().mul(1e5).half())

    def backend(graph, inputs):
        return lambda *args: calls.append(1) or graph(*args)

    torch.compiler.reset()
    report = watched(loops.amp(torch.compile(inner, backend=backend)), 16, level="light")
    assert kinds(report)[0] == "overflow" and len(calls) == 16 - TRACED_STEPS


def overflowing(model, large):
    x, y = loops.data()
    h = model(x)
    return F.mse_loss((h * (1e6 if large else 1)).float(), y)


def test_a_buffer_warning_does_not_block_the_closer_look(lateness):
    def loss(model, i):
        if i == 6:
            model(1e4 * torch.randn(32, 8))
        return overflowing(model, i >= 12)

    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    report = watched(loops.amp(model, loss, init_scale=16.0), 20, level="light")
    assert kinds(report) == ["poisoned_buffer", "overflow"]


def test_a_second_fault_is_traced_too(lateness):
    def loss(model, i):
        value = overflowing(model, 3 <= i < 9)
        return (value * 0).log() if i >= 40 else value

    report = watched(loops.amp(loops.mlp(), loss, init_scale=16.0), 48, level="light")
    assert kinds(report) == ["overflow", "singularity"]


@pytest.mark.parametrize("whole", [True, False])
def test_findings_after_a_rollback(whole, level, lateness):
    model = loops.mlp()
    optimizer = torch.optim.Adam(model.parameters())
    with ampteach.watch(model, optimizer, level=level) as watcher:
        for i in range(22):
            if i == 2:
                saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            if i == 9:
                model.load_state_dict(saved[0])
                if whole:
                    optimizer.load_state_dict(saved[1])
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = overflowing(model, i == 15)
            (loss * (math.nan if i == 4 else 1)).backward()
            optimizer.step()
    first, second = complete(watcher).findings
    assert (first.step, first.kind) == (4, "bad_input" if level == "full" else "untraced")
    if whole:
        assert (second.kind, second.step) == ("overflow", 15)
    else:
        assert (second.kind, second.step) == ("optimizer_nan", 9) and "rollback" in second.cause


def test_tracing_takes_an_ever_smaller_share_of_a_run_with_sporadic_damage():
    escalation, traced = Escalation(), 0
    for step in range(20_000):
        if step % 50 == 0:
            escalation.see_damage(step, explained=False)
        traced += escalation.traces(step + 1)
    assert TRACED_STEPS * 10 < traced < 0.02 * 20_000


def test_a_loop_that_updates_its_weights_by_hand_is_traced_after_damage():
    model = loops.mlp()
    with ampteach.watch(model, level="light") as watcher:
        for i in range(8):
            with torch.autocast("cpu", torch.float16):
                overflowing(model, i >= 4).backward()
    assert kinds(complete(watcher)) == ["overflow"]


def test_a_stale_gradient_that_the_light_level_meets_late():
    model, scaler = loops.mlp(), torch.amp.GradScaler("cpu", 2.0**22)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ampteach.watch(level="light") as watcher:
        for _ in range(60):
            scaler.scale(loops.loss_of(model)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert kinds(complete(watcher)) == ["stale_gradient", "scale_collapse"]
