"""Sound training loops, put together from the idioms of real code.

A recipe names one choice for each part of the loop. The first choice of each is the plainest, so
that a failing recipe shrinks to the few choices that matter.
"""

import copy
import math
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from hypothesis import strategies
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler as schedulers
from torch.utils.checkpoint import checkpoint

STEPS, WIDTH, CLASSES, BATCH = 30, 16, 4, 32


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, incoming: -0.1 * incoming)


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x * 16).round() / 16

    @staticmethod
    def backward(ctx, incoming):
        return incoming * (ctx.saved_tensors[0].abs() < 4)


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.first = body, nn.Linear(8, WIDTH)
        self.norm = nn.BatchNorm1d(WIDTH) if body == "batch norm" else nn.LayerNorm(WIDTH)
        self.middle, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        h = self.norm(self.first(x))
        if self.body.endswith("checkpoint"):
            return self.head(checkpoint(self.block, h, use_reentrant=self.body != "checkpoint"))
        return self.head(self.block(h))

    def block(self, h):
        if self.body == "attention":
            h = h + F.scaled_dot_product_attention(*[h[None, None]] * 3, is_causal=True)[0, 0]
        h = F.gelu(self.middle(h))
        if self.body == "dropout":
            return F.dropout(h, 0.1, self.training)
        return Quantise.apply(h) if self.body == "straight-through" else h


def _masked(output, labels):
    kept = torch.arange(len(labels)) % 3 > 0
    return (F.cross_entropy(output, labels, reduction="none") * kept).sum() / kept.sum()


LOSSES = {
    "cross entropy": F.cross_entropy,
    "summed": lambda y, labels: F.cross_entropy(y, labels, reduction="sum") / len(labels),
    "masked": _masked,
    "squares": lambda y, labels: (y - F.one_hot(labels, CLASSES).to(y.dtype)).square().mean(),
    "logistic": lambda y, labels: F.binary_cross_entropy_with_logits(y[:, 0], (labels > 1).to(y)),
    "below zero": lambda y, labels: -y.softmax(-1).gather(1, labels[:, None]).mean(),
}
OPTIMIZERS = {
    "Adam": lambda weights: torch.optim.Adam(weights, 1e-2),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9, weight_decay=1e-4),
    "fused AdamW": lambda weights: torch.optim.AdamW(weights, 1e-2, fused=True),
    "foreach RMSprop": lambda weights: torch.optim.RMSprop(weights, 1e-3, foreach=True),
}
SCHEDULES = {
    "none": None,
    "cosine": lambda optimizer: schedulers.CosineAnnealingLR(optimizer, STEPS),
    "warm-up from 0": lambda optimizer: schedulers.LambdaLR(
        optimizer, lambda i: min(i / 5, (STEPS - i) / (STEPS - 5))
    ),
    "steps": lambda optimizer: schedulers.StepLR(optimizer, 10, 0.1),
    "restarts": lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 10),
}


def _each(change):
    return lambda weights, loop: [change(w, loop) for w in weights if w.grad is not None]


