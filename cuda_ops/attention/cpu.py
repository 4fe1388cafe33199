"""Patch attention on the CPU, and in float64 on any device: `cpu.cpp` or PyTorch's fused attention."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cuda_ops.attention.patches import Patches
from cuda_ops.attention.reference import compute_position_bias
from cuda_ops.native import kernels
from cuda_ops.runtime import simd

_MAX_BIAS_ELEMENTS = 1 << 24  # bounds the size of the position bias tensor


def compute_attention(qkv: Tensor, patches: Patches, bias_table: Tensor | None) -> Tensor:
    if bias_table is not None or not simd.uses_simd(qkv):
        return _attend_in_batches(qkv, patches, bias_table)
    out = qkv.new_empty(len(qkv), *qkv.shape[2:])
    kernels.attend_within_patches(
        simd.LANES, qkv.contiguous(), *out.shape, patches.order, patches.bounds, len(patches.bounds),
        patches.max_length, out,
    )  # fmt: skip
    return out


def _attend_in_batches(qkv: Tensor, patches: Patches, bias_table: Tensor | None) -> Tensor:
    """Pads and batches patches of similar length. Discards the outputs at padding and overlap positions."""
    start, end, key_start, _ = patches.bounds[patches.bounds[:, 1] > 0].long().T
    lengths, patch_indices = (end - key_start).sort(descending=True, stable=True)
    outputs = []
    output_rows = []
    while len(patch_indices):
        max_length = int(lengths[0])
        batch_size = int((4 * lengths > 3 * max_length).sum())
        if bias_table is not None:
            batch_size = min(batch_size, max(1, _MAX_BIAS_ELEMENTS // (max_length**2 * qkv.shape[2])))
        batch_indices = patch_indices[:batch_size]
        positions = key_start[batch_indices, None] + torch.arange(max_length, device=qkv.device)
        is_valid = positions < end[batch_indices, None]
        rows = patches.order[positions * is_valid]
        query, key, value = (
            qkv.index_select(0, rows.flatten()).unflatten(0, rows.shape).permute(2, 0, 3, 1, 4)
        )
        mask = None if lengths[batch_size - 1] == max_length else is_valid[:, None, None, :]
        if bias_table is not None:
            cells = patches.grid[rows]
            mask = compute_position_bias(bias_table, cells, cells).masked_fill(
                ~is_valid[:, None, None, :], -torch.inf
            )
            mask = mask.to(qkv.dtype)
        out = F.scaled_dot_product_attention(query, key, value, mask)
        outputs.append(out.transpose(1, 2).flatten(0, 1))
        output_rows.append(
            torch.where(is_valid & (positions >= start[batch_indices, None]), rows, len(qkv)).flatten()
        )
        lengths = lengths[batch_size:]
        patch_indices = patch_indices[batch_size:]
    return torch.cat(outputs).index_select(0, torch.cat(output_rows).argsort()[: len(qkv)])
