"""Times the attention kernels of one step of the PTv3 segmenter, beside the limit of the exponential unit.

    python benchmarks/attention.py ROOM [--voxels 74200 74200 68600] [--clock-ghz 1.98]

ROOM is a prepared ScanNet room. Each cloud of the batch is that room at grid size 0.02, cut to a voxel count.
The limit is the time for one exponential per score, at 16 per clock and multiprocessor. Needs a GPU.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from cuda_ops import build_plan
from cuda_ops.attention import Patches, Rotary, select_kernels

# The stage, head count and number of the attention layers in conf/model/ptv3.yaml.
LAYERS = ((0, 2, 2), (0, 4, 2), (1, 4, 4), (2, 8, 4), (3, 16, 8), (4, 32, 2))
FORMATS = ((torch.bfloat16, 16), (torch.bfloat16, 18), (torch.float32, 16))  # 18 channels are rotary
EXPONENTIALS_PER_CLOCK = 16
REPEATS = 5


def measure_device_ms(function: Callable[[], object]) -> float:
    function()
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    function()  # keeps the device busy while the host enqueues the timed calls
    start.record()
    for _ in range(REPEATS):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / REPEATS


def measure_layer(patches: Patches, heads: int, dtype: torch.dtype, head_dim: int) -> np.ndarray:
    """Returns the milliseconds of the forward and the backward pass."""
    qkv = torch.randn(len(patches.order), 3 * heads * head_dim, dtype=dtype, device="cuda")
    rotary = Rotary(patches.grid.float(), torch.rand(3, 3, device="cuda")) if head_dim == 18 else None
    kernels = select_kernels(qkv, heads, None, rotary)
    forward = partial(kernels.forward, qkv, heads, patches, None)
    out, log_sum_exp = forward()
    backward = partial(kernels.backward, qkv, heads, patches, None, out, log_sum_exp, torch.randn_like(out))
    return np.array([measure_device_ms(forward), measure_device_ms(backward)])


def count_scores(patches: Patches) -> int:
    start, end, first_key, _ = patches.bounds.long().T
    return int(((end - start) * (end - first_key)).sum())


def benchmark_attention(room: Path, voxel_counts: list[int], clock_ghz: float) -> None:
    coord = torch.from_numpy(np.load(room / "coord.npy")).float().cuda()
    cells = ((coord - coord.amin(0)) / 0.02).int().unique(dim=0)
    clouds = [cells[:count] for count in voxel_counts]
    offset = torch.tensor([len(cloud) for cloud in clouds], device="cuda").cumsum(0)
    plan = build_plan(torch.cat(clouds), offset, 5, orders=[["hilbert"]] * 5)
    layers = [(plan.stages[stage].patches[0], heads, count) for stage, heads, count in LAYERS]
    score_count = sum(count * heads * count_scores(patches) for patches, heads, count in layers)
    device = torch.cuda.get_device_properties()
    limit_ms = score_count / (device.multi_processor_count * EXPONENTIALS_PER_CLOCK * clock_ghz * 1e6)
    print(f"{device.name}, {int(offset[-1]):,} voxels: the limit of each pass is {limit_ms:.2f} ms")
    for dtype, head_dim in FORMATS:
        forward_ms, backward_ms = np.sum(
            [count * measure_layer(patches, heads, dtype, head_dim) for patches, heads, count in layers], 0
        )
        print(f"{dtype}, {head_dim} channels: forward {forward_ms:.2f} ms, backward {backward_ms:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("room", type=Path)
    parser.add_argument("--voxels", type=int, nargs="+", default=[74_200, 74_200, 68_600])
    parser.add_argument("--clock-ghz", type=float, default=1.98, help="the default is the H100's boost clock")
    args = parser.parse_args()
    benchmark_attention(args.room, args.voxels, args.clock_ghz)


if __name__ == "__main__":
    main()
