"""Following the calls of PyTorch's functions that a model makes."""

CONVOLUTIONS = {f"{kind}{axes}d" for kind in ("conv", "conv_transpose") for axes in (1, 2, 3)}
SUMS_OF_PRODUCTS = {
    *("linear", "bilinear", "convolution", "conv_tbc", "deform_conv2d", *CONVOLUTIONS),
    *("matmul", "rmatmul", "mm", "bmm", "mv", "dot", "vdot", "vecdot", "multi_dot", "inner", "outer", "kron"),
    *("addmm", "addbmm", "baddbmm", "addmv", "addr", "sparse_mm", "einsum", "tensordot", "cdist", "cosine_similarity"),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "flex_attention"),
    *(f"{kind}{cell}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for cell in ("", "_cell")),
}


def name_of(function: object) -> str:
    """The same for a function, a method, a property, an operator and their forms in place."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return name_of(getattr(function, "__self__", None))
    return name.partition(".")[0].strip("_").removeprefix("linalg_")
