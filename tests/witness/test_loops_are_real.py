"""Each faulty loop really suffers without watch, and its fix really cures it."""

import math
import statistics

import pytest
import torch
from support import faults

import ampteach

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def figure(loop, fixed, seed):
    torch.manual_seed(seed)
    _, _, step = loop.build(fixed)
    try:
        figures = [step(i) for i in range(loop.steps)]
    except (RuntimeError, ValueError, TypeError, AssertionError):
        if fixed:
            raise
        return math.inf
    last = statistics.fmean(figures[-5:])
    return last if math.isfinite(last) else math.inf


@pytest.mark.parametrize("name", [name for name, loop in faults.FAULTY.items() if loop.scored])
@pytest.mark.slow
def test_the_fix_cures_the_fault(name):
    with ampteach.emulate_cuda():
        for seed in range(3):
            broken, fixed = (figure(faults.FAULTY[name], fixed, seed) for fixed in (False, True))
            assert broken > 2 * abs(fixed), f"seed {seed}"
