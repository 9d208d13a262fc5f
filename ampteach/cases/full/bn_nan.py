"""The thread's conv-BN block, 512 to 64 channels, on a frozen ResNet-18."""

from dataclasses import replace
from functools import partial

from torch import nn

from ampteach.cases import bn_nan as small
from ampteach.cases.declaration import Settings
from ampteach.cases.full.scaling_up import scale_up
from ampteach.training.architectures import conv_bn_head
from ampteach.training.models import seeded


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
    claims=[],
)
