"""What each cell of the matrix must do: work, or refuse for the reason that is listed here."""

import pytest
import torch

from support.matrix.models import ARCHITECTURES
from support.matrix.settings import Cell
from support.matrix.trials import TRIALS

FOR_BATCHNORM = ("freeze", "guard", "recalibrate", "rescale")
MIXED_DTYPES = "FSDP expects uniform original parameter dtype"  # torch's own refusal
REFUSALS = {
    ("measure", "reentrant"): "use_reentrant=False",
    ("balance", "reentrant"): "use_reentrant=False",
    ("measure", "inference"): "outside no_grad and inference mode",
    ("balance", "inference"): "outside no_grad and inference mode",
    ("measure", "fsdp2"): "FSDP reduces and frees gradients itself",
    ("balance", "fsdp2"): "FSDP reduces and frees gradients itself",
    ("rescale", "fsdp2"): "before fully_shard",
    ("cast_except", "fsdp2"): MIXED_DTYPES,
    ("cast_except_wide", "fsdp2"): MIXED_DTYPES,
}


def run_cell(trial, architecture, setting):
    cell = Cell(ARCHITECTURES[architecture], setting)
    reason = REFUSALS.get((trial, setting))
    if trial in FOR_BATCHNORM and architecture != "resnet":
        reason = "BatchNorm"
    if reason is MIXED_DTYPES and architecture == "resnet":
        reason = None  # its kept module has all the weights of the block
    if trial in ("measure", "balance") and setting == "fullgraph":
        torch.compiler.reset()  # torch refuses them a graph that has run an ordinary backward
    if reason is None:
        return TRIALS[trial](cell)
    with pytest.raises(AssertionError if reason is MIXED_DTYPES else ValueError, match=reason):
        TRIALS[trial](cell)
    return None


def run_on_rank(rank, device, *cell):
    return run_cell(*cell)
