"""Answers to the exercises of lessons 08 to 11, in the form that answers.py describes."""

from support.answers import Answers, Told

_ANGLES = "steps[:, None] * frequencies"
_ADDITIVE_MASK = """
def attend(q, k, v, allowed):
    logits = q @ k.mT / math.sqrt(q.shape[-1]) + (~allowed).to(q.dtype) * {}
    return (logits.softmax(-1) @ v) * allowed.any(-1, keepdim=True)
"""
_WAIT_IF_THE_SCALE_CHANGED = {
    "    if norm.isfinite():\n        scheduler.step()\n    scaler.update()\n": (
        "    before = scaler.get_scale()\n    scaler.update()\n"
        "    if scaler.get_scale() == before:\n        scheduler.step()\n"
    )
}

ANSWERS = {
    "moving_average": Answers(
        Told("with a decay of 0.999", "carry is never added"),
        [
            """
def update_average(average, carry, weight, decay):
    carry += (1 - decay) * (weight - average)
    before = average.clone()
    average += carry
    carry += before - average
""",
            """
def update_average(average, carry, weight, decay):
    change = (1 - decay) * (weight - average) - carry  # Kahan's own sign
    total = average + change
    carry[:] = (total - average) - change
    average.data = total
    return average, carry
""",
        ],
        [
            (
                {"average.copy_(exact)": "average = exact.bfloat16()"},
                "does not change",
                "never writes",
            ),
            (
                "def update_average(average, carry, weight, decay):\n"
                "    return average + (1 - decay) * (weight - average), carry",
                "does not change",
                "never writes",
            ),
            ({"carry.copy_(exact - average)": "carry = exact - average"}, "Yours ends at"),
            ({" + carry ": " "}, "Yours ends at", "carry is never added"),
            ({"exact - average": "average - exact"}, "Yours ends at"),
            ({"(1 - decay)": "0.001"}, "Yours ends at", "Use decay"),
            ({"average.copy_(exact)": "average.data = average.clone()"}, "does not change"),
            ({"(1 - decay)": "decay"}, "Yours ends at"),
            ({"    exact = ": "    average.data = average.float()\n    exact = "}, "stay in bf16"),
        ],
    ),
    "time_steps": Answers(
        Told("Without autocast", "the steps, the frequencies and the angles are rounded"),
        [
            """
def embed_steps(steps, frequencies):
    with torch.autocast(steps.device.type, enabled=False):
        return (steps.float()[:, None] @ frequencies[None, :]).cos().bfloat16()
""",
            {_ANGLES: "torch.outer(steps.double(), frequencies.double())"},
        ],
        [
            ({_ANGLES: f"({_ANGLES}).bfloat16()"}, "Without autocast", "if the angles are rounded"),
            ({"steps[": "steps.bfloat16()["}, "Without autocast", "if the steps are rounded"),
            (
                {"* frequencies": "* frequencies.bfloat16().float()"},
                "Without autocast",
                "if the frequencies are rounded",
            ),
            (
                {_ANGLES: "steps.float()[:, None] @ frequencies[None, :]"},
                "With autocast only",
                "Autocast does that to a matmul",
            ),
            ({_ANGLES: f"({_ANGLES}).half()"}, "Without autocast"),
            ({"steps[": "torch.arange(len(steps), device=device)["}, "Without autocast"),
            ({".cos()": ".sin()"}, "Without autocast"),
            ({".to(torch.bfloat16)": ""}, "should be bf16"),
        ],
    ),
    "qk_norm": Answers(
        Told("about 1,000", "squares are computed in fp16"),
        [
            "def rms_norm(x):\n    return F.rms_norm(x.float(), x.shape[-1:], eps=1e-5).type_as(x)",
            "def rms_norm(x):\n"
            "    return (F.normalize(x.float(), dim=-1) * x.shape[-1] ** 0.5).to(x.dtype)",
            """
def rms_norm(x):
    x /= x.abs().amax(-1, keepdim=True).clamp(min=1e-3)  # all in fp16, and in place
    return x / (x * x).mean(-1, keepdim=True).sqrt().clamp(min=1e-3)
""",
        ],
        [
            ({".mean(": ".sum("}, "off by 75%", "the sum of the squares"),
            ({".mean(-1, keepdim=True)": ".mean()"}, "about 1,"),
            ({".mean(-1, keepdim=True)": ".sum(-1, keepdim=True) / 16"}, "rows of 128 entries"),
            (
                "def rms_norm(x):\n"
                "    rms = x.norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5\n"
                "    return x / rms.clamp(min=1e-4)",
                "rows of 128 entries of up to 60,000",
            ),
            (
                "def rms_norm(x):\n    x = x / x.abs().max().clamp(min=1)\n"
                "    return x / (x * x).mean(-1, keepdim=True).sqrt().clamp(min=1e-3)",
                "in one tensor",
            ),
            ({" + 1e-6": ""}, "a row of zeros"),
            ({".to(x.dtype)": ""}, "should be fp16"),
            ({".to(x.dtype)": ".half()"}, "should be fp32"),
        ],
    ),
    "hidden_rows": Answers(
        Told("The gradient of q contains NaN", "covers it up"),
        [
            """
def attend(q, k, v, allowed):
    logits = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill_(~allowed, torch.finfo(q.dtype).min)
    return (logits.softmax(-1) * allowed) @ v
""",
            """
def attend(q, k, v, allowed):
    rows = allowed.any(-1)
    out = torch.zeros_like(v)
    out[..., rows, :] = F.scaled_dot_product_attention(q[..., rows, :], k, v, allowed[rows])
    return out
""",
        ],
        [
            ({"~(allowed | fully_masked)": "~allowed"}, "contains NaN", "covers it up"),
            (
                {
                    "~(allowed | fully_masked)": "~allowed",
                    ".masked_fill(fully_masked, 0)": " * ~fully_masked",
                },
                "a fully masked row contains inf or NaN",
            ),
            ({".masked_fill(fully_masked, 0)": ""}, "should be 0"),
            ({" / math.sqrt(q.shape[-1])": ""}, "ordinary rows", "square root of the head size"),
            ({"math.sqrt(q.shape[-1])": "4"}, "ordinary rows"),
            ({"weights @ v": "weights.detach() @ v"}, "The gradient of q is off"),
            ({"-math.inf": "-1e9"}, "without overflow"),
            ({"-math.inf": "-100"}, "logits of -256 for the real keys"),
            ({"-math.inf": "-1e4"}, "logits of -16,384 for the real keys"),
            (_ADDITIVE_MASK.format("-1e4"), "16,384 for the masked padding"),
            (
                _ADDITIVE_MASK.format("torch.finfo(q.dtype).min"),
                "-32 for the masked padding, the output of a fully masked row contains inf or NaN",
            ),
        ],
    ),
    "fp8_scale": Answers(
        Told("just under 448"),
        [
            """
def quantize(x, dtype):
    peak = x.abs().max().item() or 1.0
    scale = 2.0 ** math.ceil(math.log2(peak / torch.finfo(dtype).max))
    return (x / scale).to(dtype), scale
""",
            """
def quantize(x, dtype):
    scale = (x.abs().amax().view(1) + 1e-12) / (0.9 * torch.finfo(dtype).max)
    return [x.div_(scale).to(dtype), scale]
""",
        ],
        [
            ({"(x / scale)": "x"}, "The scale is right", "Divide it by the scale"),
            ({"x / scale": "x * scale"}, "The scale is right"),
            ({"x / scale": "x / scale // 1"}, "comes back as"),
            ({"to(dtype), scale": "to(dtype), 1 / scale"}, "just under 448", "upside down"),
            ({"x.abs().max()": "x.max()"}, "just under 448", "without abs()"),
            ({"x.abs().max()": "x.norm()"}, "just under 448"),
            ({"torch.finfo(dtype).max": "448"}, "just under 57,344", "448 for both"),
            ({".clamp(min=1e-30)": ""}, "a tensor of zeros"),
            ({".clamp(min=1e-30)": ".add(1e-8)"}, "e-11. Divided by your scale"),
            ({".to(dtype)": ".to(dtype).float()"}, "should be torch.float8_e4m3fn"),
        ],
    ),
    "block_scales": Answers(
        Told("entries become 0", "a whole row"),
        [
            """
def round_in_blocks(x, size):
    rows = x.reshape(-1, size)
    scales = rows.abs().max(1, keepdim=True).values / 440 + 1e-20
    return ((rows / scales).to(torch.float8_e4m3fn).float() * scales).reshape(x.shape)
""",
            """
def round_in_blocks(x, size):
    for block in x.split(size, 1):
        peak = block.abs().amax(1, keepdim=True)
        scale = torch.where(peak > 0, (peak / 448).log2().ceil().exp2(), 1)
        block.copy_((block / scale).to(torch.float8_e4m3fn).float() * scale)
    return x
""",
        ],
        [
            ({"(-1, size)": "(-1, 16)"}, "With size=32", "shared by 16 entries"),
            ({"(-1, size)": "(-1, 32)"}, "With size=16", "shared by 32 entries"),
            ({"(-1, size)": "(-1, size // 2)"}, "entries survive"),
            ({"(-1, size)": "(size, -1)"}, "With size=16"),
            ({".clamp(min=1e-30)": ""}, "a block of zeros"),
            ({".clamp(min=1e-30) / 448": ".div(448).clamp(min=1e-8)"}, "entries of about 1e-11"),
            ({"/ 448": "/ 44"}, "the top of e4m3's range"),
            ({"values.float() * scales": "values.float()"}, "comes back as"),
            ({".to(torch.float8_e4m3fn)": ""}, "change by 0.0% on average"),
        ],
    ),
    "time_a_step": Answers(
        Told("returns 0.0003", "still working when you stop"),
        [
            """
def seconds_per_step(step, synchronize, clock):
    times = []
    for _ in range(7):
        began = clock()
        step()
        synchronize()
        times.append(clock() - began)
    return sorted(times)[3]
""",
            """
def seconds_per_step(step, synchronize, clock):
    step(), synchronize()
    began, count = clock(), 0
    while clock() - began < 1:
        step(), synchronize()
        count += 1
    return torch.tensor((clock() - began) / count)
""",
        ],
        [
            ({"/ 10": "/ 10 * 1000"}, "returns 30", "milliseconds"),
            ({" / 10": ""}, "returns 0.3", "the time of 10 steps"),
            ({" / 10": " / 13"}, "returns 0.0231"),
            ({"range(3)": "range(0)"}, "returns 0.23", "very first step"),
            ({"    synchronize()\n    began": "    began"}, "returns", "working on the warm-up"),
            ({"(clock() - began) / 10": "clock() and 0.03"}, "A step takes 0.0047 seconds"),
        ],
    ),
    "mend_the_update": Answers(
        Told("needs no clipping", "still scaled"),
        [
            """
def my_update(model, optimizer, scheduler, scaler, micro_batches):
    optimizer.zero_grad()
    counts = [(targets >= 0).sum() for _, targets in micro_batches]
    for (tokens, targets), count in zip(micro_batches, counts):
        with torch.autocast(tokens.device.type, torch.float16):
            loss = F.cross_entropy(model(tokens).mT, targets)
        scaler.scale(loss * count / sum(counts)).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    before = scaler.get_scale()
    scaler.update()
    if scaler.get_scale() >= before:
        scheduler.step()
""",
            {
                " / count": "",
                "    norm = ": "    for p in model.parameters(): p.grad /= count\n    norm = ",
                "    scaler.step(optimizer)\n": "",
                "        scheduler": "        optimizer.step()\n        scheduler",
                "scaler.update()": "scaler.update()\n"
                "    if scaler.get_scale() < 1: scaler.update(1.0)",
            },
        ],
        [
            ({"/ count": "/ len(micro_batches)"}, "a norm of 0.64", "number of micro-batches"),
            ({"scores.float()": "scores"}, "scaler.scale is inf", "Your loss is in fp16"),
            ({"!= -100": "> 0"}, "needs no clipping"),
            ({"/ count": "/ targets.numel() / 2"}, "a norm of 0.005"),
            (
                {', reduction="sum") / count': ") / len(micro_batches)"},
                "needs no clipping",
                "every target should count",
            ),
            ({"parameters(), 1.0)": "parameters(), 1e9)"}, "clipped to 1", "is not clipped"),
            ({"if norm.isfinite():": "if True:"}, "the scheduler still takes a step"),
            ({"if norm.isfinite():": "if loss.isfinite():"}, "the scheduler still takes a step"),
            (_WAIT_IF_THE_SCALE_CHANGED, "the scale doubles, the scheduler takes 0 steps"),
            (
                {
                    "    scaler.step(optimizer)\n": "",
                    "    scaler.update": "    scaler.step(optimizer)\n    scaler.update",
                },
                "steps before the optimizer",
            ),
            ({"    optimizer.zero_grad()": ""}, "right on its own", "old gradients"),
            ({"torch.float16": "torch.bfloat16"}, "ran in bf16"),
        ],
    ),
}
