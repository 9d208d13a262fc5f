"""The threads' own networks, from torchvision. `weights` names a source, or is None for random."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import models
from torchvision.models.segmentation.fcn import FCNHead
from torchvision.ops import FrozenBatchNorm2d

from ampteach.training.networks.models import conv_bn_relu, named
from ampteach.training.networks.weights import load_one_of, load_pretrained


class ImageNetInput(nn.Module):
    """Grey or colour pixels from 0 to 1, as three normalised channels of `resolution` a side."""

    mean: Tensor
    std: Tensor

    def __init__(self, resolution: int | None = None) -> None:
        super().__init__()
        self.resolution = resolution
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        if self.resolution:
            images = F.interpolate(images, self.resolution, mode="bilinear")
        return (images - self.mean) / self.std


def _trunk(architecture: str, weights: str | None, **options: object) -> nn.Sequential:
    """A ResNet without its pooling and classifier."""
    trunk = named(**dict(list(models.get_model(architecture, **options).named_children())[:-2]))
    load_pretrained(trunk, architecture, weights)
    return trunk


class Segmenter(nn.Module):
    """A backbone and a head, whose logits are enlarged to the size of the image."""

    def __init__(self, backbone: nn.Module, classifier: nn.Module) -> None:
        super().__init__()
        self.normalise, self.backbone, self.classifier = ImageNetInput(), backbone, classifier

    def forward(self, images: Tensor) -> Tensor:
        logits = self.classifier(self.backbone(self.normalise(images)))
        return F.interpolate(logits, images.shape[-2:], mode="bilinear")


def deeplabv3(classes: int, weights: str | None) -> Segmenter:
    """DeepLabV3 on a dilated ResNet-50, as torchvision assembles it: 60 BatchNorm layers."""
    backbone = _trunk("resnet50", weights, replace_stride_with_dilation=[False, True, True])
    return Segmenter(backbone, models.segmentation.deeplabv3.DeepLabHead(2048, classes))


def resnet34_segmenter(classes: int, weights: str | None) -> Segmenter:
    head = FCNHead(512, classes)
    head[3] = nn.Identity()  # with dropout, two layouts could not be compared step for step
    return Segmenter(_trunk("resnet34", weights), head)


def conv_bn_head(resolution: int, weights: str | None) -> nn.Sequential:
    """A conv-BN-ReLU from 512 to 64 channels on a frozen ResNet-18, and a linear classifier."""
    trunk = _trunk("resnet18", weights, norm_layer=FrozenBatchNorm2d).requires_grad_(False)
    head = conv_bn_relu(512, 64, eps=1e-3)
    return named(
        features=named(input=ImageNetInput(resolution), trunk=trunk, head=head),
        classifier=nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


class AlexNet(nn.Module):
    """Returns logits, and conv3 to conv5 before ReLU."""

    def __init__(self, resolution: int, weights: str | None) -> None:
        super().__init__()
        self.input, self.net = ImageNetInput(resolution), models.alexnet(num_classes=10)
        load_pretrained(self.net.features, "alexnet", weights)
        for layer in self.net.features:
            if isinstance(layer, nn.ReLU):
                layer.inplace = False  # it would overwrite the features that are returned

    @property
    def conv2(self) -> nn.Module:
        return self.net.features[3]

    @property
    def conv3(self) -> nn.Module:
        return self.net.features[6]

    def forward(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        x, features = self.input(images), []
        for layer in self.net.features:
            x = layer(x)
            if isinstance(layer, nn.Conv2d):
                features.append(x)
        return self.net.classifier(self.net.avgpool(x).flatten(1)), features[2:]


class VGGFeatures(nn.Module):
    """A frozen VGG19, or a VGG16 if that is what `weights` holds.

    Returns the output of the last convolution in each of the five stages, before its ReLU.
    """

    def __init__(self, weights: str | None) -> None:
        super().__init__()
        if weights is None:
            layers: nn.Module = _empty_vgg("vgg19")
            for layer in layers.children():
                if isinstance(layer, nn.Conv2d):  # as torchvision initialises it
                    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
                    nn.init.zeros_(layer.get_parameter("bias"))
        else:
            layers = load_one_of({name: _empty_vgg(name) for name in ("vgg19", "vgg16")}, weights)
        self.input, self.layers = ImageNetInput(), layers.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        x, features = self.input(images), []
        for layer in self.layers.children():
            if isinstance(layer, nn.ReLU):
                before_relu, x = x, x.relu()  # torchvision's own ReLU would overwrite its input
            elif isinstance(layer, nn.MaxPool2d):
                features.append(before_relu)
                x = layer(x)
            else:
                x = layer(x)
        return [*features, x]


def _empty_vgg(architecture: str) -> nn.Sequential:
    """The feature layers without the last ReLU and pooling. Their weights are uninitialised."""
    with torch.device("meta"):  # the classifier's 124 million weights are never needed
        layers = models.get_model(architecture, init_weights=False).features[:-2]
    return layers.to_empty(device="cpu")


class CompactUpscaler(nn.Module):
    """18 convolutions with PReLU, whose output is added to the image enlarged fourfold."""

    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential()
        for inputs in (3, *[64] * 16):
            self.body.extend(nn.Sequential(nn.Conv2d(inputs, 64, 3, padding=1), nn.PReLU(64)))
        self.last = nn.Conv2d(64, 48, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        detail = F.pixel_shuffle(self.last(self.body(images)), 4)
        return detail + F.interpolate(images, scale_factor=4)
