"""A linear layer whose three matrix products take fp8 operands. Its weight stays in fp32."""

from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor, nn

from ampteach.errors import UsageError, unknown
from ampteach.precision import fp8
from ampteach.precision.fp8 import E4M3, E5M2, Quantized
from ampteach.training.networks.decoder import Decoder

SCALINGS = ("none", "tensor", "delayed", "row", "block")
HISTORY, HEADROOM = 16, 16  # delayed scaling allows HEADROOM times the peak of HISTORY steps
LAYERS = ("qkv", "out", "up", "down")


class Fp8Linear(nn.Module):
    """Stands in for `linear`, which has no bias: e4m3 inputs and weights, e5m2 gradients.

    For the last "input" and "gradient", `lost` has the share of non-zero entries that became 0,
    and `fill` the largest magnitude over the largest that fitted. `peaks` are the largest
    magnitudes that delayed scaling has seen lately.
    """

    def __init__(self, linear: nn.Linear, scaling: str, clamp: bool = True) -> None:
        super().__init__()
        if scaling not in SCALINGS:
            raise unknown("scaling", scaling, SCALINGS)
        if getattr(linear, "bias", None) is not None:
            raise UsageError("Fp8Linear has no bias; build the layer with bias=False")
        self.weight, self.scaling, self.clamp = linear.weight, scaling, clamp
        self.lost: dict[str, Tensor] = {}
        self.fill: dict[str, Tensor] = {}
        self.peaks: dict[str, deque[Tensor]] = defaultdict(deque)

    def forward(self, x: Tensor) -> Tensor:
        return _Products.apply(x.flatten(0, -2), self.weight, self).unflatten(0, x.shape[:-1])

    def quantize(self, role: str, x: Tensor) -> Quantized:
        dtype = E5M2 if role == "gradient" else E4M3
        if self.scaling == "delayed":
            rounded = fp8.quantize(x, dtype, expected=self._expect(role, x), clamp=self.clamp)
        else:
            rounded = fp8.quantize(x, dtype, self.scaling, clamp=self.clamp)
        if role != "weight":
            magnitude_bits = rounded.values.view(torch.uint8) & 0x7F
            entries = x.count_nonzero()
            self.lost[role] = (entries - magnitude_bits.count_nonzero()) / entries.clamp(min=1)
            self.fill[role] = x.abs().max() / (rounded.scales.max() * torch.finfo(dtype).max)
        return rounded

    def _expect(self, role: str, x: Tensor) -> Tensor:
        peaks, peak = self.peaks[role], x.abs().max()
        expected = HEADROOM * (torch.stack(tuple(peaks)).max() if peaks else peak)
        peaks.append(peak)
        if len(peaks) > HISTORY:
            peaks.popleft()
        return expected

    def transposed(self, x: Tensor, rounded: Quantized) -> Quantized:
        """Rows and blocks lie along the axis that a product sums, so they are rounded anew."""
        if self.scaling in ("row", "block"):
            return fp8.quantize(x.T, rounded.values.dtype, self.scaling)
        return Quantized(rounded.values.T, rounded.scales)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: Fp8Linear) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        ctx.rounded = layer.quantize("input", x), layer.quantize("weight", weight)
        return fp8.product(*ctx.rounded)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:  # type: ignore[override]
        layer = ctx.layer
        x, weight = map(layer.transposed, ctx.saved_tensors, ctx.rounded)
        rounded = layer.quantize("gradient", gradient)
        by_columns = layer.transposed(gradient, rounded)
        return fp8.product(rounded, weight), fp8.product(by_columns, x), None


def use_fp8(model: Decoder, scaling: str, clamp: bool = True) -> list[Fp8Linear]:
    """Put the block's four linear layers into fp8, and return them. The rest stays as it is."""
    layers = {name: Fp8Linear(getattr(model.block, name), scaling, clamp) for name in LAYERS}
    for name, layer in layers.items():
        setattr(model.block, name, layer)
    return list(layers.values())


def share_lost(layers: list[Fp8Linear], role: str = "gradient") -> Tensor:
    """The share of the last step's non-zero entries that fp8 made 0, in the worst layer."""
    return torch.stack([layer.lost[role] for layer in layers]).max()


def range_filled(layers: list[Fp8Linear]) -> Tensor:
    """The last step's largest gradient over the largest that fitted, in the worst layer."""
    return torch.stack([layer.fill["gradient"] for layer in layers]).max()
