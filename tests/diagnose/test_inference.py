"""Damage without a backward pass, and the guards that are no fault."""

import math
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import drifting, loops
from support.loops import inputs, loud
from support.watching import complete, kinds
from torch import nn

import ampteach

MODES = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode, "grad": nullcontext}


@pytest.mark.parametrize("mode", MODES)
def test_a_non_finite_output_is_damage(mode, device):
    model = loud(device)
    with ampteach.watch() as watcher, MODES[mode]():
        for size in (1, 1, 1, 1, 1, 1, 100, 1):
            model(inputs(size, device))
    report = complete(watcher)
    (finding,) = report.findings
    assert (finding.kind, finding.module, finding.op, finding.step) == ("overflow", "1", "addmm", 6)
    assert finding.damage == ["the model's output"] and report.state["weights"] == "usable"


def test_the_light_level_traces_the_next_passes(device):
    model = loud(device)
    with ampteach.watch(model, level="light") as watcher, torch.inference_mode():
        for _ in range(6):
            model(inputs(100, device))
    assert [(f.kind, f.module) for f in complete(watcher).findings] == [("overflow", "1")]


def test_outputs_in_a_dictionary_and_an_overflow_to_minus_infinity():
    class Scores(nn.Linear):
        def forward(self, x):
            return {"all": [super().forward(x)]}

    model = Scores(2, 1).half()
    model.weight.data.fill_(-300)
    with ampteach.watch(model) as watcher, torch.no_grad():
        model(torch.full((1, 2), 300.0).half())
    assert kinds(complete(watcher)) == ["overflow"]


@pytest.mark.parametrize("fill", [-math.inf, -1e9, math.inf])
def test_a_mask_in_the_output_is_no_fault(fill, level):
    mask = torch.tensor([0, 0, 0, fill])
    model = nn.Sequential(nn.Linear(8, 4), loops.Apply(lambda h: h + mask.half())).half()
    with ampteach.watch(model, level=level) as watcher, torch.no_grad():
        for _ in range(20):
            assert model(inputs(1)).isinf().any()
    assert complete(watcher).findings == []


@pytest.mark.parametrize("gradients", [False, True])
def test_validation_between_training_steps(gradients, level):
    model, optimizer, step = loops.amp(loops.mlp(), dtype=torch.bfloat16)
    with ampteach.watch(model, optimizer, level=level) as watcher:
        for i in range(8):
            step(i)
            if i == 4:
                with torch.set_grad_enabled(gradients):
                    model.eval()(torch.zeros(2, 8) / 0.0)
                model.train()
    (finding,) = complete(watcher).findings
    assert (finding.kind, finding.step) == ("singularity" if level == "full" else "untraced", 5)


GUARDS = {
    "torch.isfinite": lambda loss: not torch.isfinite(loss),
    "isnan": lambda loss: loss.isnan().any(),
    "math.isfinite": lambda loss: not math.isfinite(loss.item()),
}


@pytest.mark.parametrize("guard", GUARDS)
@pytest.mark.parametrize("bad_steps", [(0,), (3, 4)])
def test_a_loop_that_skips_its_bad_batches(guard, bad_steps, level, lateness):
    model = loops.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ampteach.watch(level=level) as watcher:
        for i in range(8):
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(4, 8) * (1e6 if i in bad_steps else 1)).square().mean()
            if GUARDS[guard](loss):
                continue
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    report = complete(watcher)
    assert report.findings == [] and "skipped or masked" in str(report)


def test_a_loop_that_gives_up_on_a_nan_loss_is_told_why():
    model, optimizer, step = loops.amp(loops.mlp(), dtype=torch.bfloat16)
    with pytest.raises(SystemExit), ampteach.watch(model, optimizer) as watcher:
        step(0)
        if not torch.isfinite(model(torch.zeros(2, 8).log()).sum()):
            raise SystemExit(1)
    assert [(f.kind, f.op) for f in complete(watcher).findings] == [("singularity", "log")]


def sample(model, x):
    return torch.multinomial(model(x).float().softmax(-1), 1)


def cross_entropy(model, x):
    return F.binary_cross_entropy(model(x).float().sigmoid(), torch.ones(4, 8))


def distribution_inside_the_model(model, x):
    normal = partial(torch.distributions.Normal, scale=1, validate_args=True)
    return model.append(loops.Apply(normal))(x)


