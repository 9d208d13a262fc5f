"""At a high learning rate the attention logits keep growing. In fp16 they also overflow."""

import math

import torch
from torch import Tensor, nn

from ampteach.cases import parameters
from ampteach.cases.declaration import Case, Claim, Runs, Settings, Steps, Variant
from ampteach.cases.measures import accuracy_below, learns
from ampteach.cases.parameters import Choice, Number
from ampteach.cases.probes import serving
from ampteach.precision.device import autocast
from ampteach.training.measurements.attention import AttentionProbe, attention_of
from ampteach.training.record import Run
from ampteach.training.tasks.cipher import cipher_batches, evaluate_decoder, new_decoder, token_loss

FP16_MAX = torch.finfo(torch.float16).max
# Even with QK-norm, the loss stays at chance until a head finds the right key. The gradient noise
# of a smaller batch makes that wait longer, and on some seeds too long for this run.
BATCH_SIZE = 16


class PlainAttention(nn.Module):
    """Attention written out. The matmul comes before the division, as in many models."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        logits = q @ k.mT / math.sqrt(q.shape[-1])
        future = torch.ones(logits.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        return logits.masked_fill(future, -math.inf).softmax(-1) @ v


def train(s: Settings, seed: int, device: torch.device) -> Steps:
    model = new_decoder(seed, device, s.qk_norm)
    # At this learning rate, learned gains can grow until the softmax saturates after all.
    model.block.q_norm.requires_grad_(False)
    model.block.k_norm.requires_grad_(False)
    if s.attention == "plain":
        model.block.attention = PlainAttention()
    optimizer = torch.optim.AdamW(model.parameters(), s.lr, betas=(0.9, 0.95), weight_decay=0)
    scaler = torch.amp.GradScaler(device.type, 1024, enabled=s.precision == "fp16")
    run = Run(model, optimizer)
    with AttentionProbe(model) as probe:
        for tokens, targets in cipher_batches(s.steps, seed, device, size=BATCH_SIZE):
            optimizer.zero_grad()
            with autocast(device, s.precision):
                loss = token_loss(model(tokens), targets)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            run.record(loss, scaler, largest_product=probe.largest_product())
            yield run
    run.metrics = evaluate_decoder(model, s.precision)


def peak_product(run: Run) -> float:
    """The largest finite q·k of a run."""
    return max(filter(math.isfinite, run.history["largest_product"]), default=math.nan)


def outcome(run: Run) -> str:
    step = run.first_nonfinite
    loss = "stays finite" if step is None else f"is first NaN at step {step}"
    return (
        f"The largest q·k is {peak_product(run):,.0f}, the loss {loss}, and held-out accuracy is "
        f"{run.metrics['accuracy']:.0%}."
    )


def _product_at_first_nan(runs: Runs) -> float | None:
    run = runs("broken")
    step = run.first_nonfinite
    return None if step is None else run.history["largest_product"][step]


CASE = Case(
    name="logit_growth",
    parameters=(
        Number("lr", "AdamW's learning rate", 0.15, 1e-6, 2, (0.01, 0.02, 0.05, 0.1, 0.15, 0.3)),
        Choice("qk_norm", "normalise queries and keys, with gains fixed at 1", (False, True)),
        Choice("attention", "plain is written out; fused is one PyTorch call", ("plain", "fused")),
        parameters.precision(),
        parameters.steps(160),
    ),
    controls=("lr", "precision", "attention", "qk_norm"),
    panels=("loss", "largest_product"),
    variants={
        "broken": Variant("fp16", {}),
        "fixed": Variant("fp16, QK-norm", {"qk_norm": True}),
        "fp32": Variant("fp32", {"precision": "fp32"}),
        "bf16": Variant("bf16", {"precision": "bf16"}),
        "fused": Variant("fp16, fused attention", {"attention": "fused"}),
        "low_lr": Variant("fp16, lr 0.01", {"lr": 0.01}),
    },
    train=train,
    outcome=outcome,
    claims=(
        accuracy_below("broken", "in fp16 it fails to learn", 0.6),
        Claim(
            "nan_comes_with_overflow",
            "in fp16 the loss turns NaN, on a step whose q·k is beyond 65,504",
            "largest q·k on that step",
            _product_at_first_nan,
            low=FP16_MAX,
        ),
        accuracy_below("fp32", "in fp32 it fails to learn too", 0.6),
        Claim(
            "fp32_logits_grow",
            "q·k passes 65,504 in fp32 too",
            "largest q·k",
            lambda runs: peak_product(runs("fp32")),
            low=FP16_MAX,
        ),
        Claim(
            "attention_collapses",
            "in fp32 a query ends up giving nearly all of its attention to one key",
            "mean of each query's largest attention weight",
            lambda runs: attention_of(runs("fp32").model).amax(-1).mean().item(),
            low=0.95,
        ),
        accuracy_below("bf16", "in bf16 it fails to learn too", 0.6),
        accuracy_below("fused", "fused attention does not make it learn", 0.6),
        Claim(
            "fused_has_no_nan",
            "fused attention removes the NaN",
            "steps with a non-finite loss",
            lambda runs: sum(not math.isfinite(x) for x in runs("fused").history["loss"]),
            high=0,
        ),
        learns("low_lr", "it learns at a low learning rate", 0.8),
        learns("fixed", "with QK-norm it learns in fp16, at the high learning rate", 0.8),
        Claim(
            "qk_norm_holds_logits",
            "QK-norm keeps q·k below 1,000",
            "largest q·k",
            lambda runs: peak_product(runs("fixed")),
            high=1000,
        ),
        *serving.CLAIMS,
    ),
)
