"""Make "cuda" mean the CPU, so that a script written for a GPU runs without one.

A torch function mode (`tensors`) sees every call on a tensor. It rewrites the calls that name a
device (`moves`), and keeps track of which tensors would be on the GPU (`places`). The other parts
replace attributes of torch until the block ends. Scripts and libraries are told that there is a
GPU, while torch's own code and ours are told the truth (`patches`).
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ampteach.precision.redirect import (
    amp,
    attention,
    autocast,
    caches,
    files,
    generators,
    hub_kernels,
    processes,
    queries,
    streams,
    tensor_types,
    tensors,
    unsupported,
)
from ampteach.precision.redirect.patches import Patches, is_redirected

__all__ = ["is_redirected", "redirected"]

# `unsupported` refuses whatever the parts before it have not replaced.
_PARTS = (
    *(amp, attention, autocast, caches, files, generators, hub_kernels, processes, queries),
    *(streams, tensor_types, tensors, unsupported),
)


@contextmanager
def redirected() -> Iterator[None]:
    """Does nothing where there is a GPU, or if the redirection is on already."""
    if is_redirected() or torch.cuda.is_available():
        yield
        return
    with ExitStack() as undo:
        # Compiled code would have its own CPU kernels, and none of CUDA's rounding.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        patches = undo.enter_context(Patches())
        for part in _PARTS:
            part.install(patches)
        undo.enter_context(tensors.in_this_thread())
        yield
