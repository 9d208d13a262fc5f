"""The fix that each kind of finding prints is pasted into a faulty loop, and cures it.

A loop is the standard one below with some parts replaced. A line that ends in `# broken` is taken
out for the second run, and one that ends in `# fixed` is put in. `FIX` stands for the printed fix,
and `FIX[1:]` for some of its lines. `fill` has what a reader writes in place of a `...`.
"""

import copy
import re
import textwrap
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from support import loops
from support.watching import complete, kinds
from torch import nn

import ampteach
from ampteach.diagnose.core.faults import KINDS

pytestmark = pytest.mark.filterwarnings("ignore:.*(None of the inputs|scheduler.step|batchmean)")

# `compare` prints only a fix that it has run itself, and tests/compare runs that again.
ONLY_FROM_COMPARE = {"amplified_rounding", "different_path"}
LOOP = """\
{model}
{optimizer}
{scaler}
for i in range(steps):
    inputs, targets = batch()
    {zero}
    {forward}
    {backward}
    {step}
{end}
"""


def autocast(*lines):
    return "with torch.autocast(device.type, dtype):\n" + textwrap.indent("\n".join(lines), "    ")


def broken(text):
    return text.replace("\n", "  # broken\n") + "  # broken\n"


STANDARD = {
    "model": "model = mlp()",
    "optimizer": "optimizer = torch.optim.Adam(model.parameters(), 1e-2)",
    "scaler": "scaler = torch.amp.GradScaler(device.type, 256.0, enabled=dtype == torch.float16)",
    "zero": "optimizer.zero_grad()",
    "forward": autocast("loss = loss_fn(model(inputs), targets)"),
    "backward": "scaler.scale(loss).backward()",
    "step": "scaler.step(optimizer)\nscaler.update()",
    "end": "",
}
BACKWARD, STEP = STANDARD["backward"], STANDARD["step"]
NO_SCALER = {"scaler": "", "backward": "loss.backward()", "step": "optimizer.step()"}
TWO_LOSSES = autocast("main, side = loss_fn(model(inputs), targets), model(-inputs).float().mean()")
CASES = {}


@dataclass
class Case:
    parts: dict
    dtype: torch.dtype = torch.float16
    steps: int = 12
    fill: dict = field(default_factory=dict)
    level: str = "full"  # of the first run
    then: str | None = None  # the cause that it uncovers, if the fix is a way to find one

    def source(self, fix=None):
        def paste(match):
            text = "\n".join(eval(f"lines{match[2] or '[:]'}", {"lines": fix.splitlines()}))
            for old, new in self.fill.items():
                text = text.replace(old, new)
            return textwrap.indent(text, match[1])

        def part(match):
            return textwrap.indent((STANDARD | self.parts)[match[2]], match[1])

        source = re.sub(r"(?m)^( *){(\w+)}$", part, LOOP)
        if fix is None:
            return re.sub(r"(?m)^( *FIX.*|.*# fixed)$", "", source)
        return re.sub(r"(?m)^( *)FIX(.*)$", paste, re.sub(r"(?m)^.*# broken$", "", source))

    def report(self, folder, fix=None):
        torch.manual_seed(0)
        names = {"torch": torch, "nn": nn, "F": F, "ampteach": ampteach, "copy": copy}
        names |= {
            "mlp": loops.mlp,
            "batch": loops.data,
            "Apply": loops.Apply,
            "path": folder / "saved.pt",
        }
        names |= {"device": torch.device("cpu"), "dtype": self.dtype, "steps": self.steps}
        names["loss_fn"] = lambda out, targets: F.mse_loss(out.float(), targets)
        script = folder / ("broken.py" if fix is None else "fixed.py")
        script.write_text(self.source(fix))
        watcher = ampteach.watch(level=self.level if fix is None else "full")
        refusals = suppress(*(RuntimeError, ValueError, TypeError) * (fix is None))
        with ampteach.emulate_cuda(), refusals, watcher, ExitStack() as names["whole_run"]:
            exec(compile(script.read_text(), script, "exec"), names)
        return complete(watcher)


def case(kind, **given):
    parts = {name: given.pop(name) for name in STANDARD if name in given}
    CASES[kind] = Case(parts, **given)


def in_forward(kind, *lines, **given):
    """The lines turn the model's output `x` into `y`."""
    last = "loss = y.float().square().mean()"
    forward = autocast("x = model(inputs)", *lines, last)
    case(kind, **{"model": "model = mlp(8)", "forward": forward} | given)


def fp32_block(kind, *lines, code, **given):
    """`code` is faulty as it stands, and goes into the fix's block with `.float()` at each `?`."""
    fill = {"...": code.replace("?", ".float()")}
    in_forward(kind, *lines, broken(code.replace("?", "")) + "FIX", fill=fill, **given)


# Symptoms

