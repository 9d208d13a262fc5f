"""The thread's conv-BN block, 512 to 64 channels, on a frozen ResNet-18."""

from dataclasses import replace
from functools import partial

from torch import nn

from ampteach.cases.declaration import Claim, Settings
from ampteach.cases.full.scaling_up import scale_up
from ampteach.cases.measures import learns
from ampteach.cases.small import bn_nan as small
from ampteach.training.networks.architectures import conv_bn_head
from ampteach.training.networks.models import seeded


def _model(s: Settings, seed: int) -> nn.Module:
    with seeded(seed):
        return conv_bn_head(s.resolution, s.weights)


CASE = scale_up(
    small.CASE,
    partial(small.train, task=replace(small.SMALL, model=_model)),
    build=_model,
    # 4095 is a 12-bit camera frame that was never divided.
    on_gpu={"resolution": 224, "outlier": 4095.0, "steps": 60, "outlier_step": 40},
    on_cpu={"resolution": 64},
    smallest=16,
    claims=[
        replace(claim, weights="pre-trained")
        for claim in (
            Claim(
                "broken_poisons_buffers",
                "one 12-bit image leaves the statistics non-finite",
                small.POISONED,
                lambda runs: small.poisoned_channels(runs("broken")),
                low=1,
            ),
            small.CASE.claim("training_recovers"),
            small.CASE.claim("fixed_learns"),
            small.CASE.claim("repaired_learns"),
            learns("fp32", "in fp32 this image does no lasting harm, unlike in the small net", 0.7),
            Claim(
                "eight_bits_are_harmless",
                "nor does an 8-bit image in fp16",
                "held-out accuracy",
                lambda runs: runs("broken", outlier=255).metrics["accuracy"],
                low=0.7,
            ),
        )
    ],
)
