import pytest
import torch

from ampteach.training.distributed.ranks import stop_ranks

# Importing torch's operator samples calls this, which would lock the TF32 switches for later tests.
torch.backends.disable_global_flags = lambda: None


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(
                    pytest.mark.skip(reason="needs a CUDA device, and torch finds none")
                )


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def _stop_ranks():
    yield
    stop_ranks()
