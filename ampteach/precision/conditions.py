"""The state of torch in which the course's runs and measurements are made."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ampteach.precision.device import turn_off_tf32
from ampteach.precision.emulation import emulate_cuda


@contextmanager
def conditions(device: torch.device, one_thread: bool = True) -> Iterator[None]:
    """What every run and measurement relies on, whatever the caller has switched on or off."""
    with ExitStack() as stack:
        stack.enter_context(turn_off_tf32() if device.type == "cuda" else emulate_cuda())
        if one_thread:  # small models gain nothing from more, and give the same figures anywhere
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.is_autocast_enabled(device.type):
            # No weight cache: inside the caller's autocast it would outlive every update.
            stack.enter_context(torch.autocast(device.type, enabled=False, cache_enabled=False))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield
