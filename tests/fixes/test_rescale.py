import dataclasses
from types import SimpleNamespace

import pytest
import torch
from support.state import snapshot, unchanged
from torch import nn
from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

from ampteach.fixes import rescale_filters
from ampteach.training.networks.models import batchnorms


def test_same_function_with_unit_variance(net):
    model, images = net
    other = torch.randn_like(images)
    before = model.eval()(other)
    rescale_filters(model.train(), images)
    assert model.training
    torch.testing.assert_close(model.eval()(other), before, atol=1e-3, rtol=1e-3)
    assert all((bn.running_var - 1).abs().max() < 0.01 for bn in batchnorms(model))


def test_the_threads_architecture_which_returns_a_dictionary():
    model, images = deeplabv3_mobilenet_v3_large(weights_backbone=None), torch.randn(4, 3, 64, 64)
    torch.optim.swa_utils.update_bn([images], model)
    before = model.eval()(images)["out"]
    after = rescale_filters(model, images)(images)["out"]
    assert (after - before).norm() < 1e-3 * before.norm()


@dataclasses.dataclass(slots=True)
class Output:
    y: torch.Tensor


@pytest.mark.parametrize(
    "wrap",
    [lambda y: y, Output, lambda y: SimpleNamespace(y=[y]), lambda y: y.tolist(), lambda y: None],
)
def test_a_filter_with_a_second_user_is_refused_and_restored(wrap):
    class Branch(nn.Sequential):
        def forward(self, x):
            return wrap(self[1](y := self[0](x)) + 0.05 * y)

    model = Branch(nn.Linear(3, 3), nn.BatchNorm1d(3))
    model[1].running_var.fill_(0.01)
    before = snapshot(model)
    with pytest.raises(ValueError, match="nothing was changed"):
        rescale_filters(model, torch.randn(4, 3))
    assert unchanged(model, before)


def test_tf32_and_autocast_do_not_pass_for_a_change():
    class Coarse(nn.Linear):
        def forward(self, x):  # as a GPU does while TF32 is on, only more so
            exact = torch.backends.cuda.matmul.fp32_precision == "ieee"
            return x @ (self.weight if exact else self.weight.bfloat16().float()).T

    model = nn.Sequential(Coarse(64, 64, bias=False), nn.BatchNorm1d(64))
    model[1].running_var.uniform_(0.1, 0.9)
    torch.backends.cuda.matmul.fp32_precision = before = "tf32"  # the fixture puts it back
    with torch.autocast("cpu"):
        rescale_filters(model, torch.randn(4, 64))
    assert model[1].running_var.min() > 0.99
    assert torch.backends.cuda.matmul.fp32_precision == before
