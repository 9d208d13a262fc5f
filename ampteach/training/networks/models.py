"""The small networks. Each stands in for a thread's large one."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's global generator, from which layers draw their weights, and restore it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def batchnorms(model: nn.Module) -> list[nn.BatchNorm2d]:
    """The model's BatchNorm layers, from input to output."""
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


def kaiming(model: M) -> M:
    """Kaiming initialisation, which keeps activations from shrinking as torch's default does."""
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(module.weight, nonlinearity="relu")
            if module.bias is not None:
                nn.init.zeros_(module.bias)
    return model


def conv_bn_relu(inputs: int, outputs: int, stride: int = 1, eps: float = 1e-5) -> nn.Sequential:
    return named(
        conv=nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
        bn=nn.BatchNorm2d(outputs, eps),
        relu=nn.ReLU(),
    )


def small_resnet(classes: int, blocks: int = 4) -> nn.Sequential:
    """Two conv-BN-ReLU and residual blocks, 16 wide. With four, it has ten BatchNorm layers."""
    from torchvision.models.resnet import BasicBlock  # a slow import, and only this net needs it

    return named(
        stem=nn.Sequential(conv_bn_relu(1, 16), conv_bn_relu(16, 16, stride=2)),
        blocks=nn.Sequential(*(BasicBlock(16, 16) for _ in range(blocks))),
        pool=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        head=nn.Linear(16, classes),
    )


def small_bn_net() -> nn.Sequential:
    """Three conv-BN-ReLU and a linear classifier."""
    return kaiming(
        named(
            block1=conv_bn_relu(1, 16, eps=1e-3),
            block2=conv_bn_relu(16, 32, stride=2, eps=1e-3),
            block3=conv_bn_relu(32, 32, stride=2, eps=1e-3),
            flatten=nn.Flatten(),
            head=nn.Linear(32 * 4 * 4, 10),
        )
    )


def small_segmenter() -> nn.Sequential:
    """Two conv-BN-ReLU, and a convolution that gives three logits for each pixel."""
    return named(
        block1=conv_bn_relu(3, 16),
        block2=conv_bn_relu(16, 16),
        head=nn.Conv2d(16, 3, 3, padding=1),
    )


class ColourCorrector(nn.Module):
    """Adds a learned correction to each pixel. It starts at zero, as residual branches often do."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out = nn.Linear(3, 8), nn.Linear(8, 3)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    def forward(self, images: Tensor) -> Tensor:
        return images + self.out(self.hidden(images.movedim(1, -1)).relu()).movedim(-1, 1)


def upscaler() -> nn.Sequential:
    """Three convolutions and a pixel shuffle, which double an image's width and height."""
    return named(
        conv1=nn.Conv2d(3, 16, 3, padding=1),
        relu1=nn.ReLU(),
        conv2=nn.Conv2d(16, 16, 3, padding=1),
        relu2=nn.ReLU(),
        conv3=nn.Conv2d(16, 12, 3, padding=1),
        shuffle=nn.PixelShuffle(2),
    )


class SmallVGG(nn.Module):
    """Three frozen VGG-style stages with random weights. Returns the pixels and each output."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        for number, (inputs, width) in enumerate(((3, 8), (8, 16), (16, 32)), start=1):
            stage = named(
                pool=nn.MaxPool2d(2) if number > 1 else nn.Identity(),
                conv1=nn.Conv2d(inputs, width, 3, padding=1),
                relu1=nn.ReLU(),
                conv2=nn.Conv2d(width, width, 3, padding=1),
                relu2=nn.ReLU(),
            )
            self.add_module(f"stage{number}", stage)
        # ImageNet's normalisation, which a pre-trained VGG expects.
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        kaiming(self).requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [(images - self.mean) / self.std]  # random features alone lose the colours
        for stage in self.children():
            features.append(stage(features[-1]))
        return features


class SmallAlexNet(nn.Module):
    """Five convolutions and two linear layers. Returns logits, and conv3 to conv5 before ReLU."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 8, 3, padding=1)
        self.conv2 = nn.Conv2d(8, 16, 3, padding=1)
        self.conv3 = nn.Conv2d(16, 16, 3, padding=1)
        self.conv4 = nn.Conv2d(16, 16, 3, padding=1)
        self.conv5 = nn.Conv2d(16, 16, 3, padding=1)
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(144, 64), nn.ReLU(), nn.Linear(64, 10))
        kaiming(self)

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        x = (images - 0.286) / 0.32  # to mean 0 and variance 1
        x = self.pool(self.conv1(x).relu())
        x = self.pool(self.conv2(x).relu())
        features = []
        for conv in (self.conv3, self.conv4, self.conv5):
            features.append(conv(x))
            x = features[-1].relu()
        return self.head(x), features
