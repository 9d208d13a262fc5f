"""Random numbers. Dropout draws from the CPU's generator, so that is the GPU's generator too."""

from collections.abc import Callable
from typing import Any

import torch

from ampteach.precision.redirect.patches import Patches, is_redirected, owners_of, sees_a_gpu
from ampteach.precision.redirect.places import Gpu, gpu_named

_StockGenerator = torch.Generator


def install(patches: Patches) -> None:
    shared = torch.default_generator
    patches.replace(torch, "Generator", _Generator)
    patches.replace(torch.cuda, "default_generators", (shared,))
    patches.answer(
        {
            **dict.fromkeys(("manual_seed", "manual_seed_all"), _manual_seed),
            **dict.fromkeys(("seed", "seed_all"), _seed),
            "initial_seed": lambda device=None: shared.initial_seed(),
            "get_rng_state_all": lambda: [shared.get_state()],
            "set_rng_state_all": lambda new_states: _restore(new_states[0]),
        }
    )
    # torch's own code gets these too: `fork_rng` calls them for the devices that a script names.
    for_everyone: dict[str, Callable[..., Any]] = {
        "get_rng_state": lambda _, device=None: shared.get_state(),
        "set_rng_state": lambda _, new_state, device=None: _restore(new_state),
    }
    for name, around in for_everyone.items():
        for owner in owners_of(name):
            patches.wrap(owner, name, around)


def _manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


def _seed() -> None:
    torch.default_generator.seed()


def _restore(state: torch.Tensor) -> None:
    if state.shape == torch.get_rng_state().shape:  # a real GPU's state means nothing here
        torch.set_rng_state(state)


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