case(
    "lost_batches",
    forward=autocast("loss = loss_fn(model(inputs * (1e6 if i > 2 else 1)), targets)"),
    backward=broken("if not loss.isfinite():\n    continue") + f"FIX\n{BACKWARD}",
    steps=30,
    level="light",
    then="overflow",
)
case("lost_updates", step=broken("optimizer.zero_grad(False)") + f"FIX\n{STEP}", steps=30)
case(
    "standing_still",
    optimizer="optimizer = torch.optim.Adam(mlp().parameters())\nFIX",
    dtype=torch.bfloat16,
)
case(
    "non_finite_state",
    zero="optimizer.zero_grad()\nif i == 6:\n    checkpoint = copy.deepcopy("
    "{'model': model.state_dict(), 'optimizer': optimizer.state_dict()})",
    backward="(loss * (1e25 if i == 8 else 1)).backward()",
    end="FIX",
    dtype=torch.bfloat16,
)
case(
    "poisoned_buffer",
    model="model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))",
    forward=autocast("loss = loss_fn(model(inputs * (1e3 if i == 6 else 1)), targets)"),
    end="clean_batches = [batch() for _ in range(4)]\nFIX",
)
case(
    "divergence",
    optimizer="optimizer = torch.optim.SGD(model.parameters(), 0.6)",
    step=f"FIX\n{STEP}",
    steps=20,
)
case(
    "no_gradient",
    model="def body(x):\n"
    + broken("    return torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True)")
    + "    FIX[:1]\nmodel = nn.Sequential(Apply(body), nn.Linear(8, 1))\n"
    "model[0].layer = layer = nn.Linear(8, 8)",
    fill={"torch.utils": "return torch.utils", "...": "layer, x"},
)

# Where a NaN or inf comes from

case(
    "bad_input",
    forward="data = inputs\ndata[3, 3] = torch.nan\nFIX\n"
    + autocast("loss = loss_fn(model(data), targets)"),
)
in_forward(
    "overflow",
    "x = 1e3 * x",
    "result = x @ x.T  # broken\nFIX",
    "y = result.float() / 1e6",
    fill={"...": "x.float() @ x.float().T"},
)
fp32_block("underflow", "x = (x.abs() + 1) * 1e-5", code="y = (x? * x?).float().log() / 100")
in_forward("singularity", "x = x.relu().float()", "FIX", "y = x.log() / 100")
in_forward(
    "masked_singularity",
    "x, mask, f = x.float(), x > 0, torch.sqrt",
    "y = torch.where(mask, f(x), 0.0)  # broken\nFIX",
)
fp32_block("rounded_singularity", "x = x / 10 + 5", code="y = x?.tanh().float().atanh()")
in_forward(
    "masked_row",
    "scores, masked = x, (torch.arange(32) == 3)[:, None].expand(32, 8)",
    "weights = scores.masked_fill(masked, -torch.inf).softmax(-1)  # broken\nFIX",
    "y = weights",
)
in_forward(
    "lost_constant",
    "scores, masked = x, (torch.arange(32) == 3)[:, None].expand(32, 8)",
    "weights = (scores + masked.half() * -1e9).softmax(-1)  # broken\nFIX",
    "y = weights",
)
in_forward(
    "leaked_mask",
    "masked = (torch.arange(32) == 3)[:, None].expand(32, 8)",
    "result = x.masked_fill(masked, -torch.inf).amax(-1)\nFIX",
    "y = result",
)
in_forward(
    "empty_mean",
    "losses, mask = x.float().square(), torch.full((32, 8), i != 3)",
    "loss = losses[mask].mean()  # broken\nFIX",
    "y = loss",
)
in_forward(
    "precondition",
    "input, target = x.log_softmax(-1), inputs.log_softmax(-1)",
    "y = F.kl_div(input, target)  # broken\nFIX",
    fill={"F.kl_div": "y = F.kl_div"},
)
in_forward("lost_epsilon", "x = x.relu()", "FIX", "y = (x + 1e-8).log() / 100")
case("optimizer_nan", model="model = mlp().half()\nFIX", **NO_SCALER)
case(
    "rounded_state",
    model="model = nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 64))",
    zero="optimizer.zero_grad()\nif i == 8:\n"
    + broken(
        "    saved = copy.deepcopy(optimizer.state_dict())\n"
        "    for state in saved['state'].values():\n"
        "        state.update({key: value.half() for key, value in state.items()})\n"
        "    torch.save(saved, path)"
    )
    + "    FIX\n    optimizer.load_state_dict(torch.load(path))",
    forward=autocast("loss = model(torch.randint(256, (64,))).float().square().mean()"),
)

# The loss scale

