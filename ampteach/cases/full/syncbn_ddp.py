"""Segmentation with a ResNet-34, on two ranks with one crop each."""

from functools import partial

from torch import nn

from ampteach.cases import syncbn_ddp as small
from ampteach.cases.declaration import Settings, Task
from ampteach.cases.full.scaling_up import scale_up
from ampteach.training.architectures import resnet34_segmenter
from ampteach.training.models import seeded
from ampteach.training.scenes import SCENE_CLASSES, LargeScenes
from ampteach.training.segmentation import evaluate_large


def _model(s: Settings, seed: int) -> nn.Module:
    with seeded(seed):
        return resnet34_segmenter(len(SCENE_CLASSES), s.weights)


_TASK = Task(
    model=_model,
    batches=lambda s, seed: LargeScenes(s.steps, 2, s.resolution, seed, s.unlabelled),
    evaluate=lambda s, model: evaluate_large(model, s.resolution),
)

CASE = scale_up(
    small.CASE,
    partial(small.train, task=_TASK, timeout=300),
    build=_model,
    on_gpu={"resolution": 512, "steps": 40},
    on_cpu={"resolution": 96},
    smallest=33,  # below that, BatchNorm would get one value for each channel
    claims=[],
)
