import copy
import pickle

import pytest
import torch
from support.state import snapshot, unchanged
from torch import nn

from ampteach.fixes import freeze_batchnorm, unfreeze_batchnorm
from ampteach.training.networks.models import batchnorms


def test_train_does_not_undo_it(net):
    model, images = net
    before = snapshot(model)
    freeze_batchnorm(model).eval().train()
    model(images).sum().backward()
    assert model.training and unchanged(model, before)
    assert all(not bn.training and bn.weight.grad is None for bn in batchnorms(model))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_frozen_and_independent(clone):
    model = freeze_batchnorm(nn.Sequential(nn.BatchNorm1d(2)))
    twin = clone(model)
    unfreeze_batchnorm(model)
    assert not twin.train()[0].training
    assert model[0].training and model[0].weight.requires_grad


def test_affine_can_go_on_training():
    layer = freeze_batchnorm(nn.BatchNorm1d(2), affine=False)
    layer(torch.randn(4, 2)).sum().backward()
    assert layer.bias.grad is not None and layer.num_batches_tracked == 0


def test_nothing_to_freeze():
    with pytest.raises(ValueError, match="no BatchNorm"):
        freeze_batchnorm(nn.Linear(1, 1))
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False))
    with pytest.raises(ValueError, match="track_running_stats"):
        freeze_batchnorm(model)
    assert model[0].training


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy])
def test_it_survives_the_conversion_to_sync_batchnorm(clone):
    model = nn.Sequential(nn.Sequential(nn.BatchNorm1d(2)), nn.BatchNorm1d(2))
    freeze_batchnorm(model[0])
    model = nn.SyncBatchNorm.convert_sync_batchnorm(clone(model).double()).train()
    assert isinstance(model[0][0], nn.SyncBatchNorm)
    assert not model[0][0].training and model[1].training
    assert unfreeze_batchnorm(model).train()[0][0].training


def test_an_unrelated_layer_in_its_place_is_not_frozen():
    model = freeze_batchnorm(nn.Sequential(nn.BatchNorm1d(2)))
    model[0] = nn.BatchNorm1d(2)
    assert model.train()[0].training
