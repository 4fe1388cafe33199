"""Scalar and vector quantization by k-means, for SOG's codebooks and palette."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pointlight.prefetch import map_with_prefetch
from pointlight.seeding import seeded_generator

_CODEBOOK_ITERATIONS = 10
_MAX_GAP_FRACTION = 1 / 32  # of the initial levels, between two adjacent quantiles
_GAP_ITERATIONS = 64
_PALETTE_ITERATIONS = 4
_OVERRELAXATION = 1.8  # the factor of a centroid's update, with which 4 iterations equal 10 plain ones
_ROWS_PER_TASK = 1 << 14
_MAX_SAMPLE_COUNT = 1 << 17
_COARSE_CLUSTER_SIZE = 512  # the mean number of palette entries in a coarse cluster
_SCORES_PER_CHUNK = 1 << 18  # A chunk's scores stay in the CPU cache.


def fit_codebook(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns 256 sorted levels, and the uint8 index of the level nearest to each of `values`."""
    if values.numel() == 0:
        return torch.zeros(256), values.to(torch.uint8)
    # A stride that is prime does not select one channel.
    sample = torch.from_numpy(np.sort(values.flatten()[:: 1 if values.numel() < 1 << 21 else 37].numpy()))
    sample = torch.cat([values.min()[None], sample, values.max()[None]]).double()
    knots = sample[torch.linspace(0, len(sample) - 1, min(len(sample), 4096)).round().long()]
    # The squared error is least if the levels' density is the cube root of the values' density.
    weights = knots.diff(prepend=knots[:1]).pow(2 / 3)
    for _ in range(_GAP_ITERATIONS):  # The gap to an outlier would otherwise take nearly all levels.
        weights.clamp_max_(weights.sum() * _MAX_GAP_FRACTION)
    cumulative = weights.cumsum(0)
    targets = torch.linspace(0, 1, 256, dtype=torch.float64) * cumulative[-1]
    levels = knots[torch.searchsorted(cumulative, targets).clamp_max(len(knots) - 1)]
    for _ in range(_CODEBOOK_ITERATIONS):
        boundaries = pad((levels[1:] + levels[:-1]) / 2, (0, 1), value=math.inf)
        offsets = pad(torch.searchsorted(sample, boundaries, right=True), (1, 0))
        means = torch.segment_reduce(sample, "mean", offsets=offsets)
        levels = means.where(offsets.diff() > 0, levels).sort().values
    levels = levels.float()
    codes = torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2, out_int32=True)
    return levels, codes.to(torch.uint8)


def fit_palette(
    vectors: Tensor, weights: Tensor, max_size: int, thread_count: int = 0
) -> tuple[Tensor, Tensor]:
    """Returns at most `max_size` centroids of (N, D) `vectors`, and each vector's (N,) centroid index.

    Each coarse cluster is clustered separately, which takes a hundredth of the time of flat k-means. One
    that gets over twice the mean number of entries is split into coarse clusters again.

    Args:
        weights: (N,) positive factors of the vectors' squared errors.
        thread_count: the number of worker threads, or 0 for the calling thread. A chunk is too small for
            PyTorch's threads, whose barriers take over ten times its time when another process uses a core.
    """
    if len(vectors) <= max_size:
        return vectors, torch.arange(len(vectors))
    coarse_count = math.ceil(max_size / _COARSE_CLUSTER_SIZE)
    coarse_centroids, coarse_labels = _run_kmeans(vectors, weights, coarse_count, thread_count)
    errors = weights.sqrt() * (vectors - coarse_centroids[coarse_labels]).norm(dim=1)
    fractions = coarse_labels.bincount(errors.double() + 1e-30)
    sizes = 1 + (fractions / fractions.sum() * (max_size - len(fractions))).long()
    cluster_rows = coarse_labels.argsort().split(coarse_labels.bincount().tolist())
    clusters = [(rows, int(size)) for rows, size in zip(cluster_rows, sizes, strict=True) if len(rows)]

    def fit_cluster(cluster: tuple[Tensor, int]) -> tuple[Tensor, Tensor]:
        rows, size = cluster
        is_oversized = size > 2 * _COARSE_CLUSTER_SIZE and len(rows) < len(vectors)
        return (fit_palette if is_oversized else _run_kmeans)(vectors[rows], weights[rows], size)

    palettes: list[Tensor] = []
    labels = torch.empty_like(coarse_labels)
    results = map_with_prefetch(fit_cluster, clusters, thread_count, len(clusters))
    for (rows, _), (centroids, cluster_labels) in zip(clusters, results, strict=True):
        labels[rows] = cluster_labels + sum(map(len, palettes))
        palettes.append(centroids)
    return torch.cat(palettes), labels


def _run_kmeans(vectors: Tensor, weights: Tensor, count: int, thread_count: int = 0) -> tuple[Tensor, Tensor]:
    """Returns the centroids, and each vector's centroid index. Only the last iteration uses all vectors."""

    def run_iteration(centroids: Tensor, vectors: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        find_labels = partial(_find_nearest_centroids, centroids=centroids)
        labels = torch.cat(list(map_with_prefetch(find_labels, vectors.split(_ROWS_PER_TASK), thread_count)))
        totals = labels.bincount(weights, len(centroids))[:, None]
        sums = torch.zeros_like(centroids).index_add_(0, labels, vectors * weights[:, None])
        return (sums / totals).where(totals > 0, centroids), labels

    stride = len(vectors) // _MAX_SAMPLE_COUNT + 1
    sample = vectors[::stride].contiguous()
    sample_weights = weights[::stride]
    errors = sample_weights * (sample - sample.mean(0)).square().sum(1) + 1e-30
    centroids = sample[errors.multinomial(min(count, len(sample)), generator=seeded_generator("palette"))]
    for _ in range(_PALETTE_ITERATIONS - 1):
        means, _ = run_iteration(centroids, sample, sample_weights)
        centroids = centroids.lerp(means, _OVERRELAXATION)
    return run_iteration(centroids, vectors, weights)


def _find_nearest_centroids(vectors: Tensor, centroids: Tensor) -> Tensor:
    bias = -centroids.square().sum(1) / 2
    chunks = vectors.split(_SCORES_PER_CHUNK // len(centroids))
    # NumPy's argmax is vectorized, unlike PyTorch's.
    labels = [torch.addmm(bias, chunk, centroids.T).numpy().argmax(1) for chunk in chunks]
    return torch.from_numpy(np.concatenate(labels))
