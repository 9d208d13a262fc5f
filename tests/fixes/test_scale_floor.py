import math

import pytest
import torch

from ampteach.fixes import ScaleCollapseError, stop_if_scale_collapsed
from ampteach.training.record import all_finite


def test_stops_a_collapse_while_the_weights_are_good(net):
    model, images = net
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu", 2.0**-12)
    with pytest.raises(ScaleCollapseError, match="not the scale"):
        for _ in range(3):
            scaler.scale(model(images * math.nan).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            stop_if_scale_collapsed(scaler)
    assert scaler.get_scale() == 2.0**-15 and all_finite(model.parameters())


def test_a_low_or_disabled_scaler_is_no_collapse():
    assert stop_if_scale_collapsed(torch.amp.GradScaler("cpu", 0.01)) is None
    assert stop_if_scale_collapsed(torch.amp.GradScaler("cpu", enabled=False), floor=8) is None


@pytest.mark.parametrize("floor", [0, -1, math.nan, math.inf])
def test_bad_floor(floor):
    with pytest.raises(ValueError, match="floor"):
        stop_if_scale_collapsed(torch.amp.GradScaler("cpu"), floor)
