"""The sparse operators in plain, differentiable PyTorch, with no shape that depends on a tensor's values."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:  # these modules import this one
    from cuda_ops.attention import Patches
    from cuda_ops.convolution import KernelMap
    from cuda_ops.voxels import Groups

PLACEHOLDER_DOMAIN = "cuda_ops.placeholder"
_placeholders_enabled = ContextVar("placeholders", default=False)


@contextmanager
def emit_placeholders() -> Iterator[None]:
    """Makes ONNX exports in this context emit one node for each operator, which `onnx_nodes` expands."""
    token = _placeholders_enabled.set(True)
    try:
        yield
    finally:
        _placeholders_enabled.reset(token)


def _uses_placeholders() -> bool:
    return not torch.compiler.is_dynamo_compiling() and _placeholders_enabled.get()


def _emit_placeholder(name: str, inputs: list[Tensor], shape: tuple[int, ...], **attributes: Any) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{PLACEHOLDER_DOMAIN}::{name}", inputs, attributes, dtype=inputs[0].dtype, shape=shape, version=1
    )


def pool(x: Tensor, groups: "Groups", reduce: str) -> Tensor:
    shape = groups.starts.shape[0] - 1, x.shape[1]
    if _uses_placeholders():
        if isinstance(shape[0], int) and shape[0] == 1:  # the graph's one cloud
            return getattr(x, "amax" if reduce == "max" else reduce)(0, keepdim=True)
        inputs = [x, groups.group_index, groups.starts]
        return _emit_placeholder("Pool", inputs, shape, reduce=reduce, channels=x.shape[1])
    index = groups.group_index.long()[:, None].expand_as(x)
    if reduce == "max":
        # The gather gives a tied maximum's gradient to the first row, as the kernel does.
        values = x.detach()
        maxima = values.new_zeros(shape).scatter_reduce(0, index, values, "amax", include_self=False)
        row_count = x.shape[0]
        rows = torch.arange(row_count, device=x.device)[:, None]
        tied_rows = torch.where(values < maxima.gather(0, index), row_count, rows)
        first_rows = index.new_full(shape, row_count).scatter_reduce(0, index, tied_rows, "amin")
        return F.pad(x, (0, 0, 0, 1)).gather(0, first_rows)
    total = x.new_zeros(shape, dtype=torch.float32).scatter_add(0, index, x.float())
    if reduce == "mean":
        total = total / (groups.starts[1:] - groups.starts[:-1]).clamp(min=1)[:, None]
    return total.to(x.dtype)


def unpool(x: Tensor, groups: "Groups") -> Tensor:
    return x.index_select(0, groups.group_index)


def sparse_conv(x: Tensor, weight: Tensor, kernel_map: "KernelMap", bias: Tensor | None) -> Tensor:
    """Gathers every tap's input, with zeros for absent voxels, and computes one matrix product."""
    taps, output_count = kernel_map.table.shape
    out_channels = weight.shape[0]
    in_channels = weight.shape[-1]
    if _uses_placeholders():
        inputs = [x, weight, kernel_map.table]
        sizes = {"taps": taps, "in_channels": in_channels, "out_channels": out_channels}
        out = _emit_placeholder("SparseConv", inputs, (output_count, out_channels), **sizes)
        return out if bias is None else out + bias
    gathered = F.pad(x, (0, 0, 1, 0))[kernel_map.table.T + 1]
    return F.linear(gathered.flatten(1), weight.flatten(1), bias)


def patch_attention(qkv: Tensor, patches: "Patches", bias_table: Tensor | None) -> Tensor:
    """Pads every patch to one length, and masks the keys past its end."""
    from cuda_ops.attention.reference import compute_position_bias

    row_count, _, heads, head_dim = qkv.shape
    if _uses_placeholders():
        inputs = [qkv, patches.order]
        sizes = {"size": patches.size, "heads": heads, "head_dim": head_dim}
        if bias_table is not None:
            inputs += [patches.grid, bias_table]
            sizes["radius"] = bias_table.shape[1] // 2
        return _emit_placeholder("PatchAttention", inputs, (row_count, heads, head_dim), **sizes)

    # An exported program serves every batch, so it cannot use this batch's `max_length`.
    length = patches.size if torch.compiler.is_exporting() else patches.max_length
    start, end, key_start, _ = patches.bounds.long()[:, :, None].unbind(1)
    steps = torch.arange(length, device=qkv.device)
    positions = key_start + steps
    is_key = positions < end
    rows = patches.order[positions * is_key].long()
    query, key, value = qkv[rows].permute(2, 0, 3, 1, 4).unbind()
    mask = (is_key | (steps == 0))[:, None, None, :]  # an empty slot keeps one key, so its softmax is finite
    if bias_table is not None:
        cells = patches.grid[rows]
        mask = compute_position_bias(bias_table, cells, cells).masked_fill(~mask, -torch.inf).to(qkv.dtype)
    out = F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
    # Padding and overlap positions write to one extra row.
    output_rows = torch.where(is_key & (positions >= start), rows, row_count)
    return out.new_zeros(row_count + 1, heads, head_dim).index_put((output_rows,), out)[:row_count]
