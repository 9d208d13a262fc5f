"""Whether an update depends on the loss scale, judged against a run at another scale."""

import copy
import math
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.faults.parts import gap, mlp, regression
from support.watching import complete, kinds
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, get_total_norm

import ampteach
from ampteach.diagnose.causes.scaler import powers

CLIPPED = "clipped_before_unscale"
SETTINGS = SimpleNamespace(bound=0.3, decay=0.5, count=8192.0)  # no literal in the calling line


def train(
    edit=None,
    scale=1024.0,
    steps=8,
    level=None,
    before=None,
    finish=None,
    wrap=lambda model: model,
    make=torch.amp.GradScaler,
):
    """In fp32, where a power of two as the scale changes nothing in a sound loop."""
    torch.manual_seed(0)
    model = wrap(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    loop = SimpleNamespace(model=model, weights=list(model.parameters()), optimizer=optimizer)
    loop.scaler, loop.notes = make("cpu", scale), {}

    def run():
        for loop.i in range(steps):
            optimizer.zero_grad()
            loop.loss = before(loop) if before else regression(model)
            loop.scaler.scale(loop.loss).backward()
            loop.gradients = [weight.grad for weight in loop.weights]
            if edit:
                edit(loop)
            if finish:
                finish(loop)
            else:
                loop.scaler.step(optimizer)
                loop.scaler.update()

    if level is None:
        run()
        return loop.weights
    with ampteach.watch(level=level) as watcher:
        run()
    return complete(watcher)


def each(change):
    def edit(loop):
        for weight in loop.weights:
            change(weight, loop)

    return edit


def replacing(new):
    return each(lambda weight, loop: setattr(weight, "grad", new(weight.grad, weight, loop)))


def clip_through_floats(loop, bound=0.3):
    norm = math.hypot(*(gradient.norm().item() for gradient in loop.gradients))
    for gradient in loop.gradients:
        gradient.mul_(min(1, bound / norm))


def clip_with_a_branch(loop):
    if (norm := get_total_norm(loop.gradients)) > 0.3:
        torch._foreach_mul_(loop.gradients, 0.3 / norm)


def unscale_then(edit):
    return lambda loop: (loop.scaler.unscale_(loop.optimizer), edit(loop))


def adaptive(gradient, weight, loop):
    most, norm = 0.01 * weight.detach().norm().clamp(min=1e-3), gradient.norm()
    return torch.where(norm < most, gradient, gradient * (most / norm.clamp(min=1e-6)))


def running_mean(weight, loop):
    mean = loop.notes[weight] = 0.9 * loop.notes.get(weight, weight.grad.clone()) + weight.grad / 10
    weight.grad += mean


def kept_in_an_attribute(loop):
    loop.bound = SETTINGS.bound * loop.scaler.get_scale()
    clip_grad_norm_(loop.weights, loop.bound)


def log_then_clip(loop):
    scale = loop.scaler.get_scale()
    assert f"{scale:.0f}" and scale > 0
    clip_grad_norm_(loop.weights, SETTINGS.bound)


def clip_then_keep_the_scale(loop):
    clip_grad_norm_(loop.weights, SETTINGS.bound)
    loop.notes[loop.i] = loop.scaler.get_scale()


def another_pass(loop):
    loop.scaler.scale(regression(loop.model)).backward()


EDITS = {  # of scaled gradients, each with its kind
    "norm to 128": (lambda s: clip_grad_norm_(s.weights, 128), CLIPPED),
    "norm to an odd number": (lambda s: clip_grad_norm_(s.weights, 123.4567), CLIPPED),
    "norm, foreach": (lambda s: clip_grad_norm_(s.weights, 1.0, foreach=True), CLIPPED),
    "largest entry": (lambda s: clip_grad_norm_(s.weights, 1.0, math.inf), CLIPPED),
    "norm to a setting": (lambda s: clip_grad_norm_(s.weights, SETTINGS.bound), CLIPPED),
    "a logged scale": (log_then_clip, CLIPPED),
    "a stored scale": (clip_then_keep_the_scale, CLIPPED),
    "values": (lambda s: clip_grad_value_(s.weights, SETTINGS.bound), CLIPPED),
    "values of .data": (each(lambda w, s: w.grad.data.clamp_(-37, 37)), CLIPPED),
    "through floats": (clip_through_floats, CLIPPED),
    "with a branch": (clip_with_a_branch, CLIPPED),
    "adaptive": (replacing(adaptive), CLIPPED),
    "normalised": (replacing(lambda g, w, s: g / (g.norm() + 1e-8)), CLIPPED),
    "sign": (replacing(lambda g, w, s: g.sign()), CLIPPED),
    "count, then norm": (
        lambda s: (torch._foreach_div_(s.gradients, 7), clip_grad_norm_(s.weights, 1.0)),
        CLIPPED,
    ),
    "decay": (each(lambda w, s: w.grad.add_(w.data, alpha=SETTINGS.decay)), "lost_scale"),
    "lasso": (each(lambda w, s: w.grad.add_(0.1 * w.data.sign())), "lost_scale"),
    "noise": (each(lambda w, s: w.grad.add_(0.1 * torch.randn_like(w))), "lost_scale"),
    "divided": (each(lambda w, s: w.grad.mul_(1 / s.scaler.get_scale())), "unscaled_twice"),
    "divided later": (
        unscale_then(each(lambda w, s: w.grad.div_(s.scaler.get_scale()))),
        "unscaled_twice",
    ),
    "multiplied": (each(lambda w, s: w.grad.copy_(s.scaler.scale(w.grad))), "kept_scale"),
    "a pass after unscaling": (unscale_then(another_pass), "never_unscaled"),
    "tokens": (each(lambda w, s: w.grad.div_(8192)), None),
    "as many tokens as the scale": (each(lambda w, s: w.grad.div_(1024)), None),
    "tokens as a float": (each(lambda w, s: w.grad.div_(SETTINGS.count)), None),
    "tokens as a tensor": (each(lambda w, s: w.grad.div_(torch.ones(1024).bool().sum())), None),
    "a changing factor": (each(lambda w, s: w.grad.mul_(0.013 / (1 + s.i))), None),
    "rows zeroed": (each(lambda w, s: w.grad[1:].zero_()), None),
    "a mask": (each(lambda w, s: w.grad.masked_fill_(torch.rand_like(w) < 0.99, 0)), None),
    "where": (replacing(lambda g, w, s: torch.where(w > 0.3, g, torch.zeros_like(g))), None),
    "centred": (replacing(lambda g, w, s: g - g.mean()), None),
    "norm only measured": (lambda s: clip_grad_norm_(s.weights, 1e9), None),
    "scaled bound": (lambda s: clip_grad_norm_(s.weights, 0.0125 * s.scaler.get_scale()), None),
    "the scale as bound": (lambda s: clip_grad_value_(s.weights, s.scaler.get_scale()), None),
    "a whole number as bound": (
        lambda s: clip_grad_value_(s.weights, int(s.scaler.get_scale() / 4)),
        None,
    ),
    "bound in an attribute": (kept_in_an_attribute, None),
    "bound from the state": (
        lambda s: clip_grad_norm_(s.weights, 0.3 * s.scaler.state_dict()["scale"]),
        None,
    ),
    "bound from scale()": (
        lambda s: clip_grad_norm_(s.weights, s.scaler.scale(torch.tensor(0.3)).item()),
        None,
    ),
    "scaled bound, floats": (lambda s: clip_through_floats(s, 0.3 * s.scaler.get_scale()), None),
    "bound from the gradient": (each(lambda w, s: w.grad.clamp_(max=w.grad.mean().item())), None),
    "bound through numpy": (
        each(lambda w, s: w.grad.clamp_(max=float(w.grad.numpy().mean()))),
        None,
    ),
    "relative noise": (
        each(lambda w, s: w.grad.add_(w.grad.norm() * torch.randn_like(w) / 99)),
        None,
    ),
    "scaled decay": (
        each(lambda w, s: w.grad.add_(w.data * (SETTINGS.decay * s.scaler.get_scale()))),
        None,
    ),
    "decay by scale()": (each(lambda w, s: w.grad.add_(s.scaler.scale(0.5 * w.data))), None),
    "a running mean": (each(running_mean), None),
    "clipped after unscaling": (unscale_then(lambda s: clip_grad_norm_(s.weights, 0.1)), None),
    "a plain pass after unscaling": (unscale_then(lambda s: regression(s.model).backward()), None),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_finding_if_and_only_if_another_scale_gives_other_weights(name):
    edit, kind = EDITS[name]
    depends = gap(train(edit), train(edit, scale=4.0)) > 1e-4
    assert depends == (kind is not None)
    report = train(edit, level="full", steps=8 if kind else 27)  # step 25 is followed again
    assert kinds(report)[:1] == ([kind] if kind else []), report
    assert all(finding.file == __file__ for finding in report.findings)


@pytest.mark.parametrize(
    "name", ["norm to 128", "a logged scale", "through floats", "divided", "a mask", "scaled bound"]
)
def test_the_light_level_looks_closer(name, lateness):
    edit, kind = EDITS[name]
    assert kinds(train(edit, level="light", steps=14)) == ([kind] if kind else [])


def test_the_light_level_looks_only_once_and_not_at_a_count():
    def traced(edit):
        steps = []
        spy = lambda loop: (edit(loop), steps.append(torch._C._len_torch_dispatch_stack()))  # noqa: E731
        train(spy, level="light", steps=80)
        return sum(steps)

    assert traced(EDITS["tokens"][0]) == 0 and traced(EDITS["a mask"][0]) == 10


def plain(loop):
    loop.optimizer.step()


def by_hand(loop):
    torch._foreach_div_(loop.gradients, loop.scaler.get_scale())


@pytest.mark.parametrize("scale", [64.0, 65536.0, 2.0**100])
def test_scaled_gradients_are_named_also_when_they_wreck_the_run(scale, level, lateness):
    report = train(scale=scale, level=level, finish=plain)
    first = report.findings[0]
    assert (first.kind, first.step, first.source) == ("never_unscaled", 0, "loop.optimizer.step()")
    assert not {"divergence", "overflow", "untraced", "plain_step"} & set(kinds(report)), report


@pytest.mark.parametrize("name", ["norm to 128", "rows zeroed", "centred"])
def test_an_edit_does_not_hide_that_they_are_never_unscaled(name):
    assert kinds(train(EDITS[name][0], level="full", finish=plain))[0] == "never_unscaled"


@pytest.mark.parametrize(
    "unscale",
    [
        by_hand,
        lambda loop: torch._foreach_div_(loop.gradients, 1024 * 4),
        lambda loop: (loop.scaler.unscale_(loop.optimizer), loop.scaler.update()),
    ],
)
def test_a_plain_step_after_unscaling_is_sound(unscale, level):
    assert kinds(train(unscale, level=level, finish=plain)) == []


def test_an_optimizer_that_has_no_part_in_the_scaled_loss(level):
    other = mlp()
    optimizer = torch.optim.SGD(other.parameters(), 0.01)

    def before(loop):
        optimizer.zero_grad()
        regression(other).backward()
        return regression(loop.model)

    assert kinds(train(lambda loop: optimizer.step(), level=level, before=before)) == []


def test_a_fault_on_a_step_that_is_not_sampled():
    def lazy_penalty(loop):
        x = torch.randn(32, 8, requires_grad=True)
        output = loop.model(x)
        if loop.i != 9:
            return output.square().mean()
        (slope,) = torch.autograd.grad(loop.scaler.scale(output.sum()), x, create_graph=True)
        return output.square().mean() + 1e-6 * slope.square().mean()

    (finding,) = train(level="full", before=lazy_penalty, steps=12).findings
    assert (finding.kind, finding.step) == ("kept_scale", 9)


def hooked(hook):
    def before(loop):
        x = torch.randn(32, 8)
        hidden = loop.model[:2](x)
        hidden.register_hook(lambda gradient: hook(gradient, loop.scaler))
        return F.mse_loss(loop.model[2](hidden), x[:, :1])

    return before


@pytest.mark.parametrize(
    ("hook", "kind"),
    [
        (lambda g, scaler: g.clamp(-0.01, 0.01), CLIPPED),
        (lambda g, scaler: g / g.norm(), CLIPPED),
        (lambda g, scaler: g + 0.01 * torch.randn_like(g), "lost_scale"),
        (lambda g, scaler: g.clamp(max=0.01 * scaler.get_scale()), None),
        (lambda g, scaler: (g / scaler.get_scale()).clamp(max=0.01) * scaler.get_scale(), None),
        (lambda g, scaler: -0.1 * g.nan_to_num(), None),
        (lambda g, scaler: (g / g.abs().max() * 127).round() * g.abs().max() / 127, None),
        (lambda g, scaler: [g.clamp(-0.01, 0.01).norm().item(), None][1], None),
    ],
)
def test_hooks(hook, kind):
    depends = gap(train(before=hooked(hook)), train(before=hooked(hook), scale=4.0)) > 1e-4
    assert depends == (kind is not None)
    assert kinds(train(before=hooked(hook), level="full")) == ([kind] if kind else [])


def test_gradients_that_are_views_of_one_buffer():
    def share(loop):
        flat = torch.cat([gradient.flatten() for gradient in loop.gradients])
        for weight, part in zip(
            loop.weights, flat.split([w.numel() for w in loop.weights]), strict=True
        ):
            weight.grad = part.view_as(weight)

    def divide(loop):
        share(loop)
        for weight in loop.weights:
            weight.grad.div_(loop.scaler.get_scale())

    assert kinds(train(divide, level="full", finish=plain)) == []
    assert kinds(train(divide, level="full")) == ["unscaled_twice"]


def fp16_loop(scaler, after=None, steps=12, level="full", loss_of=regression, **options):
    torch.manual_seed(0)
    loop = SimpleNamespace(model=mlp(), scaler=scaler)
    loop.optimizer = torch.optim.Adam(loop.model.parameters(), 0.01, **options)
    with ampteach.emulate_cuda(), ampteach.watch(level=level) as watcher:
        for loop.i in range(steps):
            loop.optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                x = torch.randn(32, 8)
                output = loop.model(x)
            loss = (
                F.mse_loss(output.float(), x[:, :1]) if loss_of is regression else loss_of(output)
            )
            loop.scaler.scale(loss).backward()
            loop.scaler.step(loop.optimizer)
            loop.scaler.update()
            if after:
                after(loop)
    return complete(watcher)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_an_fp16_loss_is_healthy(shape, level):
    loss_of = lambda output: (output - 2).square().mean().view(shape)  # noqa: E731
    report = fp16_loop(torch.amp.GradScaler("cpu"), level=level, loss_of=loss_of)
    assert 0 < report.applied < report.attempted and kinds(report) == [], report


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("scale", [1024.0, 2.0**24])
def test_a_plain_step_beside_the_scalers(scale, fused, level, lateness):
    report = fp16_loop(torch.amp.GradScaler("cpu", scale), plain, level=level, fused=fused)
    first = report.findings[0]
    assert (first.kind, first.source) == ("plain_step", "loop.optimizer.step()"), report
    assert not {"overflow", "untraced", "never_unscaled"} & set(kinds(report)), report


def rebuild(every, scale, load=False, optimizer=False):
    def after(loop):
        if loop.i % every == every - 1:
            state, loop.scaler = loop.scaler.state_dict(), torch.amp.GradScaler("cpu", scale)
            if load:
                loop.notes = getattr(loop, "notes", copy.deepcopy(state))  # an old checkpoint
                loop.scaler.load_state_dict(loop.notes)
            if optimizer:
                loop.optimizer = torch.optim.Adam(loop.model.parameters(), 0.01)

    return after


@pytest.mark.parametrize(
    ("every", "scale", "more", "verdict"),
    [
        (1, 1024.0, {}, "finding"),
        (1, 2.0**24, {"optimizer": True}, "finding"),
        (8, 2.0**21, {}, "finding"),
        (20, 2.0**18, {}, "observation"),
        (8, 1024.0, {}, None),
        (1, 1024.0, {"optimizer": True}, None),
        (8, 2.0**21, {"load": True}, None),
    ],
)
def test_a_new_scaler_is_judged_by_what_it_costs(every, scale, more, verdict):
    after = rebuild(every, scale, **more)
    report = fp16_loop(torch.amp.GradScaler("cpu", scale), after, steps=2 * every + 5)
    assert kinds(report)[:1] == ["scaler_rebuilt"] * (verdict == "finding"), report
    observed = "scaler_rebuilt" in [observation.kind for observation in report.observations]
    assert observed == (verdict == "observation")


def test_a_closer_look_that_ends_inside_inference_mode():
    def validate(loop):
        loop.scaler.step(loop.optimizer)
        loop.scaler.update()
        with torch.inference_mode():
            for _ in range(12):
                loop.model(torch.ones(8))

    assert kinds(train(EDITS["a mask"][0], level="light", finish=validate)) == []


def test_the_rules_name_real_operators():
    names = {*powers.DEGREES, *powers.PRODUCTS, *powers.SUMS, *powers.JOINS, *powers.CLAMPS}
    assert [name for name in names if not hasattr(torch.ops.aten, name)] == []


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def sharded(model):
    return fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (1,)))


