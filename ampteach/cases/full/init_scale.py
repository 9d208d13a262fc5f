"""Fourfold super-resolution with a VGG19 perceptual loss, set up as in the author's project."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ampteach.cases import init_scale as small
from ampteach.cases.declaration import Claim, Settings
from ampteach.cases.full.scaling_up import scale_up
from ampteach.cases.measures import skipped
from ampteach.cases.parameters import Choice
from ampteach.errors import UsageError
from ampteach.training.architectures import CompactUpscaler, vgg19_features
from ampteach.training.data import photo_stream
from ampteach.training.models import seeded


class _PerceptualLoss(nn.Module):
    """The distance at conv5_4, plus a hundredth of the L1 distance between the pixels."""

    def __init__(self, kind: str, weights: str | None) -> None:
        super().__init__()
        self.distance, self.vgg = small.DISTANCES[kind], vgg19_features(weights)

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return self.distance(self.vgg(output), self.vgg(target)) + 0.01 * F.l1_loss(output, target)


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


CASE = scale_up(
    small.CASE,
    partial(small.train, build=_build),
    build=_build,
    on_gpu={"resolution": 96, "steps": 30},
    on_cpu={"resolution": 48},
    smallest=16,
    largest=148,  # the held-out photograph is 150 high
    parameters=[Choice("loss", "distance between features", ("l1", "mse", "frobenius"))],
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
        # The next two are the thread's report, for whoever has the weights to test it.
        Claim(
            "thread_skips",
            "with a pre-trained VGG19, a rebuilt scaler skips most steps",
            "share of steps skipped",
            lambda runs: runs("broken").skips / runs("broken").steps,
            low=0.5,
            weights="pre-trained",
        ),
        skipped("fixed", "and one scaler finds its level", high=12, weights="pre-trained"),
    ],
)
