"""A mean over labelled positions that is the same on any number of GPUs."""

import torch
import torch.distributed as dist
from torch import Tensor


def global_masked_mean(
    losses: Tensor, mask: Tensor, group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """This rank's share of the mean of `losses` where `mask` is True, over all the ranks.

    Pass per-position losses, as from `F.cross_entropy(..., reduction="none")`. Averaged over the
    ranks, as DDP averages gradients, the result is the mean of the joined batch. A rank with no
    labels gives 0, not NaN. Every rank must make the call; without a process group it is a plain
    masked mean.
    """
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be boolean, such as labels != 255; got {mask.dtype}")
    if mask.shape != losses.shape:
        raise ValueError(
            f"losses has shape {tuple(losses.shape)} and mask {tuple(mask.shape)}; they must be "
            'the same, so compute the losses with reduction="none"'
        )
    count, ranks = mask.sum(), 1
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(count, group=group)
        ranks = dist.get_world_size(group)
    wide = torch.promote_types(losses.dtype, torch.float32)
    # where, not a product: 0 x NaN is NaN.
    return torch.where(mask, losses, 0).sum(dtype=wide) * ranks / count.clamp(min=1)
