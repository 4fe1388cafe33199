"""Times ScanNet training steps through the Lightning loop, and the fraction spent waiting for the loader.

    python benchmarks/segmentation_step.py ROOM [MODEL ...] [--rooms 3] [--profile] [--set key=value ...]

ROOM is a prepared scene directory of at least 75,000 voxels, such as ScanNet's `scene0000_00`. It is loaded
for each sample and cropped to 72,200 voxels on average. MODEL selects `experiment=scannet_MODEL`; the
defaults are `ptv3` and `spunet`. The exit status is nonzero if a step of 3 rooms exceeds its time budget, or
if any step waits for the loader for 5% of its time or more.
"""

import argparse
import gc
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from point_step import time_steps

from pointlight.data.loader import BatchLoader
from pointlight.structures import PointBatch

BUDGET_MS = {"ptv3": 42, "spunet": 28}
BUDGET_WAIT_FRACTION = 0.05
WARMUP_STEPS = 10


def benchmark_model(
    root: Path, model: str, batch_size: int, timed_steps: int, profile: bool, extra_overrides: list[str]
) -> bool:
    """Prints the step's statistics, and returns whether they are within the budgets."""
    wait_seconds = []
    iterate_batches = BatchLoader.__iter__

    def iterate_timed_batches(loader: BatchLoader) -> Iterator[PointBatch]:
        start = time.perf_counter()
        for batch in iterate_batches(loader):
            wait_seconds.append(time.perf_counter() - start)
            yield batch
            start = time.perf_counter()

    overrides = [
        f"experiment=scannet_{model}",
        f"data.root={root}",
        f"data.batch_size={batch_size}",
        "data.repeats=10000",
        "data.num_workers=2",
        "data.after_grid.crop.max_points=74200",
        "++data.after_grid.crop.ratio=1.0",
        "data.augment.dropout.p=0.2",
        "weights=null",
        *extra_overrides,
    ]
    gc.collect()  # frees the previous model, which would count towards the peak memory
    with mock.patch.object(BatchLoader, "__iter__", iterate_timed_batches):
        result = time_steps(overrides, WARMUP_STEPS, timed_steps, profile)
    # The host's wait is an upper bound on the GPU's, which may still have kernels queued.
    wait_ms = 1e3 * sum(wait_seconds[WARMUP_STEPS : WARMUP_STEPS + timed_steps])
    wait_fraction = wait_ms / (timed_steps * result.mean_ms)
    print(f"{model}, {batch_size} rooms: {result}; {wait_fraction:.1%} waiting for the loader", flush=True)
    budget_ms = BUDGET_MS.get(model, math.inf) if batch_size == 3 else math.inf
    return wait_fraction < BUDGET_WAIT_FRACTION and result.mean_ms <= budget_ms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("room", type=Path)
    parser.add_argument("models", nargs="*", default=list(BUDGET_MS))
    parser.add_argument("--rooms", type=int, default=3, help="the batch size")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="config overrides")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        for split in ("train", "val"):
            Path(root, split).mkdir()
            Path(root, split, args.room.name).symlink_to(args.room.resolve())
        is_within_budget = [
            benchmark_model(Path(root), model, args.rooms, args.steps, args.profile, args.set)
            for model in args.models
        ]
    if not all(is_within_budget):
        sys.exit(f"a step exceeds the H100 budgets: {BUDGET_MS} ms, {BUDGET_WAIT_FRACTION:.0%} loader wait")


if __name__ == "__main__":
    main()
