"""Every private torch interface that the redirection uses. Each pair is an owner and a name."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.jit import _builtins
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _device as defaults
from torch.utils import checkpoint
from torch.utils._pytree import tree_map_only

CUDA_STARTS = [
    (owner, "_lazy_init") for owner in (torch.cuda, torch.cuda.memory, torch.cuda.random)
]
# These go to the driver without that start, or assert that a tensor is on a real GPU.
CUDA_CALLS = [
    (torch.cuda.memory, "_record_memory_history"),
    *((torch.nn.parallel, name) for name in ("data_parallel", "scatter", "gather", "replicate")),
]
BACKWARD_PASS = torch.autograd, "_engine_run_backward"
CUSTOM_BACKWARDS = [
    (BackwardCFunction, name)
    for name in ("apply", "apply_boxed")
    if name in vars(BackwardCFunction)
]
CUSTOM_FWD_CAST = torch.amp.autocast_mode, "_cast"
CHECKPOINT_AUTOCAST = checkpoint, "_get_autocast_kwargs"
CAPTURABLE_DEVICES = [
    (module, "_get_capturable_supported_devices")
    for name, module in list(sys.modules.items())
    if name.startswith("torch.optim.") and hasattr(module, "_get_capturable_supported_devices")
]
SYNC_BATCH_NORM_CHECK = torch.nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle"
DEFAULT_DEVICE = defaults.DeviceContext, "__init__"
STORAGE_CUDA = torch.storage._StorageBase, "cuda"
STORAGE_CPU = torch.storage._StorageBase, "cpu"
PARSE_TO = torch._C._nn._parse_to
PACK_SEQUENCE = torch._pack_padded_sequence  # their second results stay on the host
PAD_SEQUENCE = torch._pad_packed_sequence

modes_off = torch._C.DisableTorchFunction
storage_of = torch._C.TensorBase.untyped_storage


def forget_deserializer(deserializer: Callable[..., Any]) -> None:
    """The way back from `torch.serialization.register_package`."""
    registry = torch.serialization._package_registry
    registry[:] = [entry for entry in registry if entry[2] is not deserializer]


@contextmanager
def scripted_like(original: object, replacement: object) -> Iterator[None]:
    """TorchScript knows torch's functions by their identity, and would compile our wrappers."""
    table = _builtins._get_builtin_table()
    if id(original) in table:
        table[id(replacement)] = table[id(original)]
    try:
        yield
    finally:
        table.pop(id(replacement), None)


def default_device_for(func: Any) -> torch.device | None:
    """The device that `set_default_device` or `with torch.device(...)` would give to this call."""
    if defaults.CURRENT_DEVICE is None or func not in defaults._device_constructors():
        return None
    modes = _get_current_function_mode_stack()
    return next((m.device for m in modes if isinstance(m, defaults.DeviceContext)), None)


def inner_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """The dense tensor that holds the numbers of a sparse tensor, or of one inside `torch.func`."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return torch._C._functorch.get_unwrapped(tensor)
    if tensor.layout == torch.sparse_coo:
        return tensor._values()
    return tensor.detach().values() if str(tensor.layout).startswith("torch.sparse") else None


def set_format(autocast: torch.autocast, dtype: torch.dtype) -> None:
    """Give an autocast block a dtype that its constructor refuses for the CPU."""
    autocast.fast_dtype = dtype


def map_tensors(convert: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return tree_map_only(torch.Tensor, convert, nested)
