"""The softmax over each point's neighbors, in one pass over memory."""

from typing import Any

import torch
from torch import Tensor

from cuda_ops.edge_softmax import reference
from cuda_ops.native import kernels
from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.precision import uses_triton
from cuda_ops.runtime.row_limits import get_row_limit


class _EdgeSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor, is_valid: Tensor) -> Tensor:
        out = torch.empty_like(scores, dtype=torch.float32)
        kernels.edge_softmax(scores, is_valid, *scores.shape, get_row_limit(len(scores), scores), out)
        ctx.save_for_backward(scores, is_valid)
        return out

    @staticmethod
    @refuse_second_derivative("edge_softmax")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        scores, is_valid = ctx.saved_tensors
        grad_scores = torch.empty_like(scores)
        shape = *scores.shape, get_row_limit(len(scores), scores)
        kernels.edge_softmax_backward(scores, is_valid, *shape, grad.contiguous(), grad_scores)
        return grad_scores, None


def edge_softmax(scores: Tensor, is_valid: Tensor) -> Tensor:
    """Returns `scores.softmax(1) * is_valid` for (N, K, G) `scores` and the (N, K, 1) boolean `is_valid`.

    On a GPU, the result of bfloat16 scores is float32.
    """
    if scores.ndim != 3 or is_valid.shape != (*scores.shape[:2], 1):
        raise ValueError(
            f"expected (N, K, G) and (N, K, 1), not {tuple(scores.shape)} and {tuple(is_valid.shape)}"
        )
    if not uses_triton(scores) or scores.dtype not in (torch.float32, torch.bfloat16):
        return reference.edge_softmax(scores, is_valid)
    return _EdgeSoftmax.apply(scores.contiguous(), is_valid.contiguous())
