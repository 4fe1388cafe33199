"""Times segmenters on one large cloud, from its voxels on the device to its logits, planning included.

    python benchmarks/backbone_inference.py ROOM [MODEL ...] [--voxels 150000 1100000]

ROOM is a prepared ScanNet room. Copies of it, side by side, are cut to each voxel count at grid size 0.02.
MODEL selects `experiment=scannet_MODEL`, with random weights. A GPU runs in bfloat16, and the CPU in float32.
"""

import argparse
import math
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from point_inference import DEVICE, PRECISIONS, time_forward
from torch import Tensor

import pointlight
from cuda_ops.replay import release_graphs
from pointlight import PointBatch
from pointlight.data.inputs import voxelize_batch
from pointlight.models import Segmenter
from pointlight.runs import instantiate

WARMUP_PASSES = 3 if DEVICE.type == "cuda" else 0  # the third captures the CUDA graph


def tile_room(coord: Tensor, voxel_count: int) -> PointBatch:
    side = math.ceil(math.sqrt(1.1 * voxel_count / len(coord)))
    cells = torch.cartesian_prod(torch.arange(side), torch.arange(side), torch.arange(1))
    coord = (coord + cells[:, None] * (coord.amax(0) - coord.amin(0))).flatten(0, 1)
    voxels, _ = voxelize_batch(PointBatch(coord=coord, offset=torch.tensor([len(coord)])).to(DEVICE), 0.02)
    rows = voxels.coord[:, 0].argsort()[:voxel_count]
    return voxels.regroup([len(rows)], rows)


@torch.inference_mode()
def benchmark_model(name: str, room: Path, voxel_counts: list[int], pass_count: int) -> None:
    config = pointlight.compose(f"experiment=scannet_{name}")
    in_channels = 3 * len(config.data.features)
    model = Segmenter(instantiate(config.model, in_channels=in_channels), 20).to(DEVICE).eval()
    for voxel_count in voxel_counts:
        batch = tile_room(torch.from_numpy(np.load(room / "coord.npy")).float(), voxel_count)
        batch = batch.replace(feat=torch.randn(len(batch.coord), in_channels, device=DEVICE))
        release_graphs(model)
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        cpu_start = time.process_time()
        durations_ms = [time_forward(model, batch, PRECISIONS[0]) for _ in range(WARMUP_PASSES + pass_count)]
        if DEVICE.type == "cuda":
            cost = f"peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB"
        else:
            cost = f"{(time.process_time() - cpu_start) / pass_count:.1f} s of CPU time"
        median_ms = statistics.median(durations_ms[WARMUP_PASSES:])
        print(f"{name}, {len(batch.coord):,} voxels: median {median_ms:.1f} ms, {cost}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("room", type=Path)
    parser.add_argument("models", nargs="*", default=["ptv3", "sonata", "utonia", "litept"])
    parser.add_argument("--voxels", type=int, nargs="+", default=[150_000, 1_100_000])
    parser.add_argument("--passes", type=int, default=7)
    args = parser.parse_args()
    for name in args.models:
        benchmark_model(name, args.room, args.voxels, args.passes)


if __name__ == "__main__":
    main()
