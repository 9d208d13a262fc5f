"""The state of the global random generators. Reading it does not wait for a GPU."""

import random
import sys
from contextlib import ExitStack

import torch
from torch import Tensor


def random_state() -> dict[str, Tensor]:
    """By device type: that of the CPU and, if it is in use, of the current CUDA device."""
    state = {"cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def restore_on_exit(undo: ExitStack) -> None:
    """The generators of Python, of numpy and of torch on the CPU."""
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    undo.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):  # torch has imported it, if it is installed
        undo.callback(numpy.random.set_state, numpy.random.get_state())
