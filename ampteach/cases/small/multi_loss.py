"""A second loss diverges and the loss scale collapses. Even weakened, it stops the first loss."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach import fixes
from ampteach.cases import parameters
from ampteach.cases.declaration import Case, Claim, Runs, Settings, Steps, Task, Variant
from ampteach.cases.measures import explodes, learns, learns_nothing
from ampteach.cases.parameters import Choice, Number, show
from ampteach.precision.device import autocast
from ampteach.training.networks.models import SmallAlexNet, seeded
from ampteach.training.record import Run, all_finite
from ampteach.training.tasks.data import Device, fashion_batches, fashion_stream, on_device
from ampteach.training.tasks.evaluate import evaluate


def new_model(seed: int = 0, device: Device = "cpu") -> SmallAlexNet:
    """An untrained classifier that returns its logits and three inner layers' features."""
    with seeded(seed):
        return SmallAlexNet().to(device)


def contrastive_loss(features: list[Tensor], labels: Tensor, form: str = "hinge") -> Tensor:
    """Pull the features of one class together, and push those of different classes apart."""
    _FORM.check(form)
    same = F.pdist(labels[:, None].float()) == 0  # for each pair of images
    other = ~same
    terms = []
    for feature in features:
        x = feature.flatten(1)
        if form == "normalised":
            x = F.normalize(x)
        elif form == "pull":
            x = x.relu()
        d = F.pdist(x).pow(2)
        term = _mean(d, same)
        if form == "pull_minus_push":
            term = term - _mean(d, other)
        elif form != "pull":
            term = term + _mean((1 - d).relu(), other)
        terms.append(term)
    return torch.stack(terms).sum()


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


SMALL = Task(
    model=lambda s, seed: new_model(seed),
    batches=lambda s, seed: fashion_stream(s.steps, seed),
    evaluate=lambda s, model: evaluate(model),
)


