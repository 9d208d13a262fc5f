import math

import pytest
import torch

from ampteach.fixes import global_masked_mean
from ampteach.training.distributed.ranks import on_ranks


@pytest.mark.parametrize("kept", [(8, 8), (8, 1), (3, 0), (0, 0)])
def test_the_mean_over_ranks_is_the_mean_of_the_joined_batch(kept):
    losses, mask = torch.rand(2, 8), torch.arange(8) < torch.tensor(kept)[:, None]

    def job(rank, device):
        own = losses[rank].clone().requires_grad_()
        (value := global_masked_mean(own, mask[rank])).backward()
        return value.item(), own.grad

    values, gradients = zip(*on_ranks(job, device=torch.device("cpu")), strict=True)
    assert sum(values) / 2 == pytest.approx(losses[mask].mean().nan_to_num().item())
    torch.testing.assert_close(torch.stack(gradients) / 2, mask / max(sum(kept), 1))


def test_without_ranks_it_ignores_masked_nan_and_sums_in_fp32():
    losses = torch.tensor([60000, 60000, math.nan], dtype=torch.float16)
    assert global_masked_mean(losses, ~losses.isnan()).item() == 60000


def test_bad_arguments():
    with pytest.raises(TypeError, match="boolean"):
        global_masked_mean(torch.ones(2), torch.ones(2))
    with pytest.raises(ValueError, match='reduction="none"'):
        global_masked_mean(torch.ones(()), torch.ones(2, dtype=torch.bool))
