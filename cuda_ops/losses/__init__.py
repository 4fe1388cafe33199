"""Losses on (N, C) logits and (N,) labels. On a GPU, each computes its value and its gradient together.

Each returns a float32 sum and the divisor of its mean, and does not synchronize.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cuda_ops.losses import reference
from cuda_ops.native import kernels

LossFunction = Callable[[Tensor], tuple[Tensor, Tensor]]


class _AttachGradient(torch.autograd.Function):
    """Makes `total` a function of `logits`. `run_reference` provides the second derivative."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, total: Tensor, grad_logits: Tensor, run_reference: LossFunction
    ) -> Tensor:
        ctx.save_for_backward(logits, grad_logits)
        ctx.run_reference = run_reference
        return total.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, grad_logits = ctx.saved_tensors
        if torch.is_grad_enabled():  # `create_graph=True`
            (result,) = torch.autograd.grad(ctx.run_reference(logits)[0], logits, grad, create_graph=True)
        else:
            result = torch.mul(grad_logits, grad, out=torch.empty_like(grad_logits, dtype=logits.dtype))
        return result, None, None, None


def _uses_kernels(logits: Tensor) -> bool:
    """Tests replace this, to run the kernels on the CPU."""
    return logits.is_cuda and not torch.compiler.is_compiling()


def _is_supported(logits: Tensor, labels: Tensor) -> bool:
    return (
        _uses_kernels(logits)
        and logits.dtype in (torch.float32, torch.bfloat16)
        and labels.dtype is torch.int64
        and logits.ndim == 2
        and labels.shape == logits.shape[:1]
        and 0 < logits.numel() < 1 << 31
    )


def sum_cross_entropy(
    logits: Tensor, labels: Tensor, class_weights: Tensor | None, smoothing: float, ignore_index: int
) -> tuple[Tensor, Tensor]:
    """Returns `F.cross_entropy` with `reduction="sum"`, and the sum of the labeled rows' class weights.

    `F.cross_entropy` is slow on a GPU: its smoothing synchronizes, and its mean uses one thread block.
    """
    settings = class_weights, smoothing, ignore_index

    def run_reference(logits: Tensor) -> tuple[Tensor, Tensor]:
        return reference.sum_cross_entropy(logits, labels, *settings)

    has_supported_weights = class_weights is None or (
        class_weights.dtype is torch.float32
        and class_weights.shape == logits.shape[1:]
        and class_weights.is_contiguous()
        and not class_weights.requires_grad
    )
    if not (_is_supported(logits, labels) and has_supported_weights):
        return run_reference(logits)
    grad_logits = logits.new_empty(logits.shape, dtype=torch.float32)
    terms = grad_logits.new_empty(2, len(labels))
    kernels.compute_cross_entropy(
        logits.contiguous(), labels.contiguous(), *logits.shape, *settings, terms, grad_logits
    )
    total, divisor = terms.sum(1).unbind()
    return _AttachGradient.apply(logits, total, grad_logits, run_reference), divisor


def sum_lovasz(logits: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Returns the sum of the Lovász-softmax losses of the classes in `labels`, and the number of those."""
    run_reference = partial(reference.sum_lovasz, labels=labels, ignore_index=ignore_index)
    if not _is_supported(logits, labels):
        return run_reference(logits)
    row_count, class_count = logits.shape
    rows = logits.contiguous()
    label_arguments = labels.contiguous(), row_count, class_count, ignore_index
    errors = logits.new_empty(class_count, row_count, dtype=torch.float32)
    kernels.compute_lovasz_errors(rows, *label_arguments, errors)
    order = errors.argsort(dim=1, descending=True)
    # One prefix sum over all classes is much faster than one for each class.
    prefix_sums = order.new_empty(order.numel(), dtype=torch.int32)
    kernels.flag_lovasz_targets(order, *label_arguments, prefix_sums)
    prefix_sums.cumsum_(0)
    grad_errors = errors  # the next kernel overwrites every element
    terms = errors.new_zeros(2, max(row_count, class_count))
    kernels.compute_lovasz_increments(order, prefix_sums, row_count, class_count, grad_errors, terms[1])
    grad_logits = errors.new_empty(logits.shape)
    kernels.compute_lovasz_gradient(rows, *label_arguments, grad_errors, terms, grad_logits)
    total, divisor = terms.sum(1).unbind()
    return _AttachGradient.apply(logits, total, grad_logits, run_reference), divisor
