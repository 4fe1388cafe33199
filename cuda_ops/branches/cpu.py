"""The branches for inference on the CPU. No hidden layer is written to memory."""

from torch import Tensor

from cuda_ops.attention import Patches, Rotary, patch_attention
from cuda_ops.branches.reference import Affine, Norm
from cuda_ops.convolution import KernelMap
from cuda_ops.linear.cpu import apply_layer_chain


def add_position(
    x: Tensor, source: Tensor, kernel_map: KernelMap, conv: Affine, proj: Affine, norm: Norm
) -> Tensor:
    table = kernel_map.table.int().contiguous()
    return apply_layer_chain(source, conv, proj, table=table, output_norm=norm, residual=x)


def add_attention(
    x: Tensor, patches: Patches, heads: int, norm: Norm, qkv: Affine, proj: Affine,
    bias_table: Tensor | None, rotary: Rotary | None,
) -> Tensor:  # fmt: skip
    attended = patch_attention(
        apply_layer_chain(x, qkv, input_norm=norm).unflatten(1, (3, heads, -1)), patches, bias_table, rotary
    )
    return apply_layer_chain(attended.flatten(1), proj, residual=x)


def add_mlp(x: Tensor, norm: Norm, up: Affine, down: Affine) -> Tensor:
    return apply_layer_chain(x, up, down, input_norm=norm, has_gelu=True, residual=x)
