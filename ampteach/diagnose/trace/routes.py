"""Operators that torch would compute differently as soon as any dispatch mode is present.

Some ask whether there is a mode. Others call further operators, for which a mode switches off
autocast and the lazy conjugate. Composites fall apart before a mode sees them, so they are met one
level higher, at autograd. test_operators.py sweeps torch's own samples of operators and modules.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ampteach.diagnose.core import _torch_private as private

aten = torch.ops.aten
StandAside = Callable[[Any, Any, Callable[[], Any]], Any]
_COMPOSITES = (
    aten.linalg_svdvals.default,  # under a mode these two compute the vectors too
    aten.linalg_eigvalsh.default,
    aten.bilinear.default,
    aten.pinverse.default,
    aten.linalg_pinv.default,
    aten.linalg_pinv.atol_rtol_float,
    aten.linalg_pinv.rcond_tensor,
)
# Where one of these does reach the tracer, it runs whole and as if there were no mode.
RUN_WHOLE = {op.overloadpacket.__name__ for op in _COMPOSITES} | {
    *("affine_grid_generator", "ctc_loss", "ldexp", "mvlgamma"),
    *("linalg_matrix_exp", "linalg_matrix_sqrth", "linalg_polar"),
    *("_native_multi_head_attention", "_transformer_encoder_layer_fwd"),
}


def keep_usual_routes(library: torch.library.Library, tracer: object, aside: StandAside) -> None:
    def whole(op: Any, *args: Any, **kwargs: Any) -> Any:
        return aside(op, args, partial(private.decompose, op, *args, **kwargs))

    for key in ("AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU"):
        library.impl(aten.ctc_loss.Tensor, partial(_ctc_loss, tracer), key)
        for op in _COMPOSITES:
            library.impl(op, partial(whole, op), key)


def _ctc_loss(tracer: object, scores: Tensor, text: Tensor, *rest: Any) -> Any:
    """Under a mode, a loss on the GPU would be divided by its lengths on the CPU, and raise."""
    lengths = rest[:2]
    integers = all(type(n) is Tensor and not n.is_floating_point() for n in lengths)
    # Lengths on the GPU stay tensors, since cuDNN takes them so, also inside a CUDA graph.
    on_cpu = integers and any(n.is_cpu for n in lengths)
    if on_cpu and private.modes() == [tracer] and not private.inside_functorch():
        frames, letters = (n.reshape(-1).tolist() for n in lengths)
        return aten.ctc_loss.IntList(scores, text, frames, letters, *rest[2:])
    return private.decompose(aten.ctc_loss.Tensor, scores, text, *rest)