# What is done to the gradients while they may still be scaled, and once they are not.
BEFORE_UNSCALING = {
    "nothing": lambda weights, loop: None,
    "divide by tokens": _each(lambda w, loop: w.grad.div_(30 + loop.i % 3).mul_(32)),
    "multiply by a float": _each(lambda w, loop: w.grad.data.mul_(1 / loop.ranks)),
    "mask": _each(lambda w, loop: w.grad.mul_(torch.arange(w.shape[-1]) % 4 == 0)),
    "zero rows": _each(lambda w, loop: w.grad[1::2].zero_()),
    "centre": _each(lambda w, loop: w.ndim > 1 and w.grad.sub_(w.grad.mean(1, keepdim=True))),
    "log the norm": lambda weights, loop: (
        clip_grad_norm_(weights, math.inf).item()
        if loop.recipe["precision"] != "fp16"
        else nn.utils.get_total_norm([w.grad for w in weights if w.grad is not None]).item()
    ),
    "clip to a scaled bound": lambda weights, loop: clip_grad_norm_(
        weights, loop.bound * loop.scaler.get_scale()
    ),
    "scaled decay": _each(
        lambda w, loop: w.grad.add_(w.data, alpha=1e-3 * loop.scaler.get_scale())
    ),
}
AFTER_UNSCALING = {
    "nothing": None,
    "clip the norm": lambda weights, loop: clip_grad_norm_(weights, loop.bound),
    "clip values": lambda weights, loop: clip_grad_value_(weights, 0.05),
    "normalise": _each(lambda w, loop: w.grad.div_(w.grad.norm() + 1e-6).mul_(0.1)),
    "decay": _each(lambda w, loop: w.grad.add_(w.data.sign(), alpha=1e-4)),
    "noise": _each(lambda w, loop: w.grad.add_(1e-3 * torch.randn_like(w))),
}
CHOICES = {
    "precision": ["fp16", "bf16", "fp32"],
    "scale": [65536.0, 1024.0, 32.0, 2.0**19],
    "growth": [2000, 4],
    "body": ["plain", "batch norm", "dropout", "attention", "straight-through", "checkpoint"],
    "loss": list(LOSSES),
    "loss is computed": ["inside autocast", "after it", "after it, in fp32"],
    "term": ["none", "weights", "ramped", "teacher", "reversed", "penalty", "second pass"],
    "micro-batches": [1, 2, 3],
    "averaging": ["before scaling", "after scaling", "of the gradients"],
    "zeroing": ["first", "last", "in place", "by the model", "by hand"],
    "before unscaling": list(BEFORE_UNSCALING),
    "after unscaling": list(AFTER_UNSCALING),
    "optimizer": list(OPTIMIZERS),
    "optimizers": ["one", "one for each part", "two models"],
    "schedule": list(SCHEDULES),
    "schedule moves": ["always", "after an update"],
    "freezing": ["none", "first layer", "thawed later", "frozen later"],
    "between steps": ["nothing", "log", "validate", "average", "resume", "roll back", "new phase"],
    "watch is given": ["everything", "nothing", "the model"],
}
CHOICES["body"].append("reentrant checkpoint")
recipes = strategies.fixed_dictionaries({k: strategies.sampled_from(v) for k, v in CHOICES.items()})