@pytest.mark.slow
@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("name", ["norm to 128", "decay", "divided", "tokens", "scaled bound"])
@pytest.mark.parametrize(
    "setup",
    [
        {"make": ShardedGradScaler},
        {"wrap": DistributedDataParallel},
        {"wrap": partial(DistributedDataParallel, gradient_as_bucket_view=True)},
        {"wrap": sharded},
    ],
    ids=["ShardedGradScaler", "DDP", "DDP with views", "FSDP2"],
)
def test_distributed_loops_are_judged_alike(setup, name):
    edit, kind = EDITS[name]
    assert kinds(train(edit, level="full", **setup)) == ([kind] if kind else [])


def test_a_subclass_that_is_defined_during_the_watch_and_calls_its_base():
    def before(loop):
        class Own(torch.amp.GradScaler):
            def scale(self, outputs):
                return super().scale(outputs)

            def unscale_(self, optimizer):
                super().unscale_(optimizer)

        loop.scaler = loop.scaler if loop.i else Own("cpu", 1024.0)
        return regression(loop.model)

    assert kinds(train(level="full", before=before)) == []
    assert kinds(train(EDITS["values"][0], level="full", before=before)) == [CLIPPED]


STEP = "scaler.step(optimizer)\nscaler.update()"


def run_program(source, steps=12, scale=1024.0, level="full", fused=False):
    """`source` is the body of the loop. Returns the report and the weights."""
    torch.manual_seed(0)
    model, x = mlp(), torch.randn(32, 8, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=fused)
    names = {"torch": torch, "model": model, "inputs": x, "optimizer": optimizer}
    names |= {"scaler": torch.amp.GradScaler("cpu", scale), "clip": clip_grad_norm_}
    names["scheduler"] = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    with ampteach.watch(level=level) as watcher:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                output = model(x).float()
            main, side = output.square().mean(), (output - 1).abs().mean()
            names |= {"output": output.mean(), "main": main, "side": side, "loss": main + side}
            exec(source, names)
    return complete(watcher), list(model.parameters())


