"""Checkpoints that were saved on a GPU or are loaded onto one, and pinned data loaders."""

import warnings
from contextlib import suppress
from typing import Any

import torch

from ampteach.precision.redirect import _torch_private as private
from ampteach.precision.redirect import places
from ampteach.precision.redirect.patches import Patches

_BEFORE_TORCHS_OWN = 0  # torch tries the lowest priority first


def install(patches: Patches) -> None:
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda _: None, _stay_on_the_cpu)
    patches.callback(private.forget_deserializer, _stay_on_the_cpu)
    patches.wrap(*private.STORAGE_CUDA, _storage_to_gpu)
    patches.wrap(*private.STORAGE_CPU, _storage_to_host)

    warnings.filterwarnings("ignore", "'pin_memory' argument is set")  # it is then left off
    patches.callback(_drop_filter, warnings.filters[0])


def _stay_on_the_cpu(storage: Any, location: str) -> Any:
    if (gpu := places.gpu_named(location)) is None:
        return None
    places.mark_storage(storage, gpu)
    return storage


def _storage_to_gpu(_: Any, storage: Any, device: Any = None, non_blocking: bool = False) -> Any:
    gpu = places.gpu_named(device) or places.current_gpu()
    if places.gpu_of_storage(storage) is not gpu:
        places.mark_storage(storage := storage.clone(), gpu)
    return storage


def _storage_to_host(cpu: Any, storage: Any) -> Any:
    return storage.clone() if places.gpu_of_storage(storage) else cpu(storage)


def _drop_filter(entry: Any) -> None:
    with suppress(ValueError):  # the script has reset the filters
        warnings.filters.remove(entry)  # type: ignore[attr-defined]
