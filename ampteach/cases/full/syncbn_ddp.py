"""Segmentation with a ResNet-34, on two ranks with one crop each."""

from functools import partial

from torch import nn

from ampteach.cases.declaration import Claim, Runs, Settings, Task
from ampteach.cases.full.scaling_up import scale_up
from ampteach.cases.small import syncbn_ddp as small
from ampteach.training.networks.architectures import resnet34_segmenter
from ampteach.training.networks.models import seeded
from ampteach.training.tasks.scenes import SCENE_CLASSES, LargeScenes
from ampteach.training.tasks.segmentation import evaluate_large


def _model(s: Settings, seed: int) -> nn.Module:
    with seeded(seed):
        return resnet34_segmenter(len(SCENE_CLASSES), s.weights)


def _differences(runs: Runs) -> list[float]:
    pairs = zip(runs("fixed").history["loss"], runs("one_rank").history["loss"], strict=True)
    return [abs(two / one - 1) for two, one in pairs]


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
    claims=[
        small.nan_losses("broken", "a crop with no labels makes the loss NaN with 2 x 1", low=1),
        small.nan_losses("one_rank", "the same data gives no NaN with 1 x 2", high=0),
        small.nan_losses("fixed", "nor with 2 x 1 and the global mean", high=0),
        Claim(
            "first_losses_agree",
            "which gives the first loss of 1 x 2",
            "relative difference",
            lambda runs: _differences(runs)[0],
            high=0.01,
        ),
        Claim(
            "later_losses_drift",
            "but from random weights the two runs usually drift apart",
            "largest relative difference of a step's loss",
            lambda runs: max(_differences(runs)),
            low=0.02,
            usually=True,
            weights="random",
        ),
    ],
)
