"""Rebuild the bundled files. README.md, beside this script, says what it needs."""

import argparse
import gzip
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ampteach.training.networks.models import seeded, small_resnet
from ampteach.training.tasks.data import fashion

HERE = Path(__file__).parent


def build_fashion(source: Path) -> None:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((source / name).read_bytes()), np.uint8, -1, header)

    np.savez_compressed(
        HERE / "fashion_mnist.npz",
        train_images=read("train-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)[:6000],
        train_labels=read("train-labels-idx1-ubyte.gz", 8)[:6000],
        test_images=read("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)[:500],
        test_labels=read("t10k-labels-idx1-ubyte.gz", 8)[:500],
    )


def build_photos() -> None:
    from skimage import data

    photos = {}
    for name in ("astronaut", "coffee", "rocket", "chelsea"):
        pixels = torch.tensor(getattr(data, name)()).permute(2, 0, 1).float()
        photos[name] = F.avg_pool2d(pixels, 2).round().byte().permute(1, 2, 0).numpy()
    np.savez_compressed(HERE / "photos.npz", allow_pickle=False, **photos)


def pretrain(steps: int = 600) -> nn.Sequential:
    """Train on classes 0 to 4. The decay of 1.0 is an exaggeration, to get small filters fast."""
    images, labels = fashion("train")
    images, labels = images[labels < 5], labels[labels < 5]
    with seeded(0):
        model = small_resnet(classes=5)
        picks = torch.randint(len(images), (steps, 32))
    filters = [p for p in model.parameters() if p.ndim == 4]
    others = [p for p in model.parameters() if p.ndim != 4]
    groups: list[dict[str, Any]] = [{"params": filters, "weight_decay": 1.0}, {"params": others}]
    optimizer = torch.optim.SGD(groups, lr=0.002, momentum=0.9, nesterov=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for pick in picks:
        optimizer.zero_grad()
        F.cross_entropy(model(images[pick]), labels[pick]).backward()
        optimizer.step()
        schedule.step()
    return model


def build_checkpoint() -> None:
    state = pretrain().state_dict()
    backbone = {key: value.numpy() for key, value in state.items() if not key.startswith("head.")}
    np.savez_compressed(HERE / "small_resnet.npz", allow_pickle=False, **backbone)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion_mnist", type=Path, help="folder with the four original .gz files")
    source = parser.parse_args().fashion_mnist
    if not (source / "train-images-idx3-ubyte.gz").is_file():
        parser.error(f"{source} does not hold train-images-idx3-ubyte.gz")
    torch.set_num_threads(1)
    build_fashion(source)
    build_photos()
    build_checkpoint()
