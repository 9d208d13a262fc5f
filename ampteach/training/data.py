"""The bundled data, as seeded batches. They are drawn on the CPU, so all devices get the same."""

import functools
import zipfile
import zlib
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ampteach import bundled
from ampteach.errors import UsageError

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
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        state = "damaged" if path.exists() else "missing"
        raise UsageError(f"{path} is {state}; install or check out ampteach again") from error


@functools.cache
def fashion(split: str) -> Batch:
    """Fashion-MNIST's "train" or "test" images at 14 x 14, from 0 to 1, and their labels."""
    arrays = load("fashion_mnist")
    images = F.avg_pool2d(arrays[f"{split}_images"][:, None].float() / 255, 2)
    return images, arrays[f"{split}_labels"].long()


def fashion_batches(steps: int, seed: int = 0, device: Device = "cpu") -> list[Batch]:
    """One batch of 32 training images and their labels for each step."""
    images, labels = fashion("train")
    generator = torch.Generator().manual_seed(seed)
    picks = torch.randint(len(images), (steps, 32), generator=generator)
    return [(images[pick].to(device), labels[pick].to(device)) for pick in picks]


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


def _low_and_high(high: Tensor, device: Device) -> Batch:
    return F.avg_pool2d(high, 2).to(device), high.to(device)


def photo_batches(steps: int, seed: int = 0, device: Device = "cpu") -> list[Batch]:
    """For each step, four photograph crops at 12 x 12 and their 24 x 24 originals."""
    generator = torch.Generator().manual_seed(seed)
    return [
        _low_and_high(photo_crops(TRAINING_PHOTOS, 4, 24, generator), device) for _ in range(steps)
    ]


def photo_held_out(device: Device = "cpu") -> Batch:
    """16 crops of a photograph that no run trains on."""
    generator = torch.Generator().manual_seed(0)
    return _low_and_high(photo_crops((_HELD_OUT_PHOTO,), 16, 24, generator), device)


def tinted_batches(
    steps: int, seed: int = 0, device: Device = "cpu", held_out: bool = False
) -> Iterator[Batch]:
    """For each step, eight 128 x 128 crops whose colours are 0.5% off, and their originals."""
    generator = torch.Generator().manual_seed(seed)
    tint = torch.tensor([1.005, 0.995, 0.995]).view(3, 1, 1)
    for _ in range(steps):
        true = photo_crops((_HELD_OUT_PHOTO,) if held_out else TRAINING_PHOTOS, 8, 128, generator)
        yield (true * tint).to(device), true.to(device)
