"""The products of the keys in (N, 2S + 1, C) `x` with (S, C, C) `weight`, in PyTorch."""

import torch
from torch import Tensor


def get_keys(x: Tensor) -> Tensor:
    """Returns the keys in `x` as an (S, N, C) view."""
    return x[:, : x.shape[1] // 2].transpose(0, 1)


def compute_scores(x: Tensor, weight: Tensor) -> Tensor:
    keys = get_keys(x)
    return torch.bmm(keys, weight.mT, out=x.new_empty(keys.shape))  # `out` disables autocast


def write_key_gradient(grad_scores: Tensor, weight: Tensor, grad_x: Tensor) -> None:
    torch.bmm(grad_scores, weight, out=get_keys(grad_x))


def compute_weight_gradient(grad_scores: Tensor, x: Tensor) -> Tensor:
    return torch.bmm(grad_scores.mT, get_keys(x))
