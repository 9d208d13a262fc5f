import copy
import math

import pytest
import torch
from support.state import snapshot, unchanged
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampteach.fixes import BatchNormGuard
from ampteach.training.record import all_finite


def warm_layer():
    layer = nn.BatchNorm1d(4)
    layer(torch.randn(32, 4))
    return layer


def test_a_nan_batch_leaves_no_trace_and_backward_still_runs(net):
    model, images = net
    before, guard = snapshot(model), BatchNormGuard(model)
    images[0, 0, 0, 0] = math.inf
    model(images).sum().backward()
    assert unchanged(model, before) and set(guard.rejected.values()) == {1}


def test_a_finite_outlier_is_rejected(net):
    model, images = net
    guard = BatchNormGuard(model)
    images[0] *= 1e4
    model(images)
    assert guard.rejected
    assert max(b.max() for name, b in model.named_buffers() if "var" in name) < 100


def test_healthy_training_is_bit_identical(net):
    model, images = net
    twin, guard = copy.deepcopy(model), BatchNormGuard(model)
    for _ in range(3):
        images = torch.randn_like(images)
        model(images), twin(images)
    assert unchanged(model, twin.state_dict()) and not guard.rejected


def test_a_jump_of_the_mean_alone_is_rejected():
    guard = BatchNormGuard(layer := warm_layer())
    layer(torch.randn(32, 4) + 1e4)
    assert guard.rejected == {"": 1}


def test_a_new_layer_accepts_large_inputs():
    guard = BatchNormGuard(layer := nn.BatchNorm1d(4))
    for _ in range(3):
        layer(1000 * torch.randn(32, 4))
    assert not guard.rejected


def test_a_lasting_change_is_accepted_but_nan_never_is():
    guard = BatchNormGuard(layer := warm_layer(), patience=3)
    for _ in range(6):
        layer(1000 * torch.randn(32, 4))
    assert guard.rejected == {"": 3} and layer.running_var.min() > 1e4
    for _ in range(6):
        layer(torch.full((32, 4), math.nan))
    assert all_finite(layer.buffers())


def test_removal():
    with BatchNormGuard(layer := warm_layer()):
        pass
    layer(torch.full((32, 4), math.nan))
    assert not all_finite(layer.buffers())
    with pytest.raises(ValueError, match="recalibrate_batchnorm"):
        BatchNormGuard(layer)


@pytest.mark.parametrize("bad", [{"max_jump": 1}, {"max_jump": math.nan}, {"patience": 0}])
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        BatchNormGuard(warm_layer(), **bad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_second_forward_pass_of_checkpointing_is_guarded_too(reentrant):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    guard, images = BatchNormGuard(model), torch.zeros(2, 3, 8, 8, requires_grad=True)
    checkpoint(model, images / 0, use_reentrant=reentrant).sum().backward()
    assert (model[1].running_var == 1).all() and guard.rejected == {"1": 2}


def test_it_survives_the_conversion_to_sync_batchnorm_and_can_still_be_removed():
    guard = BatchNormGuard(model := nn.Sequential(warm_layer()))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    model(torch.full((32, 4), math.nan))
    assert isinstance(model[0], nn.SyncBatchNorm)
    assert guard.rejected == {"0": 1} and all_finite(model.buffers())
    guard.remove()
    model(torch.full((32, 4), math.nan))
    assert not all_finite(model.buffers())


@pytest.mark.slow
def test_it_reaches_a_model_that_was_compiled_before():
    torch.compiler.reset()
    compiled = torch.compile(model := nn.Sequential(warm_layer()), backend="aot_eager")
    compiled(torch.randn(32, 4))
    with BatchNormGuard(model) as guard:
        compiled(torch.full((32, 4), math.nan))
    assert guard.rejected == {"0": 1} and all_finite(model.buffers())
    compiled(torch.full((32, 4), math.nan))
    assert not all_finite(model.buffers())
