"""Times the point operators through their Python calls: `gpu`, or `cpu` against SciPy and fpsample.

`cpu-k` measures the CPU time of the searches as k grows.

Clouds are uniform in the unit cube, unless `--scan` names a file whose first points are used instead.
"""

import argparse
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from timing import measure_median_ms
from torch import Tensor

import cuda_ops
from pointlight.io import read_points

# (batch size, points per cloud, samples per cloud)
FPS_CASES = ((1, 1024, 512), (32, 1024, 512), (32, 8192, 1024), (1, 100_000, 25_000), (1, 10**6, 50_000))
# (batch size, points per cloud, neighbors per point)
KNN_CASES = ((32, 1024, 20), (32, 8192, 16), (1, 100_000, 16), (1, 10**6, 16))
SCALING_POINT_COUNT = 20_000
SCALING_K_VALUES = (10, 32, 100, 320, 1000)
# The tree heights at which fpsample is timed, by point count.
FPSAMPLE_HEIGHTS = {1024: (1, 2, 3, 4, 5), 100_000: (5, 6, 7, 8), 10**6: (7, 8, 9)}


def make_batch(batch_size: int, point_count: int, scan: Tensor | None, device: str) -> tuple[Tensor, Tensor]:
    """Returns `coord` and `offset` of `batch_size` clouds with `point_count` points each."""
    if scan is None:
        coord = torch.rand(batch_size * point_count, 3)
    else:
        coord = scan[:point_count].repeat(batch_size, 1)
    return coord.to(device), torch.arange(1, batch_size + 1, device=device) * point_count


def has_enough_points(scan: Tensor | None, point_count: int) -> bool:
    return scan is None or point_count <= len(scan)


def print_timing(name: str, function: Callable[..., object], *arguments: object) -> None:
    print(f"{name:44}{measure_median_ms(partial(function, *arguments)):9.3f} ms", flush=True)


def run_forward_backward(function: Callable[..., Tensor], *arguments: Tensor) -> None:
    output = function(*arguments)
    torch.autograd.grad(output, [tensor for tensor in arguments if tensor.requires_grad], output)


def benchmark_gpu(scan: Tensor | None) -> None:
    for batch_size, point_count, sample_count in FPS_CASES:
        if has_enough_points(scan, point_count):
            coord, offset = make_batch(batch_size, point_count, scan, "cuda")
            sample_offset = offset // point_count * sample_count
            name = f"FPS {batch_size} x {point_count} -> {sample_count}"
            print_timing(name, cuda_ops.farthest_point_sample, coord, offset, sample_offset)
    for batch_size, point_count, k in KNN_CASES:
        if has_enough_points(scan, point_count):
            coord, offset = make_batch(batch_size, point_count, scan, "cuda")
            print_timing(f"kNN {k}, {batch_size} x {point_count}", cuda_ops.knn, coord, offset, k)

    coord, offset = make_batch(1, 100_000, scan, "cuda")
    index, distance = cuda_ops.knn(coord, offset, 32)
    radius = distance[:, -1].median().item()
    for k in (16, 32):
        name = f"ball query {k}, 1 x 100000, radius {radius:.3f}"
        print_timing(name, cuda_ops.ball_query, coord, offset, radius, k)

    index = index[:, :16].contiguous()
    feat = torch.randn(100_000, 64, device="cuda", requires_grad=True)
    position = torch.randn(100_000, 16, 64, device="cuda", requires_grad=True)
    weight = torch.randn(100_000, 16, 8, device="cuda", requires_grad=True)
    heads = feat.view(-1, 8, 8)
    edges = (index[:, :1].expand_as(index).flatten(), index.flatten())
    calls = {
        "feat[index] in PyTorch": (Tensor.__getitem__, feat, index),
        "group": (cuda_ops.group, feat, index),
        "subtract": (cuda_ops.subtract, feat, feat, index),
        "aggregate": (cuda_ops.aggregate, feat, position, weight, index),
        "interpolate": (cuda_ops.interpolate, feat, coord, offset, coord + 0.01, offset),
        "attention_relation": (cuda_ops.attention_relation, heads, heads, feat.new_ones(8), *edges),
        "attention_fusion": (cuda_ops.attention_fusion, weight.flatten(0, 1), heads, *edges),
    }
    print("100000 points, 16 neighbors, 64 channels, forward and backward:")
    for name, call in calls.items():
        print_timing(name, run_forward_backward, *call)


def print_comparison(name: str, function: Callable[[], object], *baselines: Callable[[], object]) -> None:
    duration_ms = measure_median_ms(function)
    baseline_ms = min(map(measure_median_ms, baselines))
    print(
        f"{name:28}{duration_ms:10.3f} ms{baseline_ms:10.3f} ms{baseline_ms / duration_ms:6.1f}x", flush=True
    )


def benchmark_cpu(scan: Tensor | None) -> None:
    import fpsample
    from scipy.spatial import cKDTree

    def run_scipy_knn(coord: Tensor, k: int) -> object:
        return cKDTree(coord.numpy()).query(coord.numpy(), k, workers=torch.get_num_threads())

    print(f"{torch.get_num_threads()} threads: cuda_ops, the baseline's fastest method, and their ratio")
    for point_count, heights in FPSAMPLE_HEIGHTS.items():
        if not has_enough_points(scan, point_count):
            continue
        coord, offset = make_batch(1, point_count, scan, "cpu")
        run_knn = partial(cuda_ops.knn, coord, offset, 16)
        print_comparison(f"kNN 16, {point_count}", run_knn, partial(run_scipy_knn, coord, 16))
        if torch.get_num_threads() > 1:
            continue  # fpsample is single-threaded
        sample_count = point_count // 4
        inputs = (coord.numpy(), sample_count)
        baselines = [partial(fpsample.bucket_fps_kdline_sampling, *inputs, height, 0) for height in heights]
        baselines.append(partial(fpsample.bucket_fps_kdtree_sampling, *inputs, 0))
        if point_count == 1024:
            baselines.append(partial(fpsample.fps_sampling, *inputs, 0))
        run_fps = partial(cuda_ops.farthest_point_sample, coord, offset, offset // 4)
        print_comparison(f"FPS {point_count} -> {sample_count}", run_fps, *baselines)


def benchmark_cpu_scaling(scan: Tensor | None) -> None:
    def measure_cpu_ms(function: Callable[..., object], *arguments: object) -> float:
        return 1e3 * min(timeit.repeat(partial(function, *arguments), timer=time.process_time, number=1))

    point_count = SCALING_POINT_COUNT if scan is None else min(len(scan), SCALING_POINT_COUNT)
    coord, offset = make_batch(1, point_count, scan, "cpu")
    print(f"{point_count} points, the least CPU time of 5 calls: k, kNN, and ball query of about k points")
    for k in SCALING_K_VALUES:
        radius = cuda_ops.knn(coord, offset, k)[1][:, -1].median().item()
        knn_ms = measure_cpu_ms(cuda_ops.knn, coord, offset, k)
        ball_query_ms = measure_cpu_ms(cuda_ops.ball_query, coord, offset, radius, k)
        print(f"{k:5}{knn_ms:10.1f} ms{ball_query_ms:10.1f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["gpu", "cpu", "cpu-k"])
    parser.add_argument("--scan", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    scan = None if args.scan is None else torch.as_tensor(read_points(args.scan).coord).float()
    if args.device == "gpu":
        benchmark_gpu(scan)
    elif args.device == "cpu":
        benchmark_cpu(scan)
    else:
        benchmark_cpu_scaling(scan)


if __name__ == "__main__":
    main()
