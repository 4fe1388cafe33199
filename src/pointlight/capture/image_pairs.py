"""Selects the image pairs to match. Exhaustive matching takes hours for a few hundred images."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pointlight.seeding import seeded_generator

_VOCABULARY_SIZE = 128
_KMEANS_SAMPLE_COUNT = 50_000
_KMEANS_ITERATIONS = 10


def select_image_pairs(
    read_descriptors: Callable[[int], Tensor],
    image_count: int,
    similar_count: int = 20,
    adjacent_count: int = 2,
) -> list[tuple[int, int]]:
    """Returns the sorted index pairs (i, j), i < j, of the images to match.

    Similarity is that of VLAD vectors (Jégou et al. 2010), on a vocabulary learned from these images.

    Args:
        read_descriptors: Returns the (N, D) local features of the image at an index.
        similar_count: The number of most similar images that each image is paired with.
        adjacent_count: The number of following images that each image is paired with.
    """
    generator = seeded_generator("pairs")

    def sample_rows(rows: Tensor, max_count: int) -> Tensor:
        return rows[torch.randperm(len(rows), generator=generator)[:max_count]]

    def read_features(image_index: int) -> Tensor:
        return normalize(read_descriptors(image_index).float(), dim=1)

    samples_per_image = _KMEANS_SAMPLE_COUNT // image_count + 1
    samples = torch.cat([sample_rows(read_features(i), samples_per_image) for i in range(image_count)])
    if len(samples) == 0:
        return []
    centroids = sample_rows(samples, _VOCABULARY_SIZE)
    for _ in range(_KMEANS_ITERATIONS):
        residuals, cluster_sizes = _sum_residuals(samples, centroids)
        centroids = centroids + residuals / cluster_sizes.clamp_min(1)[:, None]

    def compute_vlad_vector(image_index: int) -> Tensor:
        residuals, _ = _sum_residuals(read_features(image_index), centroids)
        return normalize(residuals, dim=1).flatten()

    vlad_vectors = torch.stack([compute_vlad_vector(i) for i in range(image_count)])
    vlad_vectors = normalize(vlad_vectors - vlad_vectors.mean(0), dim=1)
    similarity = (vlad_vectors @ vlad_vectors.T).fill_diagonal_(-2)
    most_similar = similarity.topk(min(similar_count, image_count - 1)).indices.tolist()
    similar_pairs = {(min(i, j), max(i, j)) for i in range(image_count) for j in most_similar[i]}
    adjacent_pairs = {(i, j) for j in range(image_count) for i in range(max(0, j - adjacent_count), j)}
    return sorted(similar_pairs | adjacent_pairs)


def _sum_residuals(features: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns, per centroid, the (K, D) summed residuals of its nearest features and their (K,) count."""
    assignment = (features @ centroids.T - centroids.square().sum(1) / 2).argmax(1)
    residuals = torch.zeros_like(centroids).index_add_(0, assignment, features - centroids[assignment])
    return residuals, assignment.bincount(minlength=len(centroids))
