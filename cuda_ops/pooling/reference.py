"""The definition of pooling and unpooling, which also handles float64 and integers."""

import torch
from torch import Tensor

from cuda_ops.voxels import Groups


def pool(x: Tensor, groups: Groups, reduce: str) -> Tensor:
    index = groups.group_index.long()[:, None].expand_as(x)
    out = x.new_zeros(len(groups), x.shape[1])
    if reduce != "max":
        return out.scatter_reduce(0, index, x, reduce, include_self=False)
    # The gradient of `amax` is shared among ties, so this gathers the first row that has the maximum.
    maximum = out.scatter_reduce(0, index, x.detach(), "amax", include_self=False)
    rows = torch.arange(len(x), device=x.device)[:, None]
    candidates = rows.where((x == unpool(maximum, groups)) | x.isnan(), len(x))
    argmax = index.new_full(out.shape, len(x)).scatter_reduce(0, index, candidates, "amin")
    return torch.cat([x, x.new_zeros(1, x.shape[1])]).gather(0, argmax)


def unpool(x: Tensor, groups: Groups) -> Tensor:
    return x[groups.group_index]
