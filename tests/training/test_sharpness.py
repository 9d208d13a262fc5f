import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ampteach.training.measurements.sharpness import sharpness, stability_bound


@pytest.mark.parametrize("width", [2, 12])
def test_matches_the_full_hessian(width):
    model, x, y = nn.Linear(width, 3, bias=False), torch.randn(20, width), torch.randint(3, (20,))
    hessian = torch.autograd.functional.hessian(
        lambda w: F.cross_entropy(x @ w.view(3, width).T, y), model.weight.detach().flatten()
    )
    expected = torch.linalg.eigvalsh(hessian)[-1].item()
    assert sharpness(model, (x, y)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("share", "diverges"), [(0.97, False), (1.03, True)])
def test_sgd_diverges_just_above_the_bound(share, diverges):
    w = torch.ones((), requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.01, momentum=0.9, nesterov=True)
    for _ in range(200):
        w.grad = share * stability_bound(0.01, 0.9) * w.detach()
        optimizer.step()
    assert (w.abs() > 1) == diverges
