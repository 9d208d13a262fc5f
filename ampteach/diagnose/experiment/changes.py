"""The one thing that an experiment changes.

For one call of a model, the change is `fixes.in_fp32`. For a whole program it is a `Change`, which
also reaches the weights as they are made or loaded. It widens with `in_fp32` too, so what was
tested is what the reader gets.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as modules

from ampteach.diagnose.experiment import _torch_private as private
from ampteach.diagnose.experiment.reach import Mode, everywhere, wrapped
from ampteach.fixes.fp32.block import fp32_block
from ampteach.fixes.fp32.nested import HALF, half_dtype_in

_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16}
_MAY_ASK_FOR_16_BITS = (*_CASTS, "type")


@dataclass(frozen=True)
class Change:
    """What a program's run does differently. The default changes nothing."""

    dtype: torch.dtype | None = None  # takes the place of both 16-bit formats
    scaler: bool = True
    first_scale: float | None = None
    weight_cache: bool = True

    @contextmanager
    def applied(self, observers: Sequence[Mode] = ()) -> Iterator[None]:
        """`observers` see each call as the change has left it."""
        modes = list(observers)
        with ExitStack() as stack:
            if self.dtype is not None:
                stack.enter_context(_stored_in(self.dtype))
                modes.append(_OtherFormat(self.dtype) if self.dtype in HALF else _Fp32())
            if settings := self._of_autocast():
                stack.enter_context(_autocast_with(settings))
            if not self.scaler or self.first_scale is not None:
                stack.enter_context(wrapped(torch.amp.GradScaler, "__init__", self._build_scaler))
            if modes:
                stack.enter_context(everywhere(modes))
            yield

    def _of_autocast(self) -> dict[str, Any]:
        settings: dict[str, Any] = {} if self.weight_cache else {private.AUTOCAST_CACHE: False}
        if self.dtype in HALF:
            settings[private.AUTOCAST_DTYPE] = self.dtype
        elif self.dtype is not None:
            settings[private.AUTOCAST_ENABLED] = False
        return settings

    def _build_scaler(self, stock: Callable[..., None], scaler: Any, *args: Any, **kw: Any) -> None:
        stock(scaler, *args, **kw)
        if self.scaler:
            setattr(scaler, private.SCALER_FIRST_SCALE, self.first_scale)
        else:
            setattr(scaler, private.SCALER_ENABLED, False)


def has_16_bits(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call is given a 16-bit tensor, or asks for such a dtype."""
    values = [*args, *kwargs.values()]
    asks = any(isinstance(value, torch.dtype) and value in HALF for value in values)
    return asks or half_dtype_in(values) is not None


class _Fp32(Mode):
    """Autocast is off and the weights are fp32, so few calls need the slower `in_fp32`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if self.is_on and name != "__get__":
            with private.modes_off():
                narrow = has_16_bits(args, kwargs)
            if narrow or name in _MAY_ASK_FOR_16_BITS:
                with fp32_block():
                    return func(*args, **kwargs)
        return func(*args, **kwargs)


class _OtherFormat(Mode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on:
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in _CASTS:
            return args[0].to(self._dtype, **kwargs)
        kwargs = {key: _replaced(value, self._dtype) for key, value in kwargs.items()}
        return func(*[_replaced(value, self._dtype) for value in args], **kwargs)


def _replaced(value: Any, dtype: torch.dtype) -> Any:
    return dtype if isinstance(value, torch.dtype) and value in HALF else value


@contextmanager
def _stored_in(dtype: torch.dtype) -> Iterator[None]:
    """Weights can be 16-bit without a cast: from a checkpoint, or by the default dtype."""

    def convert(module: object, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.dtype in HALF and tensor.dtype != dtype:
            tensor.data = tensor.data.to(dtype)

    with (
        modules.register_module_parameter_registration_hook(convert),
        modules.register_module_buffer_registration_hook(convert),
        wrapped(torch, "set_default_dtype", lambda stock, d: stock(_replaced(d, dtype))),
    ):
        yield


def _autocast_with(settings: dict[str, Any]) -> AbstractContextManager[Any]:
    def enter(stock: Callable[..., Any], autocast: torch.autocast) -> Any:
        own = {name: getattr(autocast, name) for name in settings}
        if own.get(private.AUTOCAST_DTYPE, torch.float16) not in HALF:  # it asks for fp32
            return stock(autocast)
        vars(autocast).update(settings)
        try:
            return stock(autocast)
        finally:  # as a decorator, it outlives the experiment
            vars(autocast).update(own)

    return wrapped(torch.autocast, "__enter__", enter)
