import copy
import pickle
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from ampteach import emulate_cuda
from ampteach.fixes import fp32_island

Pair = namedtuple("Pair", "value index")


@dataclass(frozen=True)
class Box:
    value: torch.Tensor


class Echo(nn.Module):
    def forward(self, *args, **kwargs):
        return args, kwargs


def test_runs_in_fp32_and_keeps_its_keys(net):
    model, images = net
    keys, first = list(model.state_dict()), next(model.eval().children())
    expected = first(images.half().float())
    fp32_island(first)
    with emulate_cuda(), torch.autocast("cpu", torch.float16):
        assert torch.equal(first(images.half()), expected)
        assert model(images).dtype == torch.float16
    assert list(model.state_dict()) == keys


def test_casts_nested_inputs_and_leaves_the_callers_alone():
    x, index, log = torch.ones(1).half(), torch.tensor([1]), []
    given = [{"pair": Pair(x, index)}, Box(x.bfloat16())]
    (nested, same), kwargs = fp32_island(Echo())(given, log, forward=(x, x.double(), "text"))
    assert nested[0]["pair"].value.dtype == nested[1].value.dtype == torch.float32
    assert nested[0]["pair"].index is index and same is log
    assert [t.dtype for t in kwargs["forward"][:2]] == [torch.float32, torch.float64]
    assert given[0]["pair"].value is x


def test_gradients_flow_through_it():
    model = nn.Sequential(nn.Linear(2, 2), fp32_island(nn.Linear(2, 1)))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.ones(1, 2)).sum()
    loss.backward()
    assert model[0].weight.grad.abs().sum() > 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_uses_its_own_weights(clone):
    twin = clone(fp32_island(nn.Linear(1, 1, bias=False)))
    nn.init.constant_(twin.weight, 3)
    assert twin(torch.ones(1).half()).item() == 3


def test_autocast_is_back_after_an_error():
    with torch.autocast("cpu", torch.float16):
        with pytest.raises(RuntimeError):
            fp32_island(nn.Linear(2, 2))(torch.ones(3))
        assert torch.is_autocast_enabled("cpu")


def test_half_weights_are_refused():
    with pytest.raises(ValueError, match=r"call \.float\(\)"):
        fp32_island(nn.Linear(1, 1).half())
