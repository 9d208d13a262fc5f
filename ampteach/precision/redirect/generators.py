"""Random numbers. Dropout draws from the CPU's generator, so that is the GPU's generator.

The host shares it until the script seeds or restores the GPU's generator alone. From then on, and
until `torch.manual_seed` seeds both, the host goes on with a copy. So a seed for the GPU does not
repeat a DataLoader's shuffling, or give each rank other first weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ampteach.precision.redirect import _torch_private as private
from ampteach.precision.redirect import moves
from ampteach.precision.redirect.moves import Args, Handler, Kwargs
from ampteach.precision.redirect.patches import Patches, is_redirected, owners_of, sees_a_gpu
from ampteach.precision.redirect.places import Gpu, first_gpu_in, gpu_named

_StockGenerator = torch.Generator
_shared = torch.default_generator
_TAKE_A_GENERATOR = {
    torch: """rand randn randint randperm rand_like randn_like randint_like normal bernoulli
        multinomial poisson""",
    Tensor: """uniform_ normal_ random_ bernoulli_ exponential_ geometric_ cauchy_ log_normal_
        bernoulli multinomial""",
    torch.nn.init: "uniform_ normal_ kaiming_uniform_",  # the others call a tensor's methods
}


class _Host:
    generator = _shared
    # torch and ampteach save one state, to run something again. The host's goes along with it.
    saved_with = WeakIdKeyDictionary()


def install(patches: Patches) -> None:
    patches.callback(setattr, _Host, "generator", _shared)
    patches.replace(torch, "Generator", _Generator)
    patches.replace(torch.cuda, "default_generators", (_shared,))
    patches.wrap(torch.cuda, "manual_seed_all", _seed_both)  # `torch.manual_seed` calls it
    patches.answer(
        {
            **dict.fromkeys(("manual_seed", "manual_seed_all"), _manual_seed),
            **dict.fromkeys(("seed", "seed_all"), _seed),
            "initial_seed": lambda device=None: _shared.initial_seed(),
            "get_rng_state_all": lambda: [_shared.get_state()],
            "set_rng_state_all": lambda new_states: _restore(new_states[0]),
        }
    )
    # torch's own code gets these too: `fork_rng` calls them for the devices that a script names.
    for_everyone: dict[str, Callable[..., Any]] = {
        "get_rng_state": lambda _, device=None: _shared.get_state(),
        "set_rng_state": lambda _, new_state, device=None: _restore(new_state),
    }
    for name, around in for_everyone.items():
        for owner in owners_of(name):
            patches.wrap(owner, name, around)
    for owner in (torch, torch.random):
        patches.wrap(owner, "get_rng_state", _get_state)
        patches.wrap(owner, "set_rng_state", _set_state)
        patches.pretend(owner, "initial_seed", lambda: _Host.generator.initial_seed())


def _draw(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if _Host.generator is not _shared and kwargs.get("generator") is None:
        if (device := kwargs.get("device")) is None:
            device = private.default_device_for(func)
        if not (first_gpu_in((*args, *kwargs.values())) if device is None else gpu_named(device)):
            kwargs = kwargs | {"generator": _Host.generator}
    return moves.with_device(func, args, kwargs)


HANDLERS: dict[Any, Handler] = {
    getattr(owner, name): _draw
    for owner, names in _TAKE_A_GENERATOR.items()
    for name in names.split()
}


def _set_host(state: Tensor) -> None:
    is_shared = torch.equal(state, _shared.get_state())
    _Host.generator = _shared if is_shared else _StockGenerator().set_state(state)


@contextmanager
def _for_the_gpu_alone() -> Iterator[None]:
    state = _Host.generator.get_state()
    yield
    _set_host(state)


def _seed_both(stock: Callable[[int], None], seed: int) -> None:
    _Host.generator = _shared
    stock(seed)


@_for_the_gpu_alone()
def _manual_seed(seed: int) -> None:
    _shared.manual_seed(int(seed))


@_for_the_gpu_alone()
def _seed() -> None:
    _shared.seed()


@_for_the_gpu_alone()
def _restore(state: Tensor) -> None:
    if state.shape == _shared.get_state().shape:  # a real GPU's state means nothing here
        _shared.set_state(state)


def _get_state(stock: Callable[[], Tensor]) -> Tensor:
    if sees_a_gpu(depth=2):
        return _Host.generator.get_state()
    _Host.saved_with[state := stock()] = _Host.generator.get_state()
    return state


def _set_state(stock: Callable[[Tensor], None], new_state: Tensor) -> None:
    if _Host.generator is _shared or new_state in _Host.saved_with:
        stock(new_state)
    _set_host(_Host.saved_with.get(new_state, new_state))


class _GpuGenerator(_StockGenerator):
    gpu: Gpu

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.gpu.device if sees_a_gpu() else self.gpu.twin


class _MakesGenerators(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _StockGenerator)

    def __call__(cls, device: Any = "cpu") -> Any:
        if not is_redirected() or (gpu := gpu_named(device)) is None:
            return _StockGenerator(device)
        generator = _GpuGenerator()
        generator.gpu = gpu
        return generator


class _Generator(metaclass=_MakesGenerators):
    """A class, since `torch.Generator` also stands in annotations and `isinstance` calls."""

    __module__, __qualname__ = "torch", "Generator"  # a pickled generator names its class
