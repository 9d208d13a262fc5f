"""Each fix, on each architecture, in each setting: it works, or it refuses with its reason."""

import pytest
import torch

pytest.importorskip("transformers")

from support.matrix.cells import run_cell, run_on_rank
from support.matrix.models import ARCHITECTURES
from support.matrix.settings import ON_ONE_RANK, ON_TWO_RANKS, Cell
from support.matrix.trials import TRIALS, precision_errors, usual_errors

from ampteach import emulate_cuda
from ampteach.training.distributed.ranks import on_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated"),
    pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad"),
]
CPU = torch.device("cpu")


@pytest.mark.parametrize("trial", TRIALS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("setting", ON_ONE_RANK)
def test_on_one_rank(trial, architecture, setting):
    # All trials share one cache of compiled graphs, so none may be given another's.
    with emulate_cuda(), torch._dynamo.config.patch(recompile_limit=100):
        run_cell(trial, architecture, setting)


@pytest.mark.parametrize("trial", TRIALS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("setting", ON_TWO_RANKS)
def test_on_two_ranks(trial, architecture, setting):
    first, second = on_ranks(run_on_rank, trial, architecture, setting, device=CPU, timeout=120)
    assert first is second is None or torch.equal(first, second)


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_without_a_fix_the_fragile_part_shows(architecture, autocast):
    cell, dtype = Cell(ARCHITECTURES[architecture], "eager"), None if autocast else torch.bfloat16
    with emulate_cuda():
        errors = precision_errors(cell, lambda model: model.to(dtype), autocast)
        usual = usual_errors(cell, autocast)
    assert all(found > 4 * sound for found, sound in zip(errors, usual, strict=True))
