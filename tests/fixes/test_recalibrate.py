import math

import pytest
import torch
from support.state import snapshot, unchanged
from torch import nn

from ampteach.fixes import freeze_batchnorm, recalibrate_batchnorm
from ampteach.training.networks.models import batchnorms
from ampteach.training.record import all_finite


def test_repairs_a_poisoned_model_and_changes_nothing_else(net):
    model, images = net
    weights = [p.clone() for p in model.parameters()]
    momenta = [bn.momentum for bn in batchnorms(model)]
    model(images * math.nan)
    recalibrate_batchnorm(model.eval(), [(images, "labels")])
    assert all_finite([model(images), *model.buffers()])
    assert all(map(torch.equal, model.parameters(), weights))
    assert [bn.momentum for bn in batchnorms(model)] == momenta
    assert not any(module.training for module in model.modules())


def test_is_the_plain_average_with_dropout_off():
    model, data = nn.Sequential(nn.Dropout(0.9), nn.BatchNorm1d(3)), torch.randn(4, 16, 3)
    recalibrate_batchnorm(model, iter(data))
    torch.testing.assert_close(model[1].running_mean, data.mean((0, 1)))
    torch.testing.assert_close(model[1].running_var, data.var(1).mean(0))


def test_frozen_layers_keep_their_statistics():
    model = nn.Sequential(freeze_batchnorm(nn.BatchNorm1d(3)), nn.BatchNorm1d(3))
    model[0].running_mean.fill_(7)
    with pytest.warns(UserWarning, match="not recalibrated: 1 of 2"):
        recalibrate_batchnorm(model, [torch.randn(16, 3)])
    assert model[0].running_mean.eq(7).all() and model[1].running_mean.max() < -5


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "empty"),
        ([torch.full((4, 3), math.nan)], "non-finite"),
        ([torch.ones(4, 3), torch.ones(4, 5)], "running_mean"),
        (torch.ones(4, 3), "one tensor"),
    ],
)
def test_a_failure_loses_nothing(batches, message):
    layer = nn.BatchNorm1d(3)
    layer(torch.randn(8, 3))
    before = snapshot(layer)
    with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
        recalibrate_batchnorm(layer, batches)
    assert unchanged(layer, before) and layer.momentum == 0.1


def test_the_average_of_many_batches_is_right_in_bf16_buffers():
    layer = nn.BatchNorm1d(4).bfloat16()
    batches = [(torch.randn(64, 4) + 2 + (step >= 300)).bfloat16() for step in range(600)]
    recalibrate_batchnorm(layer, batches)
    assert (layer.running_mean - 2.5).abs().max() < 0.03 > (layer.running_var - 1).abs().max()
