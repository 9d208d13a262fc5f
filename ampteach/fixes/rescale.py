"""Rescale filters so that frozen BatchNorm no longer multiplies the learning rate."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
_BATCHNORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_FILTERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


@torch.no_grad()
def rescale_filters(model: M, example: Any) -> M:
    """Divide each filter by the standard deviation that its BatchNorm divides by. Returns `model`.

    The model computes the same function afterwards, and the running variances are 1. `example` is
    one batch of input: it shows which convolution or linear layer feeds which BatchNorm, and it
    checks the result. If the output changes, the model is put back and ValueError is raised.
    Call this on the fp32 model, outside autocast, before training.
    """
    with ExitStack() as finish:
        for module in model.modules():
            finish.callback(setattr, module, "training", module.training)
        model.eval()
        pairs, before = _trace(model, example)
        if not pairs:
            raise ValueError("no convolution or linear layer feeds a BatchNorm layer directly")
        with ExitStack() as undo:
            for norm, filters in pairs.items():
                for tensor in (*filters.parameters(), *norm.buffers()):
                    undo.callback(tensor.copy_, tensor.clone())
                _rescale(filters, norm)
            for old, new in zip(before, _tensors(model(example)), strict=True):
                # 1% leaves room for TF32 rounding through a deep network.
                if not (old - new).norm() <= 0.01 * old.norm():
                    raise ValueError(
                        "rescaling would change the model's output, so nothing was changed: a "
                        "filter also feeds something other than its BatchNorm, or the output is "
                        "not finite"
                    )
            undo.pop_all()
    return model


def _rescale(filters: Any, norm: Any) -> None:
    sigma = (norm.running_var + norm.eps).sqrt()
    filters.weight /= sigma.view(-1, *[1] * (filters.weight.ndim - 1))
    if filters.bias is not None:
        filters.bias /= sigma
    norm.running_mean /= sigma
    norm.running_var.fill_(1 - norm.eps)


def _trace(model: nn.Module, example: Any) -> tuple[dict[nn.Module, nn.Module], list[Tensor]]:
    """Run the model once. Returns the filters behind each BatchNorm layer, and the outputs."""
    made_by: dict[Tensor, nn.Module] = {}
    pairs: dict[nn.Module, nn.Module] = {}

    def note(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, _FILTERS):
            made_by[output] = module
        elif inputs[0] in made_by and module.running_var is not None:
            pairs[module] = made_by[inputs[0]]

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, _FILTERS + _BATCHNORM):
                hooks.enter_context(module.register_forward_hook(note))
        return pairs, list(_tensors(model(example)))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.float()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)
