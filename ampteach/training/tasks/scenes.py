"""Small segmentation scenes with an ignore index, made of Fashion-MNIST on photographs."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ampteach.errors import UsageError
from ampteach.training.networks.models import seeded
from ampteach.training.tasks.data import TRAINING_PHOTOS, Batch, load, photo_crops

IGNORE = 255
SCENE_CLASSES = ("background", "clothes", "shoes and bags")
_GROUPS = torch.tensor([1, 1, 1, 1, 1, 2, 1, 2, 2, 2])  # by Fashion-MNIST class
_COLOURS = torch.tensor([[0, 0, 0], [0.7, 0.3, 0.9], [0.3, 0.85, 0.4]])  # typical of each group


@functools.cache
def _items(split: str) -> Batch:
    arrays = load("fashion_mnist")
    return arrays[f"{split}_images"], arrays[f"{split}_labels"]


def _draw(split: str, count: int, seed: int, size: int) -> Batch:
    from torchvision import tv_tensors  # a slow import, which the ranks are spared at small size
    from torchvision.transforms import v2

    # The thread's augmentation: a random size, then a crop, which pads labels with 255.
    fill = {tv_tensors.Mask: IGNORE, "others": 0}
    resize = v2.RandomResize(10 * size // 16, 25 * size // 16)
    transform = v2.Compose([resize, v2.RandomCrop(size, pad_if_needed=True, fill=fill)])
    pixels, classes = _items(split)
    side = min(28 * size // 16, 196)  # the smallest photograph is 200 high
    images, labels = [], []
    with seeded(seed):
        for backdrop in photo_crops(TRAINING_PHOTOS, count, side, torch.default_generator):
            pick = int(torch.randint(len(pixels), ()))
            item = F.interpolate(pixels[pick][None, None].float(), side, mode="bilinear")[0, 0]
            group, inside = _GROUPS[int(classes[pick])], item > 20
            colour = (_COLOURS[group] + 0.1 * torch.randn(3)).clamp(0, 1).view(3, 1, 1)
            scene = torch.where(inside, colour * (0.5 + item / 510), backdrop)
            image, mask = transform(scene, tv_tensors.Mask(inside * group))
            images.append(image)
            labels.append(mask.as_subclass(Tensor))
    return torch.stack(images), torch.stack(labels)


@functools.lru_cache(maxsize=4)
def _crops(split: str, count: int, seed: int) -> Batch:
    return _draw(split, count, seed, 16)


def _choose_unlabelled(unlabelled: int, crops: int, seed: int) -> Tensor:
    if not 0 <= unlabelled <= crops:
        raise UsageError(
            f"unlabelled must be from 0 to the number of crops ({crops}), got {unlabelled}"
        )
    return torch.randperm(crops, generator=torch.Generator().manual_seed(seed))[:unlabelled]


def scene_batches(steps: int = 60, unlabelled: int = 2, seed: int = 0) -> list[Batch]:
    """Two 16 x 16 crops a step, on the CPU. In `unlabelled` of them, every pixel is ignored."""
    empty = _choose_unlabelled(unlabelled, 2 * steps, seed)
    images, labels = (part.clone() for part in _crops("train", 2 * steps, seed))
    labels[empty] = IGNORE
    return list(zip(images.split(2), labels.split(2), strict=True))


@dataclass
class LargeScenes:
    """Batches of `count` crops at any size, drawn as they are needed. A rank can be sent this."""

    steps: int
    count: int
    size: int
    seed: int = 0
    unlabelled: int = 0
    split: str = "train"

    def __post_init__(self) -> None:
        self.empty = _choose_unlabelled(self.unlabelled, self.steps * self.count, self.seed)

    def __iter__(self) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(self.seed)
        for step in range(self.steps):
            seed = int(torch.randint(2**31, (), generator=generator))
            images, labels = _draw(self.split, self.count, seed, self.size)
            labels[self.empty[self.empty // self.count == step] % self.count] = IGNORE
            yield images, labels


def scenes_held_out() -> Batch:
    """100 crops of images that no run trains on."""
    images, labels = _crops("test", 100, 0)
    return images.clone(), labels.clone()