case("never_unscaled", step=broken("optimizer.step()") + "FIX")
case("unscaled_twice", zero="", step=broken(STEP) + "FIX")
case("clipped_before_unscale", step=f"FIX\nnn.utils.clip_grad_norm_(model.parameters(), 1)\n{STEP}")
case(
    "lost_scale",
    forward=TWO_LOSSES,
    backward=broken("(scaler.scale(main) + side).backward()") + "FIX",
)
case(
    "kept_scale",
    forward=TWO_LOSSES,
    backward=broken("scaler.scale(main + scaler.scale(side / 100)).backward()") + "FIX",
)
case("plain_step", step=broken("scaler.step(optimizer)\noptimizer.step()\nscaler.update()") + "FIX")
case(
    "stale_gradient",
    scaler="scaler = torch.amp.GradScaler(device.type, 2.0**18)",
    zero="scale = scaler.get_scale()",
    step=f"{STEP}\n" + broken("if scaler.get_scale() >= scale:\n    optimizer.zero_grad()") + "FIX",
)
case(
    "scaler_rebuilt",
    scaler="FIX",
    zero=broken("scaler = torch.amp.GradScaler(device.type)") + "optimizer.zero_grad()",
)
case(
    "schedule_on_skips",
    scaler="scaler = torch.amp.GradScaler(device.type, 2.0**24)\n"
    "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)",
    step=broken(f"{STEP}\nscheduler.step()") + "FIX",
    steps=20,
)
case(
    "scale_collapse",
    scaler="scaler = torch.amp.GradScaler(device.type, 2.0**20)",
    step="scaler.step(optimizer)\n" + broken("scaler.update(2.0**20)") + "FIX",
    steps=32,
)
case(
    "gradient_underflow",
    scaler="FIX[:1]",
    forward=autocast("loss = 1e-7 * loss_fn(model(inputs), targets)"),
    backward=broken("loss.backward()\noptimizer.step()") + "FIX[1:]",
    step="",
)

# Rounding that gives wrong numbers

case(
    "swallowed_update",
    model="model = mlp().bfloat16()\nFIX",
    optimizer="optimizer = torch.optim.Adam(model.parameters(), 1e-5)",
    dtype=torch.bfloat16,
)
case(
    "swallowed_sum",
    model="model, total = mlp(), torch.full((4,), 300.0).bfloat16()\nFIX",
    step=f"{STEP}\ntotal += 0.5",
)
fp32_block(
    "cancellation",
    code="x = x? + 30; y = (x * x).mean(-1) - x.mean(-1) * x.mean(-1); y = y.float().sqrt()",
    dtype=torch.bfloat16,
)
fp32_block(
    "merged_integers",
    "positions = torch.arange(2048.0).view(256, 8)",
    code="y = x.sum() * (positions? @ torch.eye(8)).float().sin() / 100",
    dtype=torch.bfloat16,
)
fp32_block(
    "lost_resolution",
    "angles = 500 * torch.rand(32, 8)",
    code="y = x * (angles? @ torch.eye(8)).float().sin()",
    dtype=torch.bfloat16,
)
case(
    "stale_weight_cache",
    model="model = mlp()\n" + broken("whole_run.enter_context(torch.autocast(device.type, dtype))"),
    forward=broken("loss = loss_fn(model(inputs), targets)") + "FIX",
)

# Errors that torch raises

case(
    "dtype_mismatch",
    forward=autocast("x, other = model(inputs), torch.ones(1, 1)")
    + "\nFIX\nloss = loss_fn(x @ other, targets)",
)
in_forward(
    "unsupported_dtype",
    "result = torch.linalg.qr(x).R  # broken\nFIX",
    "y = result",
    fill={"...": "torch.linalg.qr(x.float()).R"},
    dtype=torch.bfloat16,
)
case("fp16_gradients", model="model = mlp().half()\nFIX")
case("scaler_misuse", backward=broken(f"{BACKWARD}\nscaler.step(optimizer)") + "FIX", step="")


@pytest.mark.parametrize("kind", CASES)
def test_the_printed_fix_cures_the_loop(kind, tmp_path):
    loop = CASES[kind]
    report = loop.report(tmp_path)
    assert kinds(report)[:1] == [kind], report
    assert "FIX" in "".join(loop.parts.values())
    fixed = loop.report(tmp_path, report.findings[0].fix)
    assert kinds(fixed)[:1] == ([loop.then] if loop.then else []), fixed
    assert loop.then or fixed.applied >= loop.steps / 2, fixed


def test_the_fix_for_an_untraced_value_traces_it():
    def loss(model, i):
        return loops.mse(lambda x: model(x * (1e6 if i == 3 else 1)), i)

    model, optimizer, step = loops.amp(loops.mlp(), loss)
    with ampteach.watch(level="light") as watcher:
        list(map(step, range(6)))
    (finding,) = watcher.report().findings
    source = finding.fix.replace("):", ") as watcher:", 1) + "\n    step(3)"
    names = {"ampteach": ampteach, "model": model, "optimizer": optimizer, "step": step}
    exec(source, names)
    assert finding.kind == "untraced" and kinds(names["watcher"].report()) == ["overflow"]


def test_every_kind_has_its_fix_applied():
    assert KINDS.keys() - CASES.keys() == {"untraced", *ONLY_FROM_COMPARE}
