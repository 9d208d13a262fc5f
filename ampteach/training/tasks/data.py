"""The bundled data, as seeded batches. They are drawn on the CPU, so all devices get the same."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ampteach import bundled

Batch = tuple[Tensor, Tensor]
Device = torch.device | str

CLASSES = (
    *("T-shirt", "trouser", "pullover", "dress", "coat"),
    *("sandal", "shirt", "sneaker", "bag", "boot"),
)
TRAINING_PHOTOS, _HELD_OUT_PHOTO = ("astronaut", "coffee", "rocket"), "chelsea"


def load(name: str) -> dict[str, Tensor]:
    """The arrays of one bundled file."""
    path = bundled.folder("data") / f"{name}.npz"
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return {key: torch.from_numpy(arrays[key]) for key in arrays.files}
    except bundled.UNREADABLE as error:
        raise bundled.unusable(path) from error


@functools.cache
def fashion(split: str) -> Batch:
    """Fashion-MNIST's "train" or "test" images at 14 x 14, from 0 to 1, and their labels."""
    arrays = load("fashion_mnist")
    images = F.avg_pool2d(arrays[f"{split}_images"][:, None].float() / 255, 2)
    return images, arrays[f"{split}_labels"].long()


def on_device(batches: Iterable[Batch], device: Device) -> Iterator[Batch]:
    return ((inputs.to(device), targets.to(device)) for inputs, targets in batches)


def fashion_stream(steps: int, seed: int) -> Iterator[Batch]:
    images, labels = fashion("train")
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        pick = torch.randint(len(images), (32,), generator=generator)
        yield images[pick], labels[pick]


def fashion_batches(steps: int, seed: int = 0, device: Device = "cpu") -> list[Batch]:
    """One batch of 32 training images and their labels for each step."""
    return list(on_device(fashion_stream(steps, seed), device))


def fashion_held_out(device: Device = "cpu") -> Batch:
    """500 images that no run trains on."""
    images, labels = fashion("test")
    return images.to(device, copy=True), labels.to(device, copy=True)


@functools.cache
def _photos() -> dict[str, Tensor]:
    return {name: pixels.permute(2, 0, 1).float() / 255 for name, pixels in load("photos").items()}


def photo_crops(
    names: tuple[str, ...], count: int, size: int, generator: torch.Generator
) -> Tensor:
    crops = []
    for which, down, across in torch.rand(count, 3, generator=generator).tolist():
        photo = _photos()[names[int(which * len(names))]]
        top, left = int(down * (photo.shape[1] - size)), int(across * (photo.shape[2] - size))
        crops.append(photo[:, top : top + size, left : left + size])
    return torch.stack(crops)


def photo_stream(
    steps: int, seed: int, count: int = 4, size: int = 24, factor: int = 2, held_out: bool = False
) -> Iterator[Batch]:
    """For each step, `count` crops shrunk by `factor`, and their originals."""
    generator = torch.Generator().manual_seed(seed)
    names = (_HELD_OUT_PHOTO,) if held_out else TRAINING_PHOTOS
    for _ in range(steps):
        high = photo_crops(names, count, size, generator)
        yield F.avg_pool2d(high, factor), high


def photo_batches(steps: int, seed: int = 0, device: Device = "cpu") -> list[Batch]:
    """For each step, four photograph crops at 12 x 12 and their 24 x 24 originals."""
    return list(on_device(photo_stream(steps, seed), device))


def photo_held_out(device: Device = "cpu") -> Batch:
    """16 crops of a photograph that no run trains on."""
    return next(on_device(photo_stream(1, 0, count=16, held_out=True), device))


def tinted_batches(
    steps: int, seed: int = 0, device: Device = "cpu", held_out: bool = False
) -> Iterator[Batch]:
    """For each step, eight 128 x 128 crops whose colours are 0.5% off, and their originals."""
    generator = torch.Generator().manual_seed(seed)
    tint = torch.tensor([1.005, 0.995, 0.995]).view(3, 1, 1)
    for _ in range(steps):
        true = photo_crops((_HELD_OUT_PHOTO,) if held_out else TRAINING_PHOTOS, 8, 128, generator)
        yield (true * tint).to(device), true.to(device)
