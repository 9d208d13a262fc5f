"""Weights that are stored in bf16 lose the small updates of fine-tuning to rounding."""

import copy
import functools

import torch
from torch import Tensor, nn

from ampteach import fixes
from ampteach.cases import parameters
from ampteach.cases.declaration import Case, Claim, Runs, Settings, Steps, Variant
from ampteach.cases.measures import accuracy_below, learns
from ampteach.cases.parameters import Choice, Number
from ampteach.cases.probes import nan_step
from ampteach.precision.conditions import conditions
from ampteach.precision.device import autocast, need_bf16
from ampteach.training.networks.decoder import Decoder
from ampteach.training.record import Run
from ampteach.training.tasks.cipher import cipher_batches, evaluate_decoder, new_decoder, token_loss
from ampteach.training.tasks.data import Device

NEW_CIPHER = 1
_LARGE = 2**-3  # from this weight on, bf16's spacing is about ten times the learning rate
_IN_BF16 = ("pure_bf16", "kahan", "stochastic")


@functools.lru_cache(maxsize=4)
def _pretrain(seed: int, device: torch.device) -> Decoder:
    with conditions(device):
        model = new_decoder(seed, device)
        optimizer = torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0)
        for tokens, targets in cipher_batches(60, seed, device, size=16):
            token_loss(model(tokens), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def pretrained_decoder(seed: int = 0, device: Device = "cpu") -> Decoder:
    """A decoder that has learned cipher 0 in fp32. It is trained once, and then copied."""
    return copy.deepcopy(_pretrain(seed, torch.device(device)))


def flat_weights(model: nn.Module) -> Tensor:
    """A copy of every weight, as one vector."""
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def bytes_per_parameter(optimizer: torch.optim.Optimizer) -> float:
    """The memory of the weights, gradients and optimizer state after a step, per parameter."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    held = [t for w in weights for t in (w, w.grad, *optimizer.state[w].values())]
    size = sum(t.nbytes for t in held if isinstance(t, Tensor) and t.ndim > 0)
    return size / sum(weight.numel() for weight in weights)


def _optimizer(s: Settings, model: nn.Module, seed: int) -> torch.optim.Optimizer:
    if s.recipe in ("kahan", "stochastic"):
        return fixes.BF16AdamW(
            model.parameters(), s.lr, weight_decay=0, rounding=s.recipe, seed=seed
        )
    return torch.optim.AdamW(model.parameters(), s.lr, weight_decay=0)


def train(s: Settings, seed: int, device: torch.device) -> Steps:
    if s.recipe != "fp32":
        need_bf16(device)
    precision = "bf16" if s.recipe == "master_weights" else "fp32"
    model = pretrained_decoder(seed, device)
    model.to(torch.bfloat16 if s.recipe in _IN_BF16 else torch.float32)
    optimizer = _optimizer(s, model, seed)
    run = Run(model, optimizer)
    for tokens, targets in cipher_batches(s.steps, seed, device, cipher=NEW_CIPHER):
        optimizer.zero_grad()
        with autocast(device, precision):
            loss = token_loss(model(tokens), targets)
        loss.backward()
        before = flat_weights(model)
        optimizer.step()
        run.record(loss, moved=(flat_weights(model) != before).float().mean())
        yield run
    run.metrics = evaluate_decoder(model, precision, NEW_CIPHER)
    run.metrics["bytes_per_parameter"] = bytes_per_parameter(optimizer)


def outcome(run: Run) -> str:
    return (
        f"Held-out accuracy is {run.metrics['accuracy']:.0%}. The last step changed "
        f"{run.history['moved'][-1]:.0%} of the weights. Training takes "
        f"{run.metrics['bytes_per_parameter']:.0f} bytes per parameter."
    )


def _large_weights_moved(runs: Runs) -> int:
    before = flat_weights(pretrained_decoder(runs.seed, runs.device)).bfloat16()
    return int((flat_weights(runs("broken").model) != before)[before.abs() > _LARGE].sum())


CASE = Case(
    name="pure_bf16",
    parameters=(
        Choice(
            "recipe",
            "how the weights are stored and updated",
            ("pure_bf16", "master_weights", "kahan", "stochastic", "fp32"),
        ),
        Number("lr", "AdamW's learning rate", 1e-4, 1e-7, 1, (1e-5, 5e-5, 1e-4, 2e-4, 4e-4, 1e-3)),
        parameters.steps(300),
    ),
    controls=("lr", "recipe"),
    panels=("loss", "moved"),
    variants={
        "broken": Variant("pure bf16", {}),
        "fixed": Variant("master weights", {"recipe": "master_weights"}),
        "fp32": Variant("fp32", {"recipe": "fp32"}),
        "kahan": Variant("Kahan summation", {"recipe": "kahan"}),
        "stochastic": Variant("stochastic rounding", {"recipe": "stochastic"}),
        "high_lr": Variant("pure bf16, lr × 10", {"lr": 1e-3}),
    },
    train=train,
    outcome=outcome,
    claims=(
        accuracy_below("broken", "with its weights in bf16, fine-tuning falls far behind", 0.6),
        learns("fp32", "it learns in fp32", 0.8),
        learns("fixed", "it learns in bf16 with fp32 master weights", 0.8),
        learns("kahan", "it learns with bf16 weights and Kahan summation", 0.8),
        learns("stochastic", "it learns with bf16 weights and stochastic rounding", 0.8),
        learns("high_lr", "pure bf16 learns at ten times the learning rate", 0.8),
        Claim(
            "twice_the_lr_learns",
            "pure bf16 learns at twice the learning rate",
            "held-out accuracy",
            lambda runs: runs("broken", lr=2e-4).metrics["accuracy"],
            low=0.8,
        ),
        Claim(
            "small_weights_catch_up",
            "given five times the steps, pure bf16 recovers much of the accuracy",
            "held-out accuracy",
            lambda runs: runs("broken", steps=1500).metrics["accuracy"],
            low=0.5,
        ),
        Claim(
            "large_weights_freeze",
            "in pure bf16 no weight above 1/8 ever moves",
            "weights above 1/8 that moved",
            _large_weights_moved,
            high=0,
        ),
        *nan_step.CLAIMS,
    ),
)
