"""AlexNet, with the thread's weight of 0.1 on the contrastive loss."""

from dataclasses import replace
from functools import partial

from torch import nn

from ampteach.cases import multi_loss as small
from ampteach.cases.declaration import Settings
from ampteach.cases.full.scaling_up import scale_up
from ampteach.training.architectures import AlexNet
from ampteach.training.models import seeded


def _model(s: Settings, seed: int) -> nn.Module:
    with seeded(seed):
        return AlexNet(s.resolution, s.weights)


CASE = scale_up(
    small.CASE,
    partial(small.train, task=replace(small.SMALL, model=_model)),
    build=_model,
    on_gpu={"resolution": 224, "weight": 0.1},
    on_cpu={"resolution": 96},
    smallest=63,
    claims=[],
)
