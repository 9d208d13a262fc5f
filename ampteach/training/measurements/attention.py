"""What the decoder's attention computes, measured in fp32 whatever the model runs in."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from ampteach.errors import UsageError
from ampteach.precision.conditions import conditions
from ampteach.training.tasks.cipher import held_out_batch


class AttentionProbe:
    """Inside `with`, keeps the queries and keys of the decoder's last forward pass."""

    def __init__(self, model: nn.Module) -> None:
        self._attention = model.get_submodule("block.attention")
        self._seen: list[Tensor] = []

    def __enter__(self) -> Self:
        self._hook = self._attention.register_forward_pre_hook(self._keep)
        return self

    def __exit__(self, *error: object) -> None:
        self._hook.remove()

    def _keep(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self._seen = [x.detach() for x in inputs[:2]]

    def products(self) -> Tensor:
        """Every q·k, batch × head × query × key, before the division and the mask."""
        if not self._seen:
            raise UsageError("the probe has seen nothing; call the model inside its with block")
        q, k = self._seen
        with torch.autocast(q.device.type, enabled=False):
            return q.float() @ k.float().mT

    def largest_product(self) -> Tensor:
        """The largest magnitude of q·k, among the keys that each query may see."""
        return self.products().tril().abs().max()

    def weights(self) -> Tensor:
        """The attention weight of each query for each key."""
        logits = self.products() / math.sqrt(self._seen[0].shape[-1])
        future = torch.ones_like(logits, dtype=torch.bool).triu(1)
        return logits.masked_fill(future, -math.inf).softmax(-1)


def attention_of(model: nn.Module) -> Tensor:
    """`AttentionProbe.weights` on held-out sequences, with the model run in fp32."""
    device = next(model.parameters()).device
    with conditions(device), torch.no_grad(), AttentionProbe(model) as probe:
        model(held_out_batch(device)[0])
        return probe.weights()
