"""Small segmentation scenes with an ignore index, made of Fashion-MNIST on photographs."""

import functools

import torch
from torch import Tensor

from ampteach.errors import UsageError
from ampteach.training.data import TRAINING_PHOTOS, Batch, load, photo_crops
from ampteach.training.models import seeded

IGNORE = 255
SCENE_CLASSES = ("background", "clothes", "shoes and bags")
_GROUPS = torch.tensor([1, 1, 1, 1, 1, 2, 1, 2, 2, 2])  # by Fashion-MNIST class
_COLOURS = torch.tensor([[0, 0, 0], [0.7, 0.3, 0.9], [0.3, 0.85, 0.4]])  # typical of each group


@functools.lru_cache(maxsize=4)
def _crops(split: str, count: int, seed: int) -> Batch:
    from torchvision import tv_tensors  # a slow import, which the ranks are spared
    from torchvision.transforms import v2

    # The thread's augmentation: a random size, then a crop, which pads labels with 255.
    fill = {tv_tensors.Mask: IGNORE, "others": 0}
    transform = v2.Compose(
        [v2.RandomResize(10, 25), v2.RandomCrop(16, pad_if_needed=True, fill=fill)]
    )
    arrays = load("fashion_mnist")
    pixels, classes = arrays[f"{split}_images"], arrays[f"{split}_labels"]
    images, labels = [], []
    with seeded(seed):
        for backdrop in photo_crops(TRAINING_PHOTOS, count, 28, torch.default_generator):
            pick = int(torch.randint(len(pixels), ()))
            group, inside = _GROUPS[int(classes[pick])], pixels[pick] > 20
            colour = (_COLOURS[group] + 0.1 * torch.randn(3)).clamp(0, 1).view(3, 1, 1)
            scene = torch.where(inside, colour * (0.5 + pixels[pick] / 510), backdrop)
            image, mask = transform(scene, tv_tensors.Mask(inside * group))
            images.append(image)
            labels.append(mask.as_subclass(Tensor))
    return torch.stack(images), torch.stack(labels)


def scene_batches(steps: int = 60, unlabelled: int = 2, seed: int = 0) -> list[Batch]:
    """Two 16 x 16 crops a step, on the CPU. In `unlabelled` of them, every pixel is ignored."""
    if not 0 <= unlabelled <= 2 * steps:
        raise UsageError(
            f"unlabelled must be from 0 to twice steps ({2 * steps}), got {unlabelled}"
        )
    images, labels = (part.clone() for part in _crops("train", 2 * steps, seed))
    order = torch.randperm(2 * steps, generator=torch.Generator().manual_seed(seed))
    labels[order[:unlabelled]] = IGNORE
    return list(zip(images.split(2), labels.split(2), strict=True))


def scenes_held_out() -> Batch:
    """100 crops of images that no run trains on."""
    images, labels = _crops("test", 100, 0)
    return images.clone(), labels.clone()
