import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from ampteach import fixes


def test_a_kept_module_is_never_rounded():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model[1].running_mean += 1 / 3
    keys = list(model.state_dict())
    fixes.cast_except(model, torch.bfloat16, ["1"])
    assert torch.equal(model[1].running_mean, torch.full((4,), 1 / 3))
    assert [layer.weight.dtype for layer in model] == [
        torch.bfloat16,
        torch.float32,
        torch.bfloat16,
    ]
    assert model(torch.randn(8, 4).bfloat16()).dtype == torch.bfloat16
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize("narrow", [True, False])
def test_an_output_that_does_not_fit(narrow):
    model = nn.Sequential(nn.Linear(4, 4), nn.Softsign(), nn.Linear(4, 2))
    model[0].weight.data *= 1e7
    fixes.cast_except(model, torch.float16, "0", narrow=narrow)
    assert model(torch.randn(8, 4).half()).isfinite().all() != narrow


@pytest.mark.parametrize("keep", [["1"], []])
def test_a_complex_buffer_is_left_alone(keep):
    model, turns = nn.Sequential(nn.Linear(2, 2), nn.Identity()), torch.tensor([0.6 + 0.8j])
    model[1].register_buffer("turns", turns.clone())
    fixes.cast_except(model, torch.bfloat16, keep)
    assert torch.equal(model[1].turns, turns)


@pytest.mark.parametrize("keep", ["0", "2"])
def test_a_tied_weight_stays_tied_and_unrounded(keep):
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5, bias=False))
    model[2].weight = model[0].weight
    exact, table = model(torch.arange(5)), model[0].weight.clone()
    fixes.cast_except(model, torch.bfloat16, keep)
    assert model[2].weight is model[0].weight and torch.equal(model[0].weight, table)
    torch.testing.assert_close(model(torch.arange(5)), exact.bfloat16(), atol=0.05, rtol=0.02)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.layers = nn.ModuleList([nn.Linear(4, 4)])

    def forward(self, x):
        return self.layers[0](self.block(x))


@pytest.mark.parametrize("keep", [["layers"], ["block", "block.0"], ["block.0", "block"], [""]])
def test_it_keeps_a_list_or_a_module_with_its_child(keep):
    model, x = Stack(), torch.randn(3, 4).bfloat16()
    exact = copy.deepcopy(model)
    fixes.cast_except(model, torch.bfloat16, keep)
    torch.testing.assert_close(model(x), exact(x.float()).bfloat16(), atol=0.01, rtol=0.02)
    if "block" in keep:
        assert torch.equal(model.block(x), exact.block(x.float()).bfloat16())


@dataclass
class Output:
    hidden: torch.Tensor


class Boxing(nn.Linear):
    def forward(self, x):
        return Output(super().forward(x))


def test_a_kept_module_is_fp32_under_autocast_and_its_dataclass_is_cast_back():
    layer, x = Boxing(64, 64), torch.randn(8, 64)
    expected = layer(x).hidden.bfloat16()
    fixes.cast_except(layer, torch.bfloat16, [""])
    with torch.autocast("cpu"):
        assert torch.equal(layer(x).hidden, expected)


def test_a_wide_output_passes_a_layer_norm_and_reaches_a_recurrent_layer():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GRU(4, 2))
    model[0].weight.data *= 1e7
    exact = model(x := torch.randn(8, 4))[0]
    fixes.cast_except(model, torch.float16, "0", narrow=False)
    torch.testing.assert_close(model(x.half())[0], exact.half(), atol=0.01, rtol=0.01)


def test_gradients_keep_their_weights_dtype():
    (model := Stack())(torch.ones(4)).sum().backward()
    fixes.cast_except(model, torch.bfloat16, "block")
    assert all(weight.grad.dtype == weight.dtype for weight in model.parameters())


@pytest.mark.parametrize(
    ("dtype", "keep", "error"),
    [(torch.int8, [], ValueError), (torch.half, ["block", "blok"], AttributeError)],
)
def test_after_bad_arguments_the_model_is_as_it_was(dtype, keep, error):
    with pytest.raises(error, match=r"int8|blok"):
        fixes.cast_except(model := Stack(), dtype, keep)
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kept_modules_output_follows_a_later_cast_of_the_model(dtype):
    model = fixes.cast_except(Stack(), torch.float16, "block").to(dtype)
    assert model(torch.full((4,), 1e7, dtype=dtype)).isfinite().all()
