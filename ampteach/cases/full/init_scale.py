"""Fourfold super-resolution with a VGG perceptual loss, set up as in the author's project.

The generator, the losses and the optimizer are those of neosr's options/train_compact.yml at commit
f342317c, which applied the thread's solution. Its adversarial and colour losses are left out.
"""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.cases.declaration import Claim, Settings
from ampteach.cases.full.scaling_up import scale_up
from ampteach.cases.measures import skipped
from ampteach.cases.parameters import Choice
from ampteach.cases.small import init_scale as small
from ampteach.errors import UsageError
from ampteach.training.networks.architectures import CompactUpscaler, VGGFeatures
from ampteach.training.networks.models import seeded
from ampteach.training.tasks.data import photo_stream

_DISTANCES = {"huber": F.huber_loss, **small.DISTANCES}
_STEPS = 30
_STAGE_WEIGHTS = (0.1, 0.1, 1.0, 1.0, 1.0)


class _PerceptualLoss(nn.Module):
    """The weighted distances at the VGG's five stages, plus the Huber loss between the pixels."""

    def __init__(self, kind: str, weights: str | None) -> None:
        super().__init__()
        self.distance, self.vgg = _DISTANCES[kind], VGGFeatures(weights)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        loss = F.huber_loss(output, target)
        for weight, a, b in zip(_STAGE_WEIGHTS, self.vgg(output), self.vgg(target), strict=True):
            loss = loss + weight * self.distance(a, b)
        return loss


def _build(s: Settings, seed: int) -> small.SetUp:
    if s.resolution % 4:
        raise UsageError(f"resolution must be a multiple of 4, got {s.resolution}")
    with seeded(seed):
        return small.SetUp(
            CompactUpscaler(),
            _PerceptualLoss(s.loss, s.weights),
            partial(torch.optim.AdamW, lr=1e-4, betas=(0.9, 0.99), weight_decay=0),
            photo_stream(s.steps, seed, 2, s.resolution, 4),
            next(photo_stream(1, 0, 8, s.resolution, 4, held_out=True)),
        )


def _thread_claim(name: str, text: str, variant: str, **bounds: Any) -> Claim:
    figure = f"steps skipped, of {_STEPS}"
    return Claim(
        name, text, figure, lambda runs: runs(variant).skips, weights="pre-trained", **bounds
    )


CASE = scale_up(
    small.CASE,
    partial(small.train, build=_build),
    build=_build,
    on_gpu={"resolution": 96, "steps": _STEPS},
    on_cpu={"resolution": 48},
    smallest=16,
    largest=148,  # the held-out photograph is 150 high
    parameters=[Choice("loss", "distance between features", tuple(_DISTANCES))],
    claims=[
        skipped(
            "broken",
            "with a random VGG19 nothing overflows, so the bug goes unnoticed",
            high=0,
            weights="random",
        ),
        Claim(
            "frobenius_shows_the_bug",
            "with a Frobenius norm, a rebuilt scaler usually skips more steps than a kept one",
            "extra steps skipped",
            lambda runs: (
                runs("broken", loss="frobenius").skips - runs("fixed", loss="frobenius").skips
            ),
            low=1,
            usually=True,
            weights="random",
        ),
        _thread_claim(
            "rebuilt_skips",
            "with a pre-trained VGG, a scaler rebuilt at 2^16 skips every step",
            "broken",
            low=_STEPS,
        ),
        _thread_claim("vgg_fp32_skips", "an fp32 VGG does not help", "vgg_fp32", low=_STEPS),
        _thread_claim(
            "low_scale_skips", "rebuilt at 2^11, it skips almost no step", "low_scale", high=3
        ),
        _thread_claim(
            "fixed_skips", "one scaler recovers after a few skipped steps", "fixed", low=1, high=10
        ),
        Claim(
            "fixed_scale",
            "one scaler ends within a factor of 4 of the thread's 2^11",
            "log2 of the last scale",
            lambda runs: math.log2(runs("fixed").history["scale"][-1]),
            low=9,
            high=13,
            weights="pre-trained",
        ),
    ],
)
