import pytest
import torch
from torchvision import models

from ampteach.precision.device import turn_off_tf32
from ampteach.training.networks.models import small_resnet

MODELS = {
    "ours": (lambda: small_resnet(10), 1),
    "resnet18": (lambda: models.resnet18(num_classes=10), 3),
    "mobilenet": (lambda: models.mobilenet_v3_small(num_classes=10), 3),
}


@pytest.fixture(autouse=True)
def _no_tf32():
    """These tests compare outputs to fp32's precision, which a GPU's default does not give."""
    with turn_off_tf32():
        yield


@pytest.fixture(params=MODELS)
def net(request):
    """A model whose statistics have seen some data, and a batch for it."""
    build, channels = MODELS[request.param]
    model, images = build(), torch.randn(8, channels, 32, 32)
    torch.optim.swa_utils.update_bn([images, torch.randn_like(images)], model)
    return model, images
