"""Times PTv3 on one cloud at a time, from its voxels on the device to its logits, planning included.

    python benchmarks/point_inference.py --shape FILE --room DIRECTORY [--profile]

FILE is a shape with normals; the classifier reads 8,192 of its points at grid size 0.01. DIRECTORY is a
prepared ScanNet room, which the segmenter reads at grid size 0.02. Each forward pass scales the cloud
differently, so the voxel counts vary.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from timing import PROFILED_STEPS, print_profile
from torch import Tensor, nn

from pointlight import PointBatch
from pointlight.data.inputs import voxelize_batch
from pointlight.io import read_points
from pointlight.models.heads import Classifier, Segmenter
from pointlight.models.ptv3 import PointTransformerV3

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISIONS = ("bf16", "fp32") if DEVICE.type == "cuda" else ("fp32",)
WARMUP_PASSES = 2


def time_forward(model: nn.Module, batch: PointBatch, precision: str) -> float:
    """Returns the wall time in milliseconds until a logit is on the host."""
    start = time.perf_counter()
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=precision == "bf16"):
        model(batch)[0, 0].item()
    return 1e3 * (time.perf_counter() - start)


@torch.inference_mode()
def benchmark_model(
    name: str, model: nn.Module, coord: Tensor, grid_size: float, pass_count: int, profile: bool
) -> None:
    model = model.to(DEVICE).eval()
    cloud = PointBatch(coord=coord, feat=torch.randn(len(coord), 6), offset=torch.tensor([len(coord)]))
    cloud = cloud.to(DEVICE)
    scales = torch.linspace(0.9, 1.1, WARMUP_PASSES + pass_count).tolist()
    batches = [voxelize_batch(cloud.replace(coord=cloud.coord * scale), grid_size)[0] for scale in scales]
    mean_voxel_count = statistics.fmean(len(batch.coord) for batch in batches)
    for precision in PRECISIONS:
        durations_ms = [time_forward(model, batch, precision) for batch in batches][WARMUP_PASSES:]
        summary = f"median {statistics.median(durations_ms):.2f} ms, maximum {max(durations_ms):.2f}"
        print(f"{name}, {mean_voxel_count:,.0f} voxels, {precision}: {summary}")
        if profile:
            with torch.profiler.profile(acc_events=True) as profiler:
                for batch in batches[:PROFILED_STEPS]:
                    time_forward(model, batch, precision)
            print_profile(profiler, row_count=20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", type=Path)
    parser.add_argument("--room", type=Path)
    parser.add_argument("--passes", type=int, default=40)
    parser.add_argument("--profile", action="store_true")
    args = parser.parse_args()
    if args.shape:
        coord = torch.as_tensor(read_points(args.shape).coord[:8192]).float()
        classifier = Classifier(PointTransformerV3(6, dec_depths=()), 40)
        benchmark_model("one shape", classifier, coord, 0.01, args.passes, args.profile)
    if args.room:
        coord = torch.from_numpy(np.load(args.room / "coord.npy")).float()
        segmenter = Segmenter(PointTransformerV3(6), 20)
        benchmark_model("one room", segmenter, coord, 0.02, args.passes, args.profile)


if __name__ == "__main__":
    main()