def train(s: Settings, seed: int, device: torch.device, task: Task = SMALL) -> Steps:
    model = task.model(s, seed).to(device)
    shared = [p for name in ("conv2", "conv3") for p in model.get_submodule(name).parameters()]
    optimizer = torch.optim.SGD(model.parameters(), s.lr, momentum=0.9, weight_decay=1e-4)
    second = torch.optim.SGD(shared, s.lr / 10, momentum=0.9, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(device.type, enabled=s.precision == "fp16")
    run = Run(model, optimizer)
    for images, labels in on_device(task.batches(s, seed), device):
        optimizer.zero_grad()
        with autocast(device, s.precision):
            logits, features = model(images)
            main = F.cross_entropy(logits, labels)
            contrastive = contrastive_loss(features, labels, s.form)
        loss = main + s.weight * contrastive if s.weight else main
        if s.weight and s.balance:
            loss = fixes.balance_losses(main, s.weight * contrastive, model.parameters(), s.balance)
        if s.optimizers == "two_apart":
            own = torch.autograd.grad(scaler.scale(loss - main), shared, retain_graph=True)
            scaler.scale(main).backward()
            scaler.step(optimizer)
            for weight, gradient in zip(shared, own, strict=True):
                weight.grad = gradient
            scaler.step(second)
        else:  # one backward call for each loss would leave this same sum in .grad
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            gradients = (p.grad for p in model.parameters() if p.grad is not None)
            if s.optimizers == "two" and (not scaler.is_enabled() or all_finite(gradients)):
                second.step()  # scaler.step(second) would unscale the shared gradients again
        scaler.update()
        run.record(loss, scaler, main=main, contrastive=contrastive)
        yield run
    run.metrics = task.evaluate(s, model)


def outcome(run: Run) -> str:
    accuracy = f"held-out accuracy is {run.metrics['accuracy']:.0%}"
    if run.first_nonfinite is not None:
        scale = run.history["scale"][-1]
        fell = f", and the scale fell to {show(scale)}" if scale < 1 else ""
        return f"The loss diverged: it was non-finite at step {run.first_nonfinite}{fell}."
    if run.exploded_at is not None:
        return f"The loss was ten times its first value at step {run.exploded_at}; {accuracy}."
    if run.metrics["accuracy"] < 0.3:
        return f"No divergence, but the main task does not learn: {accuracy} (chance is 10%)."
    return f"The main task learns: {accuracy}."


def _gradient_ratio(runs: Runs) -> float:
    model = new_model(runs.seed, runs.device)
    ((images, labels),) = fashion_batches(1, runs.seed, runs.device)
    logits, features = model(images)
    losses = {
        "main": F.cross_entropy(logits, labels),
        "extra": 0.1 * contrastive_loss(features, labels, "pull"),
    }
    norms = fixes.measure_loss_gradients(losses, model.parameters()).norms
    return norms["extra"] / norms["main"]


def _nan_weights_after(overflows: int, runs: Runs) -> int:
    """Feed a linear model batches that overflow fp16, then a clean one; count its NaN weights."""
    with seeded(runs.seed):
        model = nn.Sequential(nn.Flatten(), nn.Linear(196, 10)).to(runs.device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(runs.device.type)
    for step, (images, labels) in enumerate(fashion_batches(overflows + 1, runs.seed, runs.device)):
        optimizer.zero_grad()
        with autocast(runs.device, "fp16"):
            loss = F.cross_entropy(model(images * (1e6 if step < overflows else 1)), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return sum(int(p.isnan().sum()) for p in model.parameters())


_FORM = Choice(
    "form", "form of the contrastive loss", ("hinge", "normalised", "pull", "pull_minus_push")
)
_PULL = {"form": "pull", "weight": 0.1}

CASE = Case(
    name="multi_loss",
    parameters=(
        Number(
            "weight",
            "weight of the contrastive loss",
            5.0,
            0,
            1000,
            (0, 0.001, 0.01, 0.1, 0.3, 1, 2, 5, 10, 20),
        ),
        Number("lr", "learning rate", 0.01, 1e-6, 1, (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1)),
        _FORM,
        Choice(
            "optimizers",
            "a second optimizer updates conv2 and conv3",
            ("one", "two", "two_apart"),
        ),
        Number(
            "balance",
            "limit on contrastive / main gradient norm",
            0.0,
            0,
            100,
            (0, 0.03, 0.1, 0.3, 1, 3),
            "off",
        ),
        parameters.precision(),
        parameters.steps(100),
    ),
    controls=("weight", "lr", "balance", "form", "optimizers"),
    panels=("main", "contrastive", "scale"),
    variants={
        "broken": Variant("fp16", {}),
        "fixed": Variant("normalised hinge", {"form": "normalised"}),
        "fp32": Variant("fp32", {"precision": "fp32"}),
        "bf16": Variant("bf16", {"precision": "bf16"}),
        "main_only": Variant("cross-entropy alone", {"weight": 0}),
        "low_lr": Variant("lr / 10", {"lr": 0.001}),
        "balanced": Variant("balanced gradients", {"balance": 0.1}),
        "one_optimizer": Variant("one optimizer", _PULL),
        "two_optimizers": Variant("two optimizers, shared .grad", _PULL | {"optimizers": "two"}),
        "kept_apart": Variant(
            "two optimizers, separate gradients", _PULL | {"optimizers": "two_apart"}
        ),
    },
    train=train,
    outcome=outcome,
    claims=(
        explodes("broken", "the loss runs away"),
        learns("fixed", "with the normalised hinge the main task learns", 0.4),
        explodes("fp32", "it runs away in fp32 too"),
        explodes("bf16", "it runs away in bf16 too"),
        learns("main_only", "cross-entropy alone learns", 0.4),
        Claim(
            "scale_collapses",
            "the runaway usually takes the scale all the way to 0",
            "scale after 200 steps",
            lambda runs: runs("broken", steps=200).history["scale"][-1],
            high=0,
            usually=True,
        ),
        Claim(
            "silent_nan",
            "at scale 2^-128 a clean batch writes NaN into the weights",
            "NaN weights after 144 overflows",
            lambda runs: _nan_weights_after(144, runs),
            low=1,
        ),
        Claim(
            "no_nan_one_step_earlier",
            "at 2^-127 it does not",
            "NaN weights after 143 overflows",
            lambda runs: _nan_weights_after(143, runs),
            high=0,
        ),
        Claim(
            "low_lr_stays_finite",
            "a tenth of the lr usually ends the NaN",
            "1 if every loss is finite",
            lambda runs: runs("low_lr").first_nonfinite is None,
            low=1,
            usually=True,
        ),
        learns_nothing("low_lr", "but the main task does not learn"),
        learns_nothing("two_optimizers", "nor does it with two optimizers on shared gradients"),
        learns_nothing("one_optimizer", "which is no different from one optimizer"),
        learns("kept_apart", "it learns when the gradients are really kept apart", 0.4),
        Claim(
            "extra_gradient_dominates",
            "even at weight 0.1 the contrastive gradient is the larger",
            "contrastive / main gradient norm at step 0",
            _gradient_ratio,
            low=2,
        ),
        learns("balanced", "with balanced gradients the main task learns", 0.4),
    ),
)
