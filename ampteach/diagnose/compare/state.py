"""Put a model back as it was, without a copy of it.

A snapshot remembers what each module's attributes refer to, and what the lists, dictionaries and
objects among them hold. That covers hooks, fixes and casts, since all of those only rebind names.
The contents of a tensor are copied just before the first write to it.
"""

import random
import sys
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ampteach.diagnose.compare._torch_private import tensor_hooks
from ampteach.diagnose.core import _torch_private as private
from ampteach.diagnose.core.randomness import restore_on_exit
from ampteach.diagnose.core.tensors import HALF, is_plain, whole

_DEPTH = 6  # of the containers and objects that are followed from a module or from an input
_SMALL = 2**16  # entries. Such a buffer is copied at once: BatchNorm's kernels declare no write.


def attributes(value: Any) -> dict[str, Any]:
    """Of an ordinary object. Empty for Python's own, such as a class, a logger or a thread."""
    package = type(value).__module__.partition(".")[0]
    foreign = package in sys.stdlib_module_names and type(value).__name__ != "SimpleNamespace"
    return {} if foreign or isinstance(value, type) else getattr(value, "__dict__", {})


class Snapshot(ExitStack):
    """Closing it restores all that was added."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[int, Any] = {}
        self._settled: WeakSet[UntypedStorage] = WeakSet()  # copied already, or new

    def add(self, value: Any, depth: int = _DEPTH) -> None:
        if id(value) in self._seen or not depth or isinstance(value, int | float | str | None):
            return
        self._seen[id(value)] = value
        parts: list[Any] = []
        if isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, torch.Generator):
            self.callback(value.set_state, value.get_state())
        elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            self.callback(value.setstate, value.getstate())
        elif type(value).__module__.startswith("numpy"):
            self._add_numpy(value)
        elif isinstance(value, tuple):
            parts = list(value)
        elif isinstance(value, list | set | deque | dict):
            self.callback(_refill, value, _contents(value))
            parts = list(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, nn.Module):
            self.add(vars(value))
        else:
            self.add(attributes(value), depth)
        for part in parts:
            self.add(part, depth - 1)

    def _add_tensor(self, tensor: Tensor) -> None:
        if tensor.is_leaf:
            hooks = {key for registered in tensor_hooks(tensor) for key in registered}
            self.callback(_restore_leaf, tensor, tensor.requires_grad, tensor.grad, hooks)
            tensor.grad = None
        if is_plain(tensor):
            self.callback(_rebind, tensor, tensor.data)
            if not isinstance(tensor, nn.Parameter) and tensor.numel() <= _SMALL:
                self.before_write([tensor])

    def _add_numpy(self, value: Any) -> None:
        numpy = sys.modules["numpy"]
        if isinstance(value, numpy.random.Generator):
            self.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif isinstance(value, numpy.random.RandomState):
            self.callback(value.set_state, value.get_state(legacy=False))
        elif type(value) is numpy.ndarray and value.flags.writeable and value.size <= _SMALL:
            self.callback(numpy.copyto, value, value.copy())

    def add_optimizers(self) -> None:
        """Each one that steps a weight which was added, just before it does so."""

        def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            if any(id(p) in self._seen for g in optimizer.param_groups for p in g["params"]):
                private.unobserved(self.add, optimizer.state)

        self.enter_context(register_optimizer_step_pre_hook(before_step))

    def add_random_state(self, device: torch.device) -> None:
        restore_on_exit(self)
        if device.type != "cpu":
            count = torch.get_device_module(device).device_count()
            self.enter_context(torch.random.fork_rng(range(count), device_type=device.type))

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(is_plain, tensors):
            if tensor.untyped_storage() not in self._settled:
                self.made([tensor])
                memory = whole(tensor)
                self.callback(private.unobserved, _write, memory, memory.clone())

    def made(self, tensors: Iterable[Tensor]) -> None:
        """These are new, so a write to them need not be undone."""
        self._settled.update(t.untyped_storage() for t in tensors if is_plain(t))

    def widen_state(self) -> None:
        """Make the 16-bit buffers and caches fp32, or what is written to them would be rounded."""
        sharing: dict[UntypedStorage, list[Tensor]] = {}
        for tensor in filter(is_plain, self._seen.values()):
            sharing.setdefault(tensor.untyped_storage(), []).append(tensor)
        for tensor, *views in sharing.values():
            alone = not views and private.base(tensor) is tensor
            is_state = not (tensor.requires_grad or isinstance(tensor, nn.Parameter))
            if tensor.dtype in HALF and alone and is_state:
                tensor.data = tensor.float()


def _contents(container: Any) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _refill(container: Any, contents: list[Any]) -> None:
    def identities(parts: list[Any]) -> list[Any]:
        flat = [half for pair in parts for half in pair] if isinstance(container, dict) else parts
        return [*map(id, flat)]

    if identities(_contents(container)) != identities(contents):
        container.clear()
        for part in contents:
            if isinstance(container, dict):
                container[part[0]] = part[1]
            else:
                (container.add if isinstance(container, set) else container.append)(part)


@torch.inference_mode()  # in which any tensor may be written to
def _write(memory: Tensor, contents: Tensor) -> None:
    memory.copy_(contents)


def _restore_leaf(tensor: Tensor, trainable: bool, grad: Tensor | None, hooks: set[int]) -> None:
    if not tensor.is_leaf:  # a result with a history was written to it
        if private.base(tensor) is not tensor:
            return  # torch cannot detach a view in place
        tensor.detach_()
    if tensor.requires_grad != trainable:
        tensor.requires_grad_(trainable)
    tensor.grad = grad
    for registered in tensor_hooks(tensor):
        for key in registered.keys() - hooks:
            del registered[key]


def _rebind(tensor: Tensor, data: Tensor) -> None:
    now, then = ((t.shape, t.stride(), t.storage_offset()) for t in (tensor, data))
    if tensor.untyped_storage() is not data.untyped_storage() or now != then:
        tensor.data = data