class Loop:
    bound, ranks = 0.5, 2.0

    def __init__(self, recipe):
        self.recipe, self.notes = recipe, []
        count = 2 if recipe["optimizers"] == "two models" else 1
        self.models = nn.ModuleList(Net(recipe["body"]) for _ in range(count))
        self.twin = copy.deepcopy(self.models[0]).requires_grad_(False).eval()
        self.models[0].first.requires_grad_(recipe["freezing"] in ("none", "frozen later"))
        self.build()

    def build(self):
        recipe, first = self.recipe, self.models[0]
        parts = [[*model.parameters()] for model in self.models]
        if recipe["optimizers"] == "one for each part":
            parts = [
                [w for w in first.parameters() if (w.ndim > 1) == big] for big in (True, False)
            ]
        self.optimizers = [OPTIMIZERS[recipe["optimizer"]](part) for part in parts]
        schedule = SCHEDULES[recipe["schedule"]]
        self.schedules = [schedule(optimizer) for optimizer in self.optimizers if schedule]
        self.scaler = torch.amp.GradScaler(
            "cpu",
            recipe["scale"],
            growth_interval=recipe["growth"],
            enabled=recipe["precision"] == "fp16",
        )

    def autocast(self):
        dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(self.recipe["precision"])
        return torch.autocast("cpu", dtype) if dtype else nullcontext()

    def losses(self, model):
        recipe, term, scaler = self.recipe, self.recipe["term"], self.scaler
        penalised = term == "penalty" and recipe["body"] in ("plain", "batch norm", "dropout")
        x = torch.randn(BATCH, 8, requires_grad=penalised or recipe["body"].startswith("reentrant"))
        labels, where = x[:, :CLASSES].argmax(1), recipe["loss is computed"]
        with self.autocast():
            output = model(x)
        with self.autocast() if where == "inside autocast" else nullcontext():
            loss = LOSSES[recipe["loss"]](output.float() if "fp32" in where else output, labels)
        output = output.float()
        if term == "weights":
            loss = loss + 1e-4 * sum(w.square().sum() for w in model.parameters())
        elif term == "ramped":
            loss = loss + min(self.i / 10, 1) * 0.1 * output.square().mean()
        elif term == "teacher":
            with torch.no_grad(), self.autocast():
                target = self.twin(x)
            loss = loss + 0.1 * F.mse_loss(output, target.float())
        elif term == "reversed":
            loss = loss + 0.1 * Reverse.apply(output).tanh().mean()
        elif penalised and self.i % 4 == 1:
            (slope,) = torch.autograd.grad(scaler.scale(output.mean()), x, create_graph=True)
            loss = loss + (slope * (1.0 / scaler.get_scale())).square().sum()
        yield loss
        if term == "second pass":
            with self.autocast():
                again = model(x).float()
            yield 0.1 * again.square().mean()

    def zero(self, model, optimizers):
        how = self.recipe["zeroing"]
        for owner in [model] if how == "by the model" else optimizers if how != "by hand" else ():
            owner.zero_grad(set_to_none=how != "in place")
        for weight in model.parameters() if how == "by hand" else ():
            weight.grad = None

    def update(self, model, optimizers):
        recipe, scaler, weights = self.recipe, self.scaler, list(model.parameters())
        count, averaging = recipe["micro-batches"], recipe["averaging"]
        if recipe["zeroing"] != "last":
            self.zero(model, optimizers)
        for _ in range(count):
            for loss in self.losses(model):
                scaled = scaler.scale(loss / count if averaging == "before scaling" else loss)
                (scaled / count if averaging == "after scaling" else scaled).backward()
        if averaging == "of the gradients":
            torch._foreach_div_([w.grad for w in weights if w.grad is not None], count)
        BEFORE_UNSCALING[recipe["before unscaling"]](weights, self)
        if edit := AFTER_UNSCALING[recipe["after unscaling"]]:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            edit(weights, self)
        for optimizer in optimizers:
            scaler.step(optimizer)
        if recipe["zeroing"] == "last":
            self.zero(model, optimizers)

    def step(self, i):
        recipe, self.i = self.recipe, i
        if i == 12 and recipe["freezing"].endswith("later"):
            self.models[0].first.requires_grad_(recipe["freezing"] == "thawed later")
        for k, model in enumerate(self.models):
            self.update(
                model, self.optimizers[k : k + 1] if len(self.models) > 1 else self.optimizers
            )
        gated = recipe["schedule moves"] == "after an update"
        before = self.scaler.get_scale() if gated else 0
        self.scaler.update()
        for schedule in self.schedules if not gated or self.scaler.get_scale() >= before else ():
            schedule.step()
        self.between(recipe["between steps"], i)

    def parts(self):
        return [self.models, *self.optimizers, *self.schedules, self.scaler]

    def between(self, what, i):
        if what == "log":
            self.notes.append(self.scaler.get_scale())
        elif what == "validate" and i % 10 == 9:
            with torch.inference_mode(), self.autocast():
                self.notes += [self.models[0].eval()(torch.randn(BATCH, 8)).sum() for _ in range(3)]
            self.models.train()
        elif what == "average":
            for mean, weight in zip(
                self.twin.parameters(), self.models[0].parameters(), strict=True
            ):
                mean.lerp_(weight.detach(), 0.1)
        elif what == "new phase" and i == 15:
            self.build()
        elif what in ("resume", "roll back") and i % 8 == 7:
            if what == "resume" or not self.notes:
                self.notes = copy.deepcopy([part.state_dict() for part in self.parts()])
            self.build()
            for part, state in zip(self.parts(), copy.deepcopy(self.notes), strict=True):
                part.load_state_dict(state)