def assertion_inside_the_model(model, x):
    def check(h):
        assert h.isfinite().all(), ""

    return model.append(loops.Apply(check))(x)


@pytest.mark.parametrize(
    "use", [sample, cross_entropy, distribution_inside_the_model, assertion_inside_the_model]
)
def test_an_exception_that_a_nan_causes(use, level, lateness):
    errors = RuntimeError, ValueError, AssertionError
    with pytest.raises(errors), ampteach.watch(level=level) as watcher:
        use(loud(), inputs(100))
    (finding,) = complete(watcher).findings
    assert finding.kind == ("overflow" if level == "full" else "untraced")
    assert "an exception" in finding.damage


def test_an_unrelated_exception_is_not_blamed_on_a_guarded_nan():
    with pytest.raises(RuntimeError, match="shapes"), ampteach.watch() as watcher:
        missing = torch.zeros(2, 8) / 0
        loops.mlp()(missing.nan_to_num()) @ missing
    assert complete(watcher).findings == []


def test_weights_that_were_loaded_non_finite(level):
    with ampteach.watch(level=level) as watcher, torch.no_grad():
        model = loud()
        model[0].bias[2] = math.nan
        model(inputs(1))
        del model
    report = complete(watcher)
    assert "0.bias was non-finite" in report.findings[0].cause
    assert report.state["weights"] == "roll back: non-finite"


def test_a_silent_cancellation_after_a_reference_pass_in_fp32():
    model, x = drifting.around(drifting.NormByMoments(), 8), torch.randn(2, 64, 16)
    with ampteach.emulate_cuda(), ampteach.watch(model) as watcher, torch.no_grad():
        model(x)
        with torch.autocast("cpu", torch.bfloat16):
            model(x)
    (finding,) = complete(watcher).findings
    assert (finding.kind, finding.line) == (
        "cancellation",
        drifting.marked_line(drifting.NormByMoments),
    )
    assert "test_inference.py" not in finding.fix


class Detector(nn.Module):
    """The scores of the 11th image overflow."""

    def __init__(self, wrap):
        super().__init__()
        self.layer, self.wrap = nn.Linear(8, 4).half(), wrap

    def forward(self, images):
        outputs = [self.layer(image) for image in images]
        scores = [(out * 3e5 if i == 10 else out).softmax(-1) for i, out in enumerate(outputs)]
        return self.wrap([{"boxes": b, "scores": s} for b, s in zip(outputs, scores, strict=True)])


@pytest.mark.parametrize("wrap", [list, lambda results: SimpleNamespace(**results[10])])
def test_a_nan_among_many_outputs_or_inside_an_object(wrap, level):
    with ampteach.watch(level=level) as watcher, torch.no_grad():
        Detector(wrap)([inputs(1)] * 16)
    assert complete(watcher).findings[0].damage == ["the model's output"]


@pytest.mark.parametrize("given", [False, True])
def test_a_result_that_was_not_seen_is_disclaimed(given, level):
    model = Detector(list)
    with ampteach.watch(model if given else None, level=level) as watcher, torch.no_grad():
        model.forward([inputs(1)] * 16)
    assert "own result was not seen" in complete(watcher).caveat


@pytest.mark.parametrize("written", [False, True])
def test_a_warm_up_on_unwritten_memory(written):
    model = loud()
    torch.use_deterministic_algorithms(True)  # which fills such memory with NaN
    try:
        with ampteach.watch() as watcher, torch.inference_mode():
            x = torch.empty(4, 8, dtype=torch.float16)
            model(x.copy_(inputs(100)) if written else x)
    finally:
        torch.use_deterministic_algorithms(False)
    report = complete(watcher)
    assert kinds(report) == ["overflow"] * written and ("torch.empty" in str(report)) != written


def test_views_of_meta_tensors_are_not_read():
    with ampteach.watch() as watcher, torch.no_grad():
        torch.zeros(4, 4, device="meta")[2].add_(1)
        loud()(inputs(1))
    assert complete(watcher).findings == []


@pytest.mark.parametrize("size", [1.0, 6e4])
def test_nan_logits_behind_an_argmax(size, level):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), loops.Apply(lambda x: x.argmax(-1)))
    nn.init.ones_(model.half()[0].weight)
    with ampteach.watch(level=level) as watcher, torch.no_grad():
        model(torch.full((4, 8), size).half())
    report = complete(watcher)
    if level == "light":
        assert "floating-point" in report.caveat
    else:
        assert kinds(report) == ["overflow"] * (size > 1)


