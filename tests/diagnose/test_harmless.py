import copy
import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from support import faults, loops
from support.watching import pretend_gpu
from torch import nn
from torch.optim import optimizer as optimizer_module
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

import ampteach
from ampteach.diagnose.core import _torch_private as private


class Everything(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.conv = nn.Sequential(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.ReLU(inplace=True))
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.rnn = nn.GRU(8, 8, batch_first=True)

    def forward(self, x):
        x = self.conv(x["data"][0].mT).mT
        x = self.rnn(checkpoint(self.block, x, use_reentrant=self.reentrant))[0].float()
        nothing = x[torch.zeros(4, dtype=torch.bool)].sum() + x.argmax().float() * 0
        ragged = torch.nested.as_nested_tensor([x[0], x[1, :2]], layout=torch.jagged)
        spectrum = torch.fft.rfft(x).abs().mean()
        return x.square().mean() + nothing + ragged.sin().values().mean() + spectrum


def outcome(build, steps, watching):
    torch.manual_seed(0)
    model, optimizer, step = build()
    with ampteach.emulate_cuda():
        if watching:
            with ampteach.watch(model, optimizer, level=watching) as watcher:
                results = [step(i) for i in range(steps)]
            assert "Error" not in str(watcher.report())
        else:
            results = [step(i) for i in range(steps)]
    return [r for r in results if r is not None], model.state_dict(), torch.get_rng_state()


def everything(reentrant, **options):
    model, losses = Everything(reentrant), []

    def loss(model, i):
        losses.append(model({"data": [torch.randn(4, 5, 8)]}))
        return losses[-1]

    _, optimizer, step = loops.amp(
        model, loss, optimizer=torch.optim.AdamW(model.parameters(), **options)
    )
    return model, optimizer, lambda i: step(i) or losses[-1].item()


def sparse():
    model = nn.Embedding(10, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    return loops.amp(model, lambda m, i: m(torch.randint(10, (5,))).sum(), optimizer=optimizer)


def gradient_penalty():
    def loss(model, i):
        x = torch.randn(4, 8, requires_grad=True)
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].norm()

    return loops.amp(loops.mlp(), loss, torch.bfloat16)


BUILDS = {
    "reentrant checkpoint, fused": lambda: everything(True, fused=True),
    "checkpoint, foreach": lambda: everything(False, foreach=True),
    "sparse": sparse,
    "gradient penalty": gradient_penalty,
    "accumulation": faults.HEALTHY["gan_with_accumulation"].build,
    "overflow": lambda: faults.FAULTY["gram_matrix"].build(False),
    "attention": faults.HEALTHY["fused_attention_with_a_mask_and_skips"].build,
}


@pytest.mark.parametrize("level", ["full", "light", "queued"])
@pytest.mark.parametrize("name", BUILDS)
def test_bit_identical(name, level, monkeypatch):
    if level == "queued":
        pretend_gpu(monkeypatch)
    expected = outcome(BUILDS[name], 12, None)
    got = outcome(BUILDS[name], 12, level.replace("queued", "full"))
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def traces():
    return (
        *(torch.autograd.backward, dict(vars(torch.amp.GradScaler)), dict(vars(torch.autocast))),
        len(optimizer_module._global_optimizer_pre_hooks),
        len(optimizer_module._global_optimizer_post_hooks),
        *(nn.Module.__call__, torch.compile),
        _get_current_dispatch_mode(),
        torch._dynamo.eval_frame._stance.stance,
    )


@pytest.mark.parametrize("where", ["forward", "optimizer"])
def test_an_interrupt_leaves_no_trace_and_keeps_the_report(where):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, optimizer, step = faults.FAULTY["every_label_ignored"].build(False)
    before = traces()
    with pytest.raises(KeyboardInterrupt), ampteach.watch() as watcher:
        for i in range(6):
            step(i)
        (model.register_forward_hook if where == "forward" else optimizer.register_step_pre_hook)(
            interrupt
        )
        step(6)
    assert traces() == before
    report = watcher.report()
    assert (report.findings[0].kind, report.ended_by) == ("empty_mean", "KeyboardInterrupt")


@pytest.mark.parametrize("name", ["every_label_ignored", "distance_to_itself"])
@pytest.mark.slow
def test_memory_does_not_grow(name):
    def objects():
        gc.collect()
        return len(gc.get_objects())

    model, optimizer, step = faults.FAULTY[name].build(False)
    with ampteach.watch(model, optimizer):
        for i in range(40):
            step(i)
        before = objects()
        for i in range(40, 240):
            step(i)
        assert objects() < before + 50


@pytest.mark.parametrize("autocast", [False, True])
def test_autograd_has_no_gradient_to_copy(device, autocast):
    """It copies a weight's gradient if the tracer holds on to that."""
    layers = nn.Embedding(5, 4), nn.Conv1d(4, 4, 1, bias=False), nn.LayerNorm(4), nn.Linear(4, 2)
    model, computed = nn.Sequential(*layers).to(device), {}
    for name, weight in model.named_parameters():
        weight.register_hook(lambda grad, name=name: computed.update({name: grad.data_ptr()}))
    with ampteach.watch(model):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(torch.randint(5, (3, 4), device=device)).float().square().mean()
        loss.backward()
    assert computed == {name: weight.grad.data_ptr() for name, weight in model.named_parameters()}


def test_the_queue_waits_for_the_device_far_less_than_once_an_operator(monkeypatch):
    pretend_gpu(monkeypatch)
    model, waits = nn.Sequential(*(nn.Linear(8, 8) for _ in range(50))), []
    for name in ("item", "tolist"):
        stock = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, stock=stock: waits.append(1) or stock(t))
    with ampteach.watch(model, optimizer := torch.optim.SGD(model.parameters())):
        model(torch.randn(2, 8)).sum().backward()
        optimizer.step()
    assert 0 < len(waits) < 15


@pytest.mark.parametrize("level", ["full", "light"])
def test_a_compiled_model(level):
    model = torch.compile(loops.mlp(), backend="aot_eager", fullgraph=True)
    twin = copy.deepcopy(model)
    with ampteach.watch(model, optimizer := torch.optim.SGD(model.parameters()), level=level) as w:
        F.mse_loss(output := model(x := torch.randn(4, 8)), torch.ones(4, 1)).backward()
        optimizer.step()
    assert torch.equal(output, twin(x)) and w.report().applied == 1
    assert ("run eagerly" in str(w.report())) == (level == "full")


def test_private_torch_interfaces_are_still_there():
    x, seen = torch.ones(1, requires_grad=True), []
    number = private.next_node_number()
    y = x * 2
    y.grad_fn.register_prehook(lambda _: seen.append((private.current_node(), sys._getframe(1))))
    y.backward()
    assert private.node_number(seen[0][0]) == number and seen[0][1].f_code is private.ENGINE_CALL
    assert private.signature(torch.ops.aten.add_.Tensor)[0] == ("self", True, False)
    with torch.autocast("cpu"):
        assert private.autocast_depth() == 1
