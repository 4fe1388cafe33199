"""Times a point-cloud training step through the Lightning loop, augmentation and loading included.

    python benchmarks/point_step.py --shapes DIR [--profile] [key=value ...]
    python benchmarks/point_step.py [--profile] experiment=NAME [key=value ...]

The first form trains the PTv3 classifier on batches of 32 shapes with 8,192 points, drawn from the text files
of a `modelnet40_normal_resampled` directory. Its exit status is nonzero if the step exceeds its time or
memory budget.
"""

import argparse
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from timing import PROFILED_STEPS, print_profile
from training_loop import fit_task

import pointlight
from pointlight.structures import Pair

BUDGET_MS = 30
BUDGET_GIB = 3.5


@dataclass
class StepStatistics:
    mean_ms: float
    median_ms: float
    peak_gib: float
    mean_voxel_count: float
    first_step_seconds: float

    def __str__(self) -> str:
        return (
            f"{self.mean_ms:.1f} ms per step (median {self.median_ms:.1f}), peak {self.peak_gib:.2f} GiB, "
            f"{self.mean_voxel_count:,.0f} voxels per batch, first step {self.first_step_seconds:.1f} s"
        )


class StepRecorder(Callback):
    """Records the time at which each step ends. It does not synchronize within the timed steps."""

    def __init__(self, warmup_steps: int, timed_steps: int, profile: bool) -> None:
        self.warmup_steps = warmup_steps
        self.last_timed_step = warmup_steps + timed_steps
        self.profiler = torch.profiler.profile(acc_events=True) if profile else None
        self.timestamps: list[float] = []
        self.voxel_counts: list[int] = []

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self.timestamps.append(time.perf_counter())

    def on_train_batch_end(
        self, trainer: Trainer, task: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step = trainer.global_step
        is_boundary = step in (1, self.warmup_steps, self.last_timed_step, trainer.max_steps)
        if is_boundary and task.device.type == "cuda":
            torch.cuda.synchronize()
        self.timestamps.append(time.perf_counter())
        self.voxel_counts.append(batch.src[:, 0].numel() * 2 if isinstance(batch, Pair) else len(batch.coord))
        if self.profiler and step == self.last_timed_step:
            self.profiler.start()
        if self.profiler and step == self.last_timed_step + PROFILED_STEPS:
            self.profiler.stop()

    def compute_statistics(self) -> StepStatistics:
        timestamps = self.timestamps[self.warmup_steps : self.last_timed_step + 1]
        durations_ms = [1e3 * (end - start) for start, end in pairwise(timestamps)]
        return StepStatistics(
            mean_ms=statistics.fmean(durations_ms),
            median_ms=statistics.median(durations_ms),
            peak_gib=torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else float("nan"),
            mean_voxel_count=statistics.fmean(self.voxel_counts[self.warmup_steps : self.last_timed_step]),
            first_step_seconds=self.timestamps[1] - self.timestamps[0],
        )


def time_steps(overrides: list[str], warmup_steps: int, timed_steps: int, profile: bool) -> StepStatistics:
    """Trains the experiment that `overrides` describe, without validation or checkpoints, and times it."""
    config = pointlight.compose(
        *overrides,
        f"trainer.max_steps={warmup_steps + timed_steps + (PROFILED_STEPS if profile else 0)}",
        "trainer.max_epochs=-1",
        "trainer.limit_val_batches=0",
        "trainer.enable_checkpointing=false",
    )
    data = pointlight.build_data(config)
    task = pointlight.build_task(config, data)
    recorder = StepRecorder(warmup_steps, timed_steps, profile)
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    fit_task(config, task, data, [recorder])
    if recorder.profiler:
        print_profile(recorder.profiler)
    return recorder.compute_statistics()


def prepare_shape_workload(source: Path, root: Path) -> list[str]:
    """Links up to 64 shapes of `source`, from any split, into `root` as a training split.

    Returns the overrides that train the published recipe on them.
    """
    files = sorted(source.resolve().glob("*/*.txt"))[:64]
    for path in {file.parent for file in files} | {source.resolve() / "modelnet40_shape_names.txt"}:
        (root / path.name).symlink_to(path)
    (root / "modelnet40_train.txt").write_text("\n".join(file.stem for file in files))
    (root / "modelnet40_test.txt").write_text(files[0].stem)
    return [
        "experiment=modelnet_ptv3_published",
        f"data.root={root}",
        f"data.cache_dir={root}/cache",
        "data.repeats=200",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", type=Path)
    parser.add_argument("--warmup", type=int, default=10)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        workload_overrides = prepare_shape_workload(args.shapes, Path(root)) if args.shapes else []
        result = time_steps(workload_overrides + args.overrides, args.warmup, args.steps, args.profile)
    print(result)
    if args.shapes and (result.mean_ms > BUDGET_MS or result.peak_gib > BUDGET_GIB):
        sys.exit(f"the step exceeds the H100 budget of {BUDGET_MS} ms and {BUDGET_GIB} GiB")


if __name__ == "__main__":
    main()
