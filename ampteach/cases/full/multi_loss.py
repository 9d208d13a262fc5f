"""AlexNet, with the thread's weight of 0.1 on the contrastive loss."""

from dataclasses import replace
from functools import partial

from torch import nn

from ampteach.cases.declaration import Claim, Settings
from ampteach.cases.full.scaling_up import scale_up
from ampteach.cases.measures import explodes
from ampteach.cases.small import multi_loss as small
from ampteach.training.networks.architectures import AlexNet
from ampteach.training.networks.models import seeded


def _model(s: Settings, seed: int) -> nn.Module:
    with seeded(seed):
        return AlexNet(s.resolution, s.weights)


def _stays(variant: str, text: str, usually: bool = False, **changes: int) -> Claim:
    return Claim(
        f"{variant}_stays_bounded",
        text,
        "1 if the loss stays finite and below 10x its first value",
        lambda runs: runs(variant, **changes).exploded_at is None,
        low=1,
        usually=usually,
    )


CASE = scale_up(
    small.CASE,
    partial(small.train, task=replace(small.SMALL, model=_model)),
    build=_model,
    on_gpu={"resolution": 224, "weight": 0.1},
    on_cpu={"resolution": 160, "steps": 15},
    smallest=63,
    claims=[
        explodes("broken", "at the thread's weight of 0.1, AlexNet's loss runs away"),
        explodes("fp32", "it runs away in fp32 too"),
        _stays("fixed", "with the normalised hinge it does not"),
        _stays("low_lr", "nor, usually, at a tenth of the lr", usually=True),
        _stays(
            "broken",
            "nor, usually, at 96 px, where there are fewer features to sum",
            usually=True,
            resolution=96,
        ),
    ],
)
