"""A call for every operator that has an autocast rule on either device."""

from dataclasses import dataclass

import torch


@dataclass
class T:
    """A tensor argument. Those of kind "float" take the dtypes under test."""

    shape: tuple
    kind: str = "float"

    def make(self, dtype, device):
        if self.kind == "float":
            return torch.full(self.shape, 0.5, dtype=dtype, device=device)
        if self.kind == "matrix":  # symmetric and positive definite
            return torch.eye(self.shape[0], dtype=dtype, device=device)
        if self.kind == "pivots":
            return torch.ones(self.shape, dtype=torch.int32, device=device)
        return torch.zeros(self.shape, dtype=torch.int64, device=device)


def F(*shape):
    return T(shape)


def Index(*shape):
    return T(shape, "index")


V, M, EYE, B = F(4), F(4, 4), T((4, 4), "matrix"), F(2, 4, 4)
X1, X2, X3 = F(1, 2, 4), F(1, 2, 4, 4), F(1, 2, 4, 4, 4)
W1, W2, W3 = F(2, 2, 1), F(2, 2, 1, 1), F(2, 2, 1, 1, 1)
CONV = (X2, W2, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
BOXES = F(1, 5)

_TABLE = {
    """acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan softplus sum
    prod norm.Scalar pdist trace nuclear_norm linalg_vector_norm linalg_matrix_norm.str_ord fft_fft
    fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft fft_rfft2 fft_rfftn""": (M,),
    "fft_hfft fft_irfft fft_irfft2 fft_irfftn": (F(4, 5),),
    "fft_ihfft": (M,),
    """inverse pinverse geqrf svd cholesky_inverse _lu_with_info linalg_cholesky linalg_cholesky_ex
    linalg_cond linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_inv linalg_inv_ex
    cholesky qr
    linalg_qr linalg_svd linalg_svdvals linalg_matrix_rank.atol_rtol_float linalg_matrix_sqrth
    linalg_matrix_rank.atol_rtol_tensor""": (EYE,),
    """mm matmul linear linalg_vecdot pow.Tensor_Tensor atan2 cosine_similarity cdist dist kl_div
    l1_loss mse_loss huber_loss smooth_l1_loss soft_margin_loss hinge_embedding_loss polar
    binary_cross_entropy binary_cross_entropy_with_logits""": (M, M),
    "linalg_solve linalg_lstsq cholesky_solve triangular_solve": (EYE, EYE),
    "addmm addcdiv addcmul triplet_margin_loss margin_ranking_loss": (M, M, M),
    "_addmm_activation": (M, M, M),
    "softmax.int log_softmax.int cumsum cumprod prod.dim_int linalg_matrix_norm": (M, 1),
    "sum.dim_IntList logsumexp frobenius_norm.dim": (M, [1]),
    "nll_loss cross_entropy_loss multi_margin_loss": (M, Index(4)),
    "multilabel_margin_loss": (M, Index(4, 4)),
    "multilabel_margin_loss_forward": (M, Index(4, 4), 1),
    "nll_loss2d": (X2, Index(1, 4, 4)),
    "cat stack chain_matmul linalg_multi_dot": ([M, M],),
    "einsum": ("ij,jk", [M, M]),
    "dot vdot": (V, V),
    "mv orgqr linalg_householder_product": (M, V),
    "ormqr": (M, V, M),
    "addmv": (V, M, V),
    "addr": (M, V, V),
    "bmm": (B, B),
    "baddbmm": (B, B, B),
    "addbmm": (M, B, B),
    "bilinear": (M, M, F(2, 4, 4)),
    "cross": (F(4, 3), F(4, 3), 1),
    "tensordot": (M, M, [0], [0]),
    "prelu": (M, F(1)),
    "pow.Tensor_Scalar": (M, 2),
    "pow.Scalar": (2, M),
    "norm.ScalarOpt_dim": (M, 2, [1]),
    "nuclear_norm.dim": (M, [0, 1]),
    "renorm": (M, 2, 0, 1),
    "layer_norm": (M, [4], V, V),
    "native_layer_norm": (M, [4], V, V, 1e-5),
    "rms_norm": (M, [4], V),
    "group_norm": (M, 2, V, V),
    "poisson_nll_loss": (M, M, True, False, 1e-8, 1),
    "cosine_embedding_loss": (M, M, V),
    "ctc_loss.IntList": (F(4, 1, 3), Index(1, 2), [4], [2], 1),
    "index_put": (M, [Index(4)], M),
    "scatter_add": (M, 0, Index(4, 4), M),
    "index_copy": (M, 0, Index(4), M),
    "conv1d conv_transpose1d": (X1, W1),
    "conv2d conv_transpose2d.input": (X2, W2),
    "conv3d conv_transpose3d.input": (X3, W3),
    "conv1d.padding": (X1, W1, None, [1], "same"),
    "conv2d.padding": (X2, W2, None, [1, 1], "same"),
    "conv3d.padding": (X3, W3, None, [1, 1, 1], "same"),
    "conv_tbc": (F(4, 1, 2), F(1, 2, 2), F(2)),
    "convolution": CONV,
    "_convolution.deprecated": (*CONV, False, False, False),
    "_convolution": (*CONV, False, False, False, False),
    "scaled_dot_product_attention": (X2, X2, X2),
    "rnn_tanh_cell rnn_relu_cell": (M, M, M, M),
    "gru_cell": (M, M, F(12, 4), F(12, 4)),
    "lstm_cell": (M, [M, M], F(16, 4), F(16, 4)),
    "upsample_nearest1d _upsample_nearest_exact1d": (X1, [8]),
    "upsample_nearest2d _upsample_nearest_exact2d": (X2, [8, 8]),
    "upsample_nearest3d _upsample_nearest_exact3d": (X3, [8, 8, 8]),
    "upsample_linear1d": (X1, [8], False),
    """upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa""": (X2, [8, 8], False),
    "upsample_trilinear3d": (X3, [8, 8, 8], False),
    "grid_sampler grid_sampler_2d": (X2, F(1, 4, 4, 2), 0, 0, False),
    "grid_sampler_3d": (X3, F(1, 4, 4, 4, 3), 0, 0, False),
    "avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d": (X3, [2, 2, 2]),
    "fractional_max_pool2d": (X2, [2, 2], [2, 2], F(1, 2, 2)),
    "fractional_max_pool3d": (X3, [2, 2, 2], [2, 2, 2], F(1, 2, 3)),
    "max_unpool2d": (X2, Index(1, 2, 4, 4), [8, 8]),
    "max_unpool3d": (X3, Index(1, 2, 4, 4, 4), [8, 8, 8], [2, 2, 2], [0, 0, 0]),
    "reflection_pad1d replication_pad1d": (X1, [1, 1]),
    "reflection_pad2d replication_pad2d": (X2, [1] * 4),
    "replication_pad3d": (X3, [1] * 6),
    "fake_quantize_per_tensor_affine": (M, 0.1, 0, 0, 255),
    "quantile nanquantile": (M, V),
    "quantile.scalar nanquantile.scalar": (M, 0.5),
    "linalg_matrix_rank": (EYE, 0.1),
    "linalg_matrix_rank.tol_tensor": (EYE, F()),
    "linalg_cond.p_str": (EYE, "fro"),
    "linalg_tensorsolve": (EYE, V),
    "linalg_tensorinv": (EYE, 1),
    "lu_solve": (M, EYE, T((4,), "pivots")),
    "view_as_complex": (F(4, 2),),
    "stft": (F(16), 4, 2, 4, V, False, True, True),
    "stft.center": (F(16), 4, 2, 4, V, False, "reflect", False, True, True),
    "torchvision::nms": (M, V, 0.5),
    "torchvision::roi_align": (X2, BOXES, 1.0, 1, 1, 1, False),
    "torchvision::roi_pool torchvision::ps_roi_pool": (X2, BOXES, 1.0, 1, 1),
    "torchvision::ps_roi_align": (X2, BOXES, 1.0, 1, 1, 1),
    "torchvision::deform_conv2d": (X2, W2, X2, F(1, 1), F(2), 1, 1, 0, 0, 1, 1, 1, 1, False),
}
PROBES = {
    name if "::" in name else f"aten::{name}": arguments
    for names, arguments in _TABLE.items()
    for name in names.split()
}


def arguments(name, first, rest, device):
    """The probe's arguments: its first floating-point tensor as `first`, the others as `rest`."""
    dtypes = [first]

    def build(value):
        if isinstance(value, list):
            return [build(item) for item in value]
        if not isinstance(value, T):
            return value
        return value.make(dtypes.pop() if dtypes and value.kind != "index" else rest, device)

    return [build(value) for value in PROBES[name]]
