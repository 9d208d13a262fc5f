"""How sharply the loss curves, and how much of that an optimizer can take."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.training.tasks.data import Batch


def stability_bound(lr: float, momentum: float) -> float:
    """The sharpness above which SGD with Nesterov momentum diverges on a quadratic."""
    return (2 + 2 * momentum) / ((1 + 2 * momentum) * lr)


def sharpness(model: nn.Module, batch: Batch, iterations: int = 20) -> float:
    """The largest eigenvalue of the cross-entropy's Hessian in the trainable weights.

    Lanczos iteration on a copy of the model, in the mode that each layer is in. The estimate is
    from below, and far too low with under ten iterations.
    """
    probe = copy.deepcopy(model)
    weights = [p for p in probe.parameters() if p.requires_grad]
    loss = F.cross_entropy(probe(batch[0]), batch[1])
    gradient = _flat(torch.autograd.grad(loss, weights, create_graph=True))
    if not gradient.isfinite().all():
        return float("nan")
    vector = torch.randn(len(gradient), generator=torch.Generator().manual_seed(0)).to(gradient)
    basis, products = [], []
    for _ in range(min(iterations, len(gradient))):
        basis.append(vector / vector.norm())
        products.append(_flat(torch.autograd.grad(gradient, weights, basis[-1], retain_graph=True)))
        known, vector = torch.stack(basis), products[-1]
        for _ in range(2):  # once leaves rounding errors that grow
            vector = vector - known.T @ (known @ vector)
        if vector.norm() <= 1e-6 * products[-1].norm():
            break
    return torch.linalg.eigvalsh(torch.stack(basis) @ torch.stack(products).T)[-1].item()


def _flat(parts: tuple[Tensor, ...]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])
