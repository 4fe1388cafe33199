"""Times `training_input` (augmentation, grid sampling and features), and counts its kernel launches.

    python benchmarks/augmentation.py [--steps N] [--count]

The transforms are the configured ones. The clouds are procedural, with the point counts of the real ones.
"""

import argparse
import statistics
import time
import warnings

import torch

import pointlight
from pointlight.data.module import PointDataModule
from pointlight.structures import PointBatch

SHAPE_OVERRIDES = (
    "data=shapes data.num_points=8192 data.grid_size=0.01 ++data.augment.scale.per_axis=true "
    "++data.augment.shift={_target_:pointlight.data.transforms.Shift,limit:0.2}"
)
ROOM_OVERRIDES = "data=rooms data.num_points=150000 data.grid_size=0.02"
WORKLOADS = {
    "32 shapes": f"{SHAPE_OVERRIDES} data.train_size=32",
    "3 rooms": f"{ROOM_OVERRIDES} data.train_size=3",
    "12 rooms": f"{ROOM_OVERRIDES} data.train_size=12",
}
WARMUP_STEPS = 2


def time_training_input(data: PointDataModule, batch: PointBatch) -> float:
    """Returns the wall time of one call in seconds."""
    start = time.perf_counter()
    data.training_input(batch.replace())
    if batch.coord.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def profile_training_input(data: PointDataModule, batch: PointBatch, steps: int) -> str:
    """Returns a summary of the kernel launches, kernel time and synchronizations per call."""
    with warnings.catch_warnings(record=True, action="always") as records:
        torch.cuda.set_sync_debug_mode("warn")
        for _ in range(steps):
            data.training_input(batch.replace())
        torch.cuda.set_sync_debug_mode("default")
    sync_count = sum("called a synchronizing" in str(record.message) for record in records)
    with torch.profiler.profile(acc_events=True) as profiler:
        for _ in range(steps):
            time_training_input(data, batch)
    kernels = [event for event in profiler.key_averages() if event.device_type.name == "CUDA"]
    return (
        f"{sum(event.count for event in kernels) / steps:.0f} launches and copies, "
        f"{sum(event.self_device_time_total for event in kernels) / steps / 1e3:.2f} ms of kernels, "
        f"{sync_count / steps:.1f} synchronizations"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--count", action="store_true", help="on a GPU, count launches and synchronizations")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for name, overrides in WORKLOADS.items():
        data = pointlight.build_data(pointlight.compose(*overrides.split()))
        batch = data.train_set[range(len(data.train_set))].to(device)
        durations = [time_training_input(data, batch) for _ in range(WARMUP_STEPS + args.steps)]
        median_ms = 1e3 * statistics.median(durations[WARMUP_STEPS:])
        line = f"{name}, {len(batch.coord):,} points: {median_ms:.2f} ms on {device}"
        if device == "cuda" and args.count:
            line += f", {profile_training_input(data, batch, args.steps)}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
