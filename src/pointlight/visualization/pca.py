"""Maps per-point features to colors by principal component analysis."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pointlight.seeding import seeded_generator

_SAMPLE_SIZE = 20_000
_CHUNK_ROWS = 65_536


def colorize_features(features: np.ndarray, rows: np.ndarray | None = None) -> Tensor:
    """Returns (N, 3) colors in [0, 1]: the first three principal components as red, green and blue.

    Each is scaled from its 1st to its 99th percentile in a fixed sample. A value that is not finite is read
    as 0.

    Args:
        features: (M, C), which may be memory-mapped.
        rows: the N rows to color. Defaults to all.
    """

    def read_rows(indices: Tensor) -> Tensor:
        return torch.from_numpy(np.asarray(features[indices.numpy()], np.float32)).nan_to_num(0, 0, 0)

    indices = torch.arange(len(features)) if rows is None else torch.from_numpy(rows)
    order = torch.randperm(len(indices), generator=seeded_generator("pca"))
    sample = read_rows(indices[order[:_SAMPLE_SIZE]].sort().values)
    centered = (sample - sample.mean(0)).double()
    axes = torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -3:].flip(1).float()
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # An eigenvector's sign is free.
    axes = F.pad(axes, (0, 3 - axes.shape[1]))
    low, high = (sample @ axes).quantile(torch.tensor([0.01, 0.99]), dim=0)
    components = torch.cat([read_rows(chunk) @ axes for chunk in indices.split(_CHUNK_ROWS)])
    return ((components - low) / (high - low)).nan_to_num(0.5).clamp(0, 1)