def test_an_output_that_has_overflowed_downwards_everywhere():
    model = nn.Sequential(nn.Linear(8, 8), loops.Apply(lambda x: -(x + 300) * (x + 300))).half()
    with ampteach.watch() as watcher, torch.no_grad():
        model(torch.ones(4, 8).half())
    assert kinds(complete(watcher)) == ["overflow"]


class Labelled(nn.Linear):
    def forward(self, x, labels):
        return {"prediction": super().forward(x), "labels": labels}


class Converting(nn.Linear):
    def forward(self, x, labels):
        return super().forward(x), labels.half().flip(0).contiguous() * 2


class Padding(nn.Linear):
    def forward(self, x, labels):
        return F.pad(super().forward(x), (0, 3), value=math.nan)


class Scoring(nn.Linear):
    def forward(self, x, labels):
        return super().forward(x)[0, :2] - labels, labels.half()


class PaddingAnOverflow(nn.Linear):
    def forward(self, x, labels):
        return torch.cat([labels.half(), (super().forward(x) * 1e5 * 1e5).softmax(-1)[0]])


class InPlace(nn.Linear):
    def forward(self, x, other):
        return x.add_(super().forward(x) * 1e5 * 1e5), other + 1


@pytest.mark.parametrize(
    ("layer", "found"),
    [
        *((layer, []) for layer in (Labelled, Converting, Padding)),
        *((layer, ["overflow"]) for layer in (InPlace, PaddingAnOverflow)),
        (Scoring, ["bad_input"]),
    ],
)
def test_gaps_that_the_model_only_hands_back(layer, found, level, lateness):
    model, labels = layer(8, 8).half(), torch.tensor([1, math.nan])
    with ampteach.watch(level=level) as watcher, torch.no_grad():
        for _ in range(30):
            model(inputs(1), labels)
    assert kinds(complete(watcher)) == found


class Remembering(nn.Linear):
    memory = 0

    def forward(self, x):
        self.memory = super().forward(x + self.memory) * 30
        return self.memory.clone()


@pytest.mark.parametrize("state", ["returned", "kept inside", "none, but bad data"])
def test_a_nan_from_before_the_light_level_traced_is_not_blamed_on_the_data(state, lateness):
    model = (Remembering if state == "kept inside" else nn.Linear)(8, 8).half()
    model.weight.data *= 30
    x, batches = inputs(1), torch.full((30, 4, 8), math.nan).half()
    with ampteach.watch(model, level="light") as watcher, torch.no_grad():
        for batch in batches:
            out = model(batch if "bad data" in state else x)
            x = out if state == "returned" else x
    assert kinds(complete(watcher)) == ["bad_input" if "bad data" in state else "untraced"]


def test_an_exponential_that_overflows_in_fp32_too():
    model = nn.Sequential(nn.Linear(8, 8), loops.Apply(lambda h: (h * 300).exp())).half()
    with ampteach.watch() as watcher, torch.no_grad():
        model(inputs(1))
    (finding,) = complete(watcher).findings
    assert "in fp32 is not finite either" in finding.cause and "is finite and" not in finding.cause


def test_an_error_about_a_nan_that_the_light_level_has_not_seen():
    with pytest.raises(RuntimeError), ampteach.watch(level="light") as watcher, torch.no_grad():
        torch.multinomial((loud()(inputs(1)) / 1e-6).softmax(-1), 1)
    assert "Run it at the full level" in complete(watcher).caveat


def test_a_mask_value_that_torch_refuses(level):
    with pytest.raises(RuntimeError), ampteach.watch(level=level) as watcher:
        loud()(inputs(1)).masked_fill(torch.tensor(True), -1e9)
    (finding,) = complete(watcher).findings
    assert finding.kind == "lost_constant" and "masked_fill" in finding.source


def test_an_empty_text_on_the_fast_path_of_an_encoder_layer():
    layer = nn.TransformerEncoderLayer(16, 2, batch_first=True).eval()
    padding = torch.arange(6) >= torch.tensor([[0], [3]])
    with ampteach.watch() as watcher, torch.no_grad():
        layer(torch.randn(2, 6, 16), src_key_padding_mask=padding)
    assert kinds(complete(watcher)) == ["masked_row"]
