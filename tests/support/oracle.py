"""CUDA's autocast without a GPU: fake CUDA tensors go through its real rules."""

from contextlib import contextmanager

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

needs_oracle = pytest.mark.skipif(
    torch.version.cuda is None, reason="the fake-CUDA oracle needs a CUDA build of torch"
)


def fake_mode():
    return FakeTensorMode(allow_non_fake_inputs=True)


@contextmanager
def cuda_autocast(dtype, enabled=True):
    """torch.autocast("cuda") switches itself off when there is no GPU; this does not."""
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", before[0])
        torch.set_autocast_dtype("cuda", before[1])
        torch.clear_autocast_cache()
