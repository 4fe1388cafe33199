"""A linear layer or a sparse convolution, fused with the layers around it, for inference on the CPU."""

import torch.nn.functional as F
from torch import Tensor

from cuda_ops.native import kernels
from cuda_ops.runtime import simd

_NO_NORM = None, None, 0.0


def _pack_layer(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the weight as (taps, panels, C_in, panel width), and the bias, both padded to whole panels."""
    panel_width = 2 * simd.LANES
    weight = weight.reshape(len(weight), -1, weight.shape[-1])
    padding = -len(weight) % panel_width
    bias = F.pad(weight.new_zeros(len(weight)) if bias is None else bias, (0, padding))
    if padding:
        weight = F.pad(weight, (0, 0, 0, 0, 0, padding))
    return weight.unflatten(0, (-1, panel_width)).permute(2, 0, 3, 1).contiguous(), bias


def apply_layer_chain(
    x: Tensor,
    first: tuple[Tensor, Tensor | None],
    second: tuple[Tensor, Tensor] | None = None,
    *,
    table: Tensor | None = None,
    input_norm: tuple[Tensor, Tensor, float] | None = None,
    has_gelu: bool = False,
    output_norm: tuple[Tensor, Tensor, float] | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Returns `residual + output_norm(second(gelu(first(input_norm(x)))))`, without the omitted steps.

    The caller checks `simd.uses_simd` and the shapes. A layer is a weight and a bias, and a norm is a
    LayerNorm's weight, bias and eps. With a kernel map's `table`, `first` is a convolution.
    """
    assert table is None or input_norm is None
    taps, output_count = (1, len(x)) if table is None else table.shape
    out = x.new_empty(output_count, len((second or first)[0]))
    kernels.apply_layer_chain(
        simd.LANES, x.contiguous(), len(x), output_count, table, taps, *(input_norm or _NO_NORM),
        *_pack_layer(*first), x.shape[1], len(first[0]), has_gelu,
        *(_pack_layer(*second) if second else (None, None)), out.shape[1], *(output_norm or _NO_NORM),
        None if residual is None else residual.contiguous(), out,
    )  # fmt: skip
    return out