BACKWARD = "scaler.scale(loss).backward()"
SLOPES = "slopes = torch.autograd.grad(scaler.scale(output), inputs, create_graph=True)"
PROGRAMS = {  # the kind; a loop with a gap; and the faulty lines that the fix replaces in that gap
    "never_unscaled": (f"{BACKWARD}\n{{}}", "optimizer.step()"),
    "plain_step": (f"{BACKWARD}\n{{}}", f"{STEP}\noptimizer.step()"),
    CLIPPED: (f"{BACKWARD}\n{{}}\nclip(model.parameters(), 1.0)\n{STEP}", ""),
    "unscaled_twice": (
        f"{BACKWARD}\n{{}}\n{STEP}",
        "model[0].weight.grad /= scaler.get_scale()",
    ),
    "lost_scale in the loss": (f"{{}}\n{STEP}", "(scaler.scale(main) + side).backward()"),
    "lost_scale in a pass": (f"scaler.scale(output)\n{{}}\n{STEP}", "loss.backward()"),
    "lost_scale in .grad": (
        f"{BACKWARD}\n{{}}\nmodel[0].weight.grad += 0.1 * model[0].weight.data\n{STEP}",
        "",
    ),
    "kept_scale in the loss": (
        f"{{}}\n{STEP}",
        "scaler.scale(main + scaler.scale(side)).backward()",
    ),
    "kept_scale in a penalty": (
        f"{{}}\nscaler.scale(loss + slopes[0].square().sum()).backward()\n{STEP}",
        SLOPES,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_pasting_the_fix_makes_the_weights_independent_of_the_scale(name):
    program, faulty = PROGRAMS[name]
    first = run_program(program.format(faulty))[0].findings[0]
    assert first.kind == name.split()[0]
    (report, weights), (_, others) = (
        run_program(program.format(first.fix), scale=scale) for scale in (1024.0, 64.0)
    )
    assert (kinds(report), report.applied) == ([], 12) and gap(weights, others) < 1e-3


def test_pasting_the_fix_for_a_rebuilt_scaler():
    build = "scaler = torch.amp.GradScaler('cpu', 2.0**20)"
    (finding, *_) = run_program(f"{build}\n{BACKWARD}\n{STEP}")[0].findings
    once = f"if 'device' not in globals():\n device = inputs.device\n {finding.fix}"
    report, _ = run_program(f"{once}\n{BACKWARD}\n{STEP}")
    assert finding.kind == "scaler_rebuilt" and kinds(report) == [] and report.applied > 8


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("fused", [False, True])
def test_a_schedule_is_a_finding_only_if_skips_use_it_up(level, fused):
    recipe, options = f"{BACKWARD}\n{STEP}\nscheduler.step()", {"level": level, "fused": fused}
    short, _ = run_program(recipe, 14, 2.0**25, **options)
    first = short.findings[0]
    assert (first.kind, first.line) == ("schedule_on_skips", 4), short
    assert f"after {short.attempted - short.applied} steps" in first.cause
    assert kinds(run_program(f"{BACKWARD}\n{first.fix}", 14, 2.0**25, **options)[0]) == []
    long, _ = run_program(recipe, 60, 2.0**25, **options)
    assert long.applied < 55 and kinds(long) == long.observations == []


def test_weights_can_still_be_swapped(level):
    """As `module.to` does under FSDP2. A weak reference to a weight would forbid it."""

    def swap(loop):
        if loop.i == 5:
            for weight in loop.weights:
                torch.utils.swap_tensors(weight, torch.nn.Parameter(weight.detach().clone()))
        return regression(loop.model)

    def finish(loop):
        loop.scaler.step(loop.optimizer)
        loop.scaler.update()
        loop.loss = None

    assert kinds(train(level=level, before=swap, finish=finish)) == []
