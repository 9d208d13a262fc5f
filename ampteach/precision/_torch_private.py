"""Every private torch interface that this subpackage uses."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Operator = torch._ops.OpOverload
modes_off = torch._C.DisableTorchFunction


def operator(name: str) -> Operator:
    """The operator with a full name such as `aten::sum.dim_IntList`."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def operators_with_kernel(key: str) -> set[str]:
    """Full names of the operators that have a kernel of their own for a dispatch key."""
    return set(torch._C._dispatch_get_registrations_for_dispatch_key(key))


@functools.cache
def argument_names(op: Operator) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def below_cpu_autocast() -> AbstractContextManager[Any]:
    """Calls inside this context bypass the CPU's autocast rules, as calls made by a rule must."""
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_CPU)


_AUTOCAST_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)  # type: ignore[attr-defined]


@contextmanager
def fake_cuda_autocast() -> Iterator[None]:
    """CUDA's fp16 autocast without a GPU: tensors made inside have a dtype, but no data."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.float16)
    try:
        with FakeTensorMode():
            yield
    finally:
        torch.set_autocast_enabled("cuda", before[0])
        torch.set_autocast_dtype("cuda", before[1])


class Overrides:
    """Kernels laid over torch's own, for the whole process, until `remove`."""

    def __init__(self) -> None:
        self._libraries: dict[str, torch.library.Library] = {}

    def add(self, name: str, key: str, kernel: Callable[..., Any], keyset: bool = False) -> None:
        namespace, _, rest = name.partition("::")
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._libraries[namespace].impl(rest, kernel, key, with_keyset=keyset)

    def remove(self) -> None:
        while self._libraries:
            self._libraries.popitem()[1]._destroy()


def fp8_product(
    a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, scale: torch.Tensor
) -> torch.Tensor:
    """`(scale * a) @ (scale * b).T` for fp8 matrices, whose rows the kernel wants contiguous."""
    return torch._scaled_mm(a.contiguous(), b.contiguous().T, scale, scale, out_dtype=dtype)


class CallCounter(TorchDispatchMode):
    """Inside `with`, counts the calls of each operator that is not a view, backward's included."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def __torch_dispatch__(
        self, op: Operator, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not op.is_view:
            self.calls[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))
