"""Which device a run uses, and which precisions that device has."""

import platform
import re
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from ampteach.errors import UnsupportedError, UsageError, unknown

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def choose_device(wanted: str | torch.device | None = None) -> torch.device:
    """The device asked for; by default a GPU if this torch can run on it, else the CPU."""
    if wanted is None:
        if problem := missing_kernels():
            warnings.warn(f"Using the CPU: {problem}.", stacklevel=1)  # shown once
            return torch.device("cpu")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    match = re.fullmatch(r"cpu(?::0)?|cuda(?::(0|[1-9][0-9]{0,3}))?", str(wanted))
    if match is None:
        raise unknown("device", wanted, ("cpu", "cuda"))
    if match[0].startswith("cpu"):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UsageError(f'device "{wanted}" needs a GPU, and torch finds none; use "cpu"')
    if int(match[1] or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(f'no device "{wanted}"; the last GPU is "cuda:{count - 1}"')
    if problem := missing_kernels(torch.device(match[0])):
        raise UsageError(f'{problem}, or use "cpu"')
    return torch.device(match[0])


def missing_kernels(device: torch.device | None = None) -> str | None:
    """Why this build of torch cannot run on a GPU that it sees, or None if no reason is known.

    `torch.cuda.is_available()` is True for such a GPU, and the first operation on it fails.
    """
    if not torch.cuda.is_available() or torch.version.hip:  # ROCm has no compute capabilities
        return None
    try:
        targets, capability = torch.cuda.get_arch_list(), torch.cuda.get_device_capability(device)
    except (RuntimeError, AssertionError, AttributeError):
        return None  # CUDA is only emulated, or it does not start and will say why when it is used
    if not targets or any(_runs_on(target, capability) for target in targets):
        return None
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} "
        f"(compute capability {capability[0]}.{capability[1]}; this build has "
        f"{', '.join(targets)}); install a build for that GPU from https://pytorch.org"
    )


def _runs_on(target: str, capability: tuple[int, int]) -> bool:
    """Whether code compiled for a target, such as "sm_86", runs on a GPU.

    A binary (sm) runs on later GPUs of the same major version, and PTX (compute) on all later
    GPUs. The suffix "a" ties either to exactly one GPU, and "f" to the major version.
    """
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", target)
    if match is None:
        return True  # an unknown kind of target is no reason to give up a GPU
    built_for = int(match[2]), int(match[3])
    if match[4] == "a":
        return capability == built_for
    within_major = match[1] == "sm" or match[4] == "f"
    return capability >= built_for and (capability[0] == built_for[0] or not within_major)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):  # only Linux has this file
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def has_bf16(device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def need_bf16(device: torch.device) -> None:
    if not has_bf16(device):
        raise UnsupportedError(f"{device_name(device)} has no bf16; use fp16 or fp32")


def describe(device: torch.device) -> str:
    """One line that says where results come from."""
    if device.type == "cuda":
        where = f"a GPU ({device_name(device)}), with stock CUDA autocast"
    else:
        where = f"the CPU ({device_name(device)}), with CUDA's autocast rules emulated"
    missing = "" if has_bf16(device) else " It has no bf16, so the bf16 controls are skipped."
    if device.type != "cuda" and (problem := missing_kernels()):
        missing = f" The GPU is not used: {problem}."
    return f"Running on {where}; torch {torch.__version__}.{missing}"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """Stock autocast for "fp16" or "bf16"; switched off for any other precision."""
    if precision == "bf16":
        need_bf16(device)
    if precision in ("fp16", "bf16"):
        return torch.autocast(device.type, DTYPES[precision])
    return torch.autocast(device.type, enabled=False)


def turn_off_tf32() -> ExitStack:
    """With TF32, CUDA gives an fp32 control only fp16's ten mantissa bits. Closing restores it.

    torch has older switches and newer ones, and reading an older one raises unless both agree.
    `torch.export` and `cudnn.flags` read them, so both kinds are set.
    """
    backends: Any = torch.backends
    on_cuda = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    restore = ExitStack()
    # Restored last, since the older switches write to these.
    for backend in (*on_cuda, backends.mkldnn.matmul):
        restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    with suppress(RuntimeError):  # the caller has mixed the two kinds already
        allowed, backends.cudnn.allow_tf32 = backends.cudnn.allow_tf32, False
        restore.callback(setattr, backends.cudnn, "allow_tf32", allowed)
    with suppress(RuntimeError):
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    for backend in on_cuda:
        backend.fp32_precision = "ieee"
    return restore
