"""`emulate_cuda`: switches CUDA's rules and the fast kernels on and off."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from ampteach.precision import _torch_private as private
from ampteach.precision import casts, fft, kernels, refusals, sums
from ampteach.precision.redirect import redirected

_lock = threading.RLock()
_depth = 0
_undo = ExitStack()


def is_emulating() -> bool:
    """Whether an `emulate_cuda()` block is open, in any thread."""
    return _depth > 0


@contextmanager
def emulate_cuda(redirect: bool = False) -> Iterator[None]:
    """Make `torch.autocast("cpu", ...)` behave as it does on CUDA. Put it around backward too.

    Inside, CPU autocast follows CUDA's rules, and fp16 and bf16 convolutions, matrix products and
    attention run at nearly fp32's speed. CUDA tensors are not affected. It nests, and the last
    exit restores torch as it was. It holds for the whole process, other threads included, and it
    is not bit-exact with a GPU.

    With `redirect`, and no GPU, "cuda" means this CPU, and code written for a GPU runs as it is.
    """
    global _depth, _undo
    with _lock:
        if _depth == 0:
            _undo = _install()
        _depth += 1
    try:
        with redirected() if redirect else nullcontext():
            yield
    finally:
        with _lock:
            _depth -= 1
            if _depth == 0:
                _undo.close()


def _install() -> ExitStack:
    with ExitStack() as undo:
        overrides = private.Overrides()
        undo.callback(overrides.remove)
        for part in (casts, fft, kernels, refusals, sums):
            part.install(overrides)
        # In eval mode nn.Transformer layers take a fused path that bypasses autocast. They avoid
        # it under CUDA's autocast only. The switch is global, so a machine with a GPU keeps it.
        if not torch.cuda.is_available():
            mha = torch.backends.mha
            undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
        return undo.pop_all()
