import copy

import pytest
import torch
from torch import nn

from ampteach.training.distributed.ranks import on_ranks
from ampteach.training.distributed.sync_bn import synchronise


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("sizes", [(1, 1), (3, 1)])
@pytest.mark.parametrize("offset", [0, 100])
def test_equals_plain_batchnorm_on_the_joined_batch(sizes, offset, device):
    plain = nn.Sequential(nn.BatchNorm2d(3))
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    x, upstream = torch.randn(2, sum(sizes), 3, 4, 4)
    x = x + offset

    def step(model, x, upstream):
        output = model(x := x.clone().requires_grad_())
        output.backward(upstream)
        return output.detach(), x.grad, [p.grad for p in model.parameters()], model.state_dict()

    def on_one_rank(rank, device, model):
        parts = (tensor.split(sizes)[rank].to(device) for tensor in (x, upstream))
        return step(synchronise(model.to(device)), *parts)

    outputs, input_grads, weight_grads, states = zip(
        *on_ranks(on_one_rank, copy.deepcopy(plain), device=torch.device(device)), strict=True
    )
    summed = [a + b for a, b in zip(*weight_grads, strict=True)]
    for state in states:
        joined = torch.cat(outputs), torch.cat(input_grads), summed, state
        torch.testing.assert_close(
            joined, step(copy.deepcopy(plain), x, upstream), atol=2e-4, rtol=1e-4
        )
