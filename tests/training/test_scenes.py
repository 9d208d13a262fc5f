import pytest
import torch

from ampteach.training.tasks.scenes import IGNORE, LargeScenes, scene_batches


@pytest.mark.parametrize("unlabelled", [3, 0, 20])
def test_just_that_many_crops_are_empty(unlabelled):
    labels = torch.cat([labels for _, labels in scene_batches(10, unlabelled)])
    assert (labels == IGNORE).flatten(1).all(1).sum() == unlabelled
    assert set(labels.unique().tolist()) <= {0, 1, 2, IGNORE}


def test_more_than_there_are():
    with pytest.raises(ValueError, match="unlabelled must be from 0 to the number of crops"):
        scene_batches(10, 21)


def test_large_scenes_are_seeded_and_have_the_unlabelled_crops_asked_for():
    scenes = LargeScenes(steps=5, count=2, size=48, seed=3, unlabelled=3)
    labels = torch.cat([labels for _, labels in scenes])
    assert labels.shape == (10, 48, 48) and (labels == IGNORE).flatten(1).all(1).sum() == 3
    assert torch.equal(labels, torch.cat([labels for _, labels in scenes]))
