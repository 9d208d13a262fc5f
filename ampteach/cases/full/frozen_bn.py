"""DeepLabV3 on a ResNet-50, fine-tuned with the thread's SGD."""

import warnings
from functools import partial

from torch import nn

from ampteach import fixes
from ampteach.cases.declaration import Settings, Task, Variant
from ampteach.cases.full.scaling_up import scale_up
from ampteach.cases.measures import explodes, learns
from ampteach.cases.parameters import Number
from ampteach.cases.small import frozen_bn as small
from ampteach.training.networks.architectures import deeplabv3
from ampteach.training.networks.models import seeded
from ampteach.training.tasks.scenes import SCENE_CLASSES, LargeScenes
from ampteach.training.tasks.segmentation import evaluate_large

_LAYERS = 60  # of BatchNorm


def _model(s: Settings, seed: int) -> nn.Module:
    with seeded(seed):
        model = deeplabv3(len(SCENE_CLASSES), None if s.untrained else s.weights)
    if s.untrained:
        return model
    # A layer that was never trained has no statistics to freeze, so they are measured first.
    if s.weights:
        fixes.freeze_batchnorm(model.backbone)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "not recalibrated")  # the frozen backbone
        fixes.recalibrate_batchnorm(model, LargeScenes(4, 8, s.resolution, seed + 1))
    return fixes.unfreeze_batchnorm(model)


_TASK = Task(
    model=_model,
    batches=lambda s, seed: LargeScenes(s.steps, 4, s.resolution, seed),
    evaluate=lambda s, model: evaluate_large(model, s.resolution),
)

CASE = scale_up(
    small.CASE,
    partial(small.train, task=_TASK),
    build=_model,
    on_gpu={"resolution": 256, "steps": 30},
    on_cpu={"resolution": 64},
    smallest=16,
    parameters=[Number("frozen", "BatchNorm layers frozen, from the input", _LAYERS, 0, _LAYERS)],
    variants={
        "low_lr": Variant("frozen, lr 0.001", {"lr": 1e-3}),
        **{
            name: Variant(variant.label, {**variant.changes, "frozen": _LAYERS})
            for name, variant in small.CASE.variants.items()
            if "untrained" in variant.changes
        },
    },
    claims=[
        explodes("broken", "with BatchNorm frozen, DeepLabV3's loss explodes"),
        explodes("fp32", "it explodes in fp32 too"),
        learns("bn_training", "with BatchNorm training it learns", 0.55, weights="pre-trained"),
        learns("fixed", "frozen, with rescaled filters, it learns", 0.55, weights="pre-trained"),
        learns("low_lr", "frozen, at a tenth of the lr, it learns", 0.55, weights="pre-trained"),
    ],
)
