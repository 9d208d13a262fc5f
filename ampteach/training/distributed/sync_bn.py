"""BatchNorm over the batches of all ranks, for where `nn.SyncBatchNorm` cannot run."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, sync_backward: bool) -> Tensor:
        ctx.sync_backward = sync_backward
        dist.all_reduce(total := tensor.clone())
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.clone(memory_format=torch.contiguous_format)
        if ctx.sync_backward:  # every rank's loss depends on this rank's statistics
            dist.all_reduce(total)
        return total, None


class SmallSyncBatchNorm(nn.BatchNorm2d):
    """Like `nn.SyncBatchNorm`, on any backend. `sync_backward=False` is a bug, to try out."""

    def __init__(self, channels: int, sync_backward: bool = True) -> None:
        super().__init__(channels)
        self.sync_backward = sync_backward

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and dist.is_initialized()):
            return super().forward(input)
        x = input.float()
        own_mean = x.mean((0, 2, 3))
        own_var = (x - own_mean[:, None, None]).square().mean((0, 2, 3))
        # Each rank fills its own row, so the sum hands every rank all the rows.
        rows = x.new_zeros(dist.get_world_size(), 3, self.num_features)
        rows[dist.get_rank()] = torch.stack(
            [torch.full_like(own_mean, x[:, 0].numel()), own_mean, own_var]
        )
        counts, means, variances = _SumOverRanks.apply(rows, self.sync_backward).unbind(1)
        total = counts.sum(0)
        mean = (counts * means).sum(0) / total
        var = (counts * (variances + (means - mean).square())).sum(0) / total
        with torch.no_grad():
            momentum = self.momentum or 0.0
            self.get_buffer("running_mean").lerp_(mean, momentum)
            self.get_buffer("running_var").lerp_(var * total / (total - 1), momentum)
            self.get_buffer("num_batches_tracked").add_(1)
        gain = self.weight / (var + self.eps).sqrt()
        shift = self.bias[:, None, None]
        return ((x - mean[:, None, None]) * gain[:, None, None] + shift).to(input.dtype)


def synchronise(model: nn.Module, sync_backward: bool = True) -> nn.Module:
    """Replace the model's BatchNorm layers: by `nn.SyncBatchNorm` on a GPU, else by ours."""
    if sync_backward and dist.is_initialized() and any(b.is_cuda for b in model.buffers()):
        converted: nn.Module = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return converted
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            synced = SmallSyncBatchNorm(layer.num_features, sync_backward).to(layer.weight.device)
            synced.eps, synced.momentum = layer.eps, layer.momentum
            synced.load_state_dict(layer.state_dict())
            model.set_submodule(name, synced.train(layer.training))
    return model
