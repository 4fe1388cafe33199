"""The k-means palette and codebooks of SOG."""

import math

import pytest
import torch

from pointlight.io.splats import quantization

OPTIMAL_ERROR = math.sqrt(3) * math.pi / 2 / 256**2  # Panter and Dite's limit for 256 levels of N(0, 1)


def test_oversized_coarse_cluster_is_split_again(monkeypatch):
    monkeypatch.setattr(quantization, "_COARSE_CLUSTER_SIZE", 16)
    vectors = torch.rand(8000, 2, generator=torch.Generator().manual_seed(0))
    # Distant points attract the coarse centroids, which leaves most entries to one cluster.
    outliers = 1000 * torch.cartesian_prod(torch.arange(1.0, 5), torch.arange(1.0, 5))
    vectors = torch.cat([vectors, outliers[:15]])
    centroid_counts = []
    run_kmeans = quantization._run_kmeans

    def record_centroid_count(vectors, weights, count, *args):
        centroid_counts.append(count)
        return run_kmeans(vectors, weights, count, *args)

    monkeypatch.setattr(quantization, "_run_kmeans", record_centroid_count)
    palette, labels = quantization.fit_palette(vectors, torch.ones(len(vectors)), 256)
    assert max(centroid_counts) <= 32 and 200 < len(palette) <= 256
    # A regular grid of 16 x 16 cells on the unit square has a mean squared error of 1 / (6 * 256).
    assert (palette[labels] - vectors)[:8000].square().sum(1).mean() < 1.5 / (6 * 256)


def test_palette_does_not_depend_on_the_thread_count(monkeypatch):
    monkeypatch.setattr(quantization, "_COARSE_CLUSTER_SIZE", 16)
    monkeypatch.setattr(quantization, "_ROWS_PER_TASK", 300)
    vectors = torch.randn(4000, 9, generator=torch.Generator().manual_seed(0))
    weights = vectors[:, 0].exp()
    expected = quantization.fit_palette(vectors, weights, 128)
    torch.testing.assert_close(quantization.fit_palette(vectors, weights, 128, thread_count=3), expected)


def test_codebook_reaches_the_optimal_error_of_normal_values():
    values = 100 + torch.randn(200_000, generator=torch.Generator().manual_seed(0))
    levels, codes = quantization.fit_codebook(values)
    assert float((levels[codes.long()] - values).square().mean()) == pytest.approx(OPTIMAL_ERROR, rel=0.1)


@pytest.mark.parametrize("outliers", [[-100.0], [-1e4], [-3e38, 1e9]])
def test_codebook_error_does_not_grow_with_outliers(outliers):
    values = torch.randn(100_000, generator=torch.Generator().manual_seed(0))
    levels, codes = quantization.fit_codebook(torch.cat([values, torch.tensor(outliers)]))
    assert float((levels[codes.long()][: len(values)] - values).square().mean()) < 1.2 * OPTIMAL_ERROR
