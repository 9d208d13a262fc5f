"""Temporary replacements for torch's attributes, and who gets to see them."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any, Self
from unittest import mock

import torch

from ampteach.precision.redirect import _torch_private as private

_DEVICE_MODULES = [
    f"torch.{package}{part}"
    for package in ("cuda", "accelerator")
    for part in ("", ".memory", ".random", ".streams", ".graphs")
]
# The last chooses between a layer's compiled CUDA kernel and its version in torch's operators.
_TOLD_THE_TRUTH = ("torch.", "ampteach.", "triton.", "transformers.integrations.hub_kernels.")
# These parts of torch only test a tensor's device, or pass the answer on to the script.
_TOLD_OF_THE_GPU = ("torch.nn.modules.batchnorm.", "torch.nn.utils.rnn.")
_open: list["Patches"] = []


def is_redirected() -> bool:
    return bool(_open)


def is_cuda(device: object) -> bool:
    """True of "cuda:1", of torch.device("cuda"), and of a bare index."""
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.partition(":")[0] == "cuda")


def to_cpu(device: Any) -> Any:
    return "cpu" if is_cuda(device) else device


def owners_of(name: str) -> list[ModuleType]:
    """The modules of `torch.cuda` and `torch.accelerator` that have a function or class `name`."""
    modules = [sys.modules[module] for module in _DEVICE_MODULES if module in sys.modules]
    return [module for module in modules if callable(vars(module).get(name))]


def always(answer: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer


def is_told_the_truth(frame: FrameType) -> bool:
    """torch itself must know that there is no GPU."""
    module = f"{frame.f_globals.get('__name__')}."
    return module.startswith(_TOLD_THE_TRUTH) and not module.startswith(_TOLD_OF_THE_GPU)


def sees_a_gpu(depth: int = 1) -> bool:
    """Whether the code that is `depth` calls above our caller is to be told that there is one."""
    frame = sys._getframe(depth + 1)
    while frame.f_code.co_name == "__torch_function__" and frame.f_back:  # it only passes a call on
        frame = frame.f_back
    return is_redirected() and not is_told_the_truth(frame)


class Patches(ExitStack):
    """A replacement that someone has imported by name acts as the original once this is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.replaced: list[tuple[object, str]] = []

    def __enter__(self) -> Self:
        _open.append(self)
        self.callback(_open.remove, self)
        return self

    def replace(self, owner: object, name: str, value: object, create: bool = False) -> None:
        self.enter_context(mock.patch.object(owner, name, value, create=create))
        self.replaced.append((owner, name))

    def wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        """`around` is called with the original, and then the arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_redirected():
                return around(original, *args, **kwargs)
            return original(*args, **kwargs)

        self.enter_context(private.scripted_like(original, wrapper))
        self.replace(owner, name, wrapper)

    def pretend(self, owner: object, name: str, answer: Callable[..., Any]) -> None:
        """Scripts and libraries get `answer`, and torch gets the truth."""
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (answer if sees_a_gpu() else original)(*args, **kwargs)

        self.replace(owner, name, wrapper)

    def answer(self, answers: dict[str, Callable[..., Any]]) -> None:
        """`pretend` for each of these functions, wherever this version of torch has it."""
        for name, answer in answers.items():
            for owner in owners_of(name):
                self.pretend(owner, name, answer)
