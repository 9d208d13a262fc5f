"""What scripts ask of `torch.cuda` and `torch.accelerator`. There is one GPU, and it is empty.

Its figures resemble an A100's, the oldest with bf16. Scripts use them to choose a format or a
batch size.
"""

from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from ampteach.precision.redirect import _torch_private as private
from ampteach.precision.redirect import places
from ampteach.precision.redirect.patches import Patches, always

_GPU = SimpleNamespace(
    name="emulated on the CPU by ampteach",
    gcnArchName="emulated on the CPU by ampteach",
    uuid="00000000-0000-0000-0000-000000000000",
    major=8,
    minor=0,
    total_memory=80 * 2**30,
    multi_processor_count=108,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65_536,
    warp_size=32,
    L2_cache_size=40 * 2**20,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=163 * 2**10,
    shared_memory_per_multiprocessor=164 * 2**10,
    clock_rate=1_410_000,  # in kHz
    memory_clock_rate=1_593_000,
    memory_bus_width=5120,
    is_integrated=0,
    is_multi_gpu_board=0,
    pci_bus_id=0,
    pci_device_id=0,
    pci_domain_id=0,
)

_ANSWERS: dict[str, Any] = {
    "is_available": True,
    "is_bf16_supported": True,
    "is_tf32_supported": True,
    "can_device_access_peer": False,
    "device_count": 1,
    "current_accelerator": torch.device("cuda"),
    "get_device_name": _GPU.name,
    "get_device_properties": _GPU,
    "get_allocator_backend": "native",
    "get_per_process_memory_fraction": 1.0,
    "caching_allocator_disabled": nullcontext(),
    **dict.fromkeys(("mem_get_info", "get_memory_info"), (_GPU.total_memory, _GPU.total_memory)),
    **dict.fromkeys(("memory_summary", "list_gpu_processes"), _GPU.name),
}
_ZERO = """memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached
    max_memory_cached device_memory_used memory_usage utilization temperature power_draw clock_rate
    get_sync_debug_mode"""
_NOTHING = """init empty_cache empty_host_cache ipc_collect caching_allocator_enable
    set_per_process_memory_fraction set_sync_debug_mode reset_peak_memory_stats
    reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats
    reset_peak_host_memory_stats reset_accumulated_host_memory_stats"""
_STATISTICS = """memory_stats memory_stats_as_nested_dict host_memory_stats
    host_memory_stats_as_nested_dict"""
_CURRENT = "current_device current_device_index current_device_idx"
_CHOOSE = "set_device set_device_index set_device_idx"
_DTYPES = """bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64
    complex128"""


def _choose(device: Any) -> None:
    if not (isinstance(device, int) and device < 0) and (gpu := places.gpu_named(device)):
        places.Current.index = gpu.device.index


class _OnDevice:
    """`with torch.cuda.device(...)`."""

    def __init__(self, device: Any) -> None:
        self._device, self._before = device, 0

    def __enter__(self) -> None:
        self._before = places.Current.index
        _choose(self._device)

    def __exit__(self, *error: object) -> None:
        _choose(self._before)


class _OnDeviceOf(_OnDevice):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device)


def install(patches: Patches) -> None:
    patches.callback(_choose, 0)
    answers = _ANSWERS | dict.fromkeys(_ZERO.split(), 0) | dict.fromkeys(_NOTHING.split())
    patches.answer({name: always(answer) for name, answer in answers.items()})
    patches.answer(dict.fromkeys(_STATISTICS.split(), lambda *args, **kwargs: defaultdict(int)))
    patches.answer(dict.fromkeys(_CURRENT.split(), lambda: places.Current.index))
    patches.answer(dict.fromkeys(_CHOOSE.split(), _choose))
    patches.answer({"memory_snapshot": lambda *args, **kwargs: []})
    patches.answer({"get_arch_list": lambda: [f"sm_{_GPU.major}{_GPU.minor}"]})
    # One name, with two meanings.
    patches.pretend(torch.cuda, "get_device_capability", always((_GPU.major, _GPU.minor)))
    dtypes = {"supported_dtypes": {getattr(torch, name) for name in _DTYPES.split()}}
    patches.pretend(torch.accelerator, "get_device_capability", always(dtypes))

    patches.replace(torch.cuda, "device", _OnDevice)
    patches.replace(torch.cuda, "device_of", _OnDeviceOf)
    patches.replace(torch.accelerator, "device_index", _OnDevice)
    patches.pretend(torch.backends.cuda, "is_built", always(True))
    patches.pretend(torch, "get_device_module", _device_module(torch.get_device_module))
    for owner, name in private.CAPTURABLE_DEVICES:  # an optimizer's `capturable=True`
        patches.wrap(owner, name, lambda devices, *args, **kw: [*devices(*args, **kw), "cpu"])
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patches.wrap(torch.cuda.nvtx, name, always(None))
    for name in ("start", "stop"):
        patches.wrap(torch.cuda.profiler, name, always(None))


def _device_module(stock: Any) -> Any:
    return lambda device=None: stock("cuda" if device is None else device)
