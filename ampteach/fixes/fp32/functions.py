"""The torch functions that need special care, by name."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names(
    """__getitem__ __iter__ adjoint as_strided atleast_1d atleast_2d atleast_3d broadcast_tensors
    broadcast_to chunk conj contiguous cpu cuda detach diagonal dsplit expand expand_as flatten
    hsplit moveaxis movedim narrow permute pin_memory positive ravel real reshape reshape_as
    resolve_conj resolve_neg select slice_inverse split split_with_sizes squeeze swapaxes swapdims t
    tensor_split transpose unbind unflatten unfold unsqueeze values view view_as vsplit xpu"""
)
VIEW_OR_COPY = _names("__getitem__ contiguous flatten ravel reshape reshape_as")
_CHANGES_OF_METADATA = _names(
    """__delete__ __set__ __setstate__ as_strided_ detach_ requires_grad_ resize_ resize_as_ set_
    share_memory_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_"""
)
_QUERIES = _names(
    """__array__ __deepcopy__ __dlpack__ __format__ __get__ __hash__ __len__ __reduce_ex__ __repr__
    _has_compatible_shallow_copy_type data_ptr dim dim_order element_size get_device is_complex
    is_contiguous is_floating_point is_inference is_pinned is_set_to is_shared item ndimension
    nelement numel numpy record_stream size storage storage_offset stride tolist untyped_storage"""
)
_AUTOGRAD = _names("backward grad register_hook register_post_accumulate_grad_hook retain_grad")
# These need the tensor itself, and not an fp32 copy.
NO_ARITHMETIC = VIEWS | _CHANGES_OF_METADATA | _QUERIES | _AUTOGRAD | {"copy_"}

UPDATE_STATISTICS = _names(
    "batch_norm batch_norm_gather_stats_with_counts instance_norm native_batch_norm"
)
_IN_PLACE_OPERATORS = _names(
    "__iadd__ __idiv__ __ifloordiv__ __imod__ __imul__ __ipow__ __isub__ __itruediv__ __setitem__"
)

# These refuse mixed dtypes. After an island, the first are computed in 16 bits, the others in fp32.
NARROWING = _names(
    """__matmul__ __rmatmul__ __setitem__ addbmm addmm addmv baddbmm batch_norm bilinear bmm conv1d
    conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d dot einsum embedding_bag
    gru_cell index_add_ index_copy_ index_put_ instance_norm lerp_ linear lstm_cell masked_scatter_
    matmul mm multi_head_attention_forward mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention scatter_ scatter_add_ tensordot"""
)
WIDENING = _names(
    """cdist grid_sample group_norm index_add index_copy index_put layer_norm lerp masked_scatter
    rms_norm scatter scatter_add"""
)


def is_in_place(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
