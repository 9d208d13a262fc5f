"""Train with a reader's own loss scaler beside GradScaler, and say where they part."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ampteach.cases.scaler_habits import new_classifier
from ampteach.precision.conditions import conditions
from ampteach.precision.device import autocast
from ampteach.training.data import fashion_batches

_STEPS, _FIRST_SCALE, _INTERVAL = 200, 2.0**22, 25


def matches_gradscaler(scaler_class: Callable[..., Any], device: torch.device) -> bool:
    """Whether the class gives GradScaler's scale and weights on every step. Prints a verdict."""
    try:
        with conditions(device):
            problem = _first_difference(scaler_class(_FIRST_SCALE, _INTERVAL), device)
    except NotImplementedError:
        problem = "Not written yet: a method still raises NotImplementedError."
    print(problem or f"Same scale and same weights as GradScaler on all {_STEPS} steps.")
    return problem is None


def _first_difference(own: Any, device: torch.device) -> str | None:
    stock = torch.amp.GradScaler(device.type, _FIRST_SCALE, growth_interval=_INTERVAL)
    models = [new_classifier(device=device) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9) for model in models]
    for step, (images, labels) in enumerate(fashion_batches(_STEPS, device=device)):
        before = stock.get_scale()
        for model, optimizer, scaler in zip(models, optimizers, (stock, own), strict=True):
            optimizer.zero_grad()
            with autocast(device, "fp16"):
                loss = F.cross_entropy(model(images), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        after = stock.get_scale()
        did = "skipped the update" if after < before else "unscaled the gradients and applied them"
        pairs = zip(models[0].parameters(), models[1].parameters(), strict=True)
        if not all(torch.equal(theirs, yours) for theirs, yours in pairs):
            return f"Step {step}: your weights differ. GradScaler {did}."
        if own.value != after:
            return (
                f"Step {step}: your scale is {own.value:g}. GradScaler {did}, "
                f"and its scale went from {before:g} to {after:g}."
            )
    return None
