"""LBFGS without a line search goes non-finite, in fp32 and on a convex problem."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.cases import parameters
from ampteach.cases.declaration import Case, Claim, Runs, Settings, Steps, Variant
from ampteach.cases.parameters import Choice, Number
from ampteach.training.networks.models import seeded
from ampteach.training.record import Run
from ampteach.training.tasks.data import Batch, Device


def poisson_problem(
    intercept: float = 6.0, seed: int = 0, device: Device = "cpu"
) -> tuple[nn.Linear, Batch, Batch]:
    """An untrained model of the log of a count, 128 points to fit it to, and 128 held out."""
    with seeded(seed):
        model, x = nn.Linear(2, 1), torch.randn(256, 2)
        counts = torch.poisson((intercept + x @ torch.tensor([[0.5], [-0.3]])).exp())
    x, counts = x.to(device), counts.to(device)
    return model.to(device), (x[:128], counts[:128]), (x[128:], counts[128:])


def deviance(log_rate: Tensor, counts: Tensor) -> Tensor:
    """Poisson loss, shifted so that a perfect prediction scores 0 and the true model about 1."""
    best = counts - torch.xlogy(counts, counts)
    return 2 * (F.poisson_nll_loss(log_rate, counts) - best.mean())


def train(s: Settings, seed: int, device: torch.device) -> Steps:
    model, (x, counts), held_out = poisson_problem(s.intercept, seed, device)
    search = "strong_wolfe" if s.line_search else None
    optimizer = torch.optim.LBFGS(model.parameters(), s.lr, s.max_iter, 25, line_search_fn=search)
    run = Run(model, optimizer)

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = deviance(model(x), counts)
        loss.backward()
        return loss

    for _ in range(s.steps):
        run.record(optimizer.step(closure))
        yield run
    run.metrics = {"eval_loss": deviance(model(held_out[0]), held_out[1]).item()}


def outcome(run: Run) -> str:
    if run.first_nonfinite is not None:
        return f"The loss was non-finite from step {run.first_nonfinite} on."
    return f"The held-out loss is {run.metrics['eval_loss']:.3g}; the true model scores about 1."


def _scaler_refuses(runs: Runs) -> bool:
    model, (x, counts), _ = poisson_problem(seed=runs.seed, device=runs.device)
    optimizer = torch.optim.LBFGS(model.parameters())
    scaler = torch.amp.GradScaler(runs.device.type)
    scaler.scale(deviance(model(x), counts)).backward()
    try:
        scaler.step(optimizer, closure=lambda: deviance(model(x), counts))
    except RuntimeError as error:
        return "Closure" in str(error)
    return False


CASE = Case(
    name="lbfgs",
    parameters=(
        Number("intercept", "logarithm of the typical count", 6.0, 0, 8, (0, 1, 2, 3, 4, 5, 6, 7)),
        Number("lr", "learning rate", 1.0, 1e-4, 10, (0.001, 0.01, 0.1, 0.3, 1)),
        Choice("line_search", "strong Wolfe line search", (False, True)),
        Number("max_iter", "iterations in each step", 20, 1, 100),
        parameters.steps(10),
    ),
    controls=("intercept", "lr", "line_search"),
    panels=("loss",),
    variants={
        "broken": Variant("no line search", {}),
        "fixed": Variant("line search", {"line_search": True}),
        "low_lr": Variant("lr 0.1", {"lr": 0.1}),
    },
    train=train,
    outcome=outcome,
    claims=(
        Claim(
            "broken_is_nonfinite",
            "without a line search the loss goes non-finite, in fp32",
            "first non-finite step",
            lambda runs: runs("broken").first_nonfinite,
        ),
        Claim(
            "fixed_fits",
            "with a line search it fits the data",
            "held-out loss, about 1 for the true model",
            lambda runs: runs("fixed").metrics["eval_loss"],
            high=2,
        ),
        Claim(
            "low_lr_fails",
            "a tenth of the lr does not help",
            "1 if the held-out loss is non-finite or above 1,000",
            lambda runs: not runs("low_lr").metrics["eval_loss"] <= 1000,
            low=1,
        ),
        Claim(
            "scaler_refuses_closure",
            "GradScaler refuses LBFGS's closure",
            "1 if it raises",
            _scaler_refuses,
            low=1,
        ),
    ),
)
