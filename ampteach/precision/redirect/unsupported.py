"""One clear line for what needs a real GPU.

That includes every public function and class of `torch.cuda` and `torch.accelerator` that no other
part has replaced, so a name that a later torch adds is refused by name and not by the driver.
"""

import importlib
import importlib.util
import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ampteach.precision.redirect import _torch_private as private
from ampteach.precision.redirect.patches import Patches, owners_of

_WORK_AS_THEY_ARE = ("is_initialized", "get_gencode_flags", "cudaStatus")
_GRAPHS = ("CUDAGraph", "Graph", "graph", "graph_pool_handle", "make_graphed_callables")
_NO_CPU_KERNEL = re.compile(r"Could not run '(.+?)' with arguments from the 'CPU' backend")


class NeedsGpuError(RuntimeError):
    """The script has asked for something that a CPU cannot stand in for."""


def install(patches: Patches) -> None:
    for owner, name in private.CUDA_STARTS:
        patches.wrap(owner, name, _refuse("this use of CUDA", "leave the call out"))
    for owner, name in private.CUDA_CALLS:
        patches.wrap(owner, name, _refuse(f"{owner.__name__}.{name}", "leave the call out"))
    patches.wrap(torch, "batch_norm_stats", _refuse("SyncBatchNorm on several ranks", "run one"))
    no_graphs = _refuse("a CUDA graph", "run the step without capturing it")
    for module in (torch.cuda, torch.accelerator):
        for name in module.__all__:
            if name not in _WORK_AS_THEY_ARE and (module, name) not in patches.replaced:
                by_name = _refuse(f"{module.__name__}.{name}", "leave the call out")
                for owner in owners_of(name):
                    _withhold(patches, owner, name, no_graphs if name in _GRAPHS else by_name)
    if importlib.util.find_spec("triton"):
        kernels = importlib.import_module("triton.runtime.jit").KernelInterface
        patches.wrap(kernels, "__getitem__", _refuse("a Triton kernel", "use torch's operators"))


def explain_missing_kernel(error: NotImplementedError) -> None:
    """Raises, if the error is torch's list of the devices that have a kernel for an operator."""
    if missing := _NO_CPU_KERNEL.match(str(error)):
        _refuse(f"the operator {missing[1]}", "use another")()


def _withhold(patches: Patches, module: object, name: str, refuse: Callable[..., Any]) -> None:
    value = getattr(module, name)
    if not isinstance(value, type):
        patches.pretend(module, name, refuse)
    elif not issubclass(value, BaseException):  # it stays a class, for annotations and isinstance
        patches.replace(module, name, type(name, (), {"__new__": refuse}))


def _refuse(what: str, way_out: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NeedsGpuError(
            f"{what} cannot be emulated on a CPU; {way_out}, or use a GPU"
        ) from None

    return refuse
