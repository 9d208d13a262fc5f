"""How much arithmetic a call does: the multiply-adds of matmuls, convolutions and attention."""

import math
from collections.abc import Callable

from torch import Tensor

Count = Callable[[list[Tensor], Tensor], float]  # from the tensor operands and the first result


def _matmul(operands: list[Tensor], result: Tensor) -> float:
    return result.numel() * operands[-1].shape[max(operands[-1].ndim - 2, 0)]


def _weights_for_each_output(operands: list[Tensor], result: Tensor) -> float:
    return result.numel() * math.prod(operands[1].shape[1:])


def _weights_for_each_input(operands: list[Tensor], result: Tensor) -> float:
    return operands[0].numel() * math.prod(operands[1].shape[1:])


def _attention(operands: list[Tensor], result: Tensor) -> float:
    return (operands[0].numel() + result.numel()) * operands[1].shape[-2]


def _matrices_for_each_token(operands: list[Tensor], result: Tensor) -> float:
    weights = sum(t.numel() for t in operands if t.ndim == 2 and t.is_leaf and t is not operands[0])
    return math.prod(result.shape[:-1]) * weights


def _contraction(operands: list[Tensor], result: Tensor) -> float:
    """Exact for two matrices. Otherwise an estimate."""
    return math.sqrt(math.prod(tensor.numel() for tensor in [*operands[:2], result]))


_COUNTS: dict[Count, str] = {
    _matmul: "__matmul__ addbmm addmm addmv baddbmm bmm dot matmul mm mv",
    _weights_for_each_output: "conv1d conv2d conv3d linear",
    _weights_for_each_input: "conv_transpose1d conv_transpose2d conv_transpose3d",
    _attention: "scaled_dot_product_attention",
    _matrices_for_each_token: "gru gru_cell lstm lstm_cell multi_head_attention_forward rnn_relu "
    "rnn_relu_cell rnn_tanh rnn_tanh_cell",
    _contraction: "__rmatmul__ bilinear einsum tensordot",
}
MATMULS = {name: count for count, names in _COUNTS.items() for name in names.split()}


def multiply_adds(name: str, operands: list[Tensor], result: Tensor) -> float:
    if len(operands) < 2 or any(t.is_nested for t in operands):
        return 0
    return MATMULS[name](operands, result)
