"""Measures the CPU time of loading a training crop from tiles of several sizes, at 25 points per m²."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import pointlight


def write_scene(directory: Path, point_count: int) -> None:
    """Writes a prepared scene whose points are in random order, which is the worst case for a crop."""
    generator = np.random.default_rng(point_count)
    side = (point_count / 25) ** 0.5
    directory.mkdir(parents=True)
    coord = generator.random((point_count, 3))
    coord *= [side, side, 10]
    np.save(directory / "coord", coord)
    np.save(directory / "strength", generator.random((point_count, 1), np.float32))
    np.save(directory / "segment", generator.integers(2, size=point_count, dtype=np.int8))


def measure_crops(point_count: int, crop_size: float) -> None:
    with tempfile.TemporaryDirectory() as root:
        write_scene(Path(root, "train/tile"), point_count)
        overrides = [f"root={root}", f"cache_dir={root}/.cache", "features=[intensity]", "classes=[a,b]"]
        overrides += [f"crop_size={crop_size}", "batch_size=1", "min_crops=100", "num_workers=0"]
        data = pointlight.build_data(
            pointlight.compose("data=folder", *(f"data.{item}" for item in overrides))
        )
        start = time.process_time()
        batches = iter(data.train_dataloader())
        index_seconds = time.process_time() - start
        start = time.process_time()
        sizes = [len(next(batches).coord) for _ in range(100)]
        milliseconds = (time.process_time() - start) / len(sizes) * 1000
        print(f"{point_count:,} points: index {index_seconds:.1f} s; ", end="")
        print(f"{milliseconds:.1f} ms per crop of {np.mean(sizes):,.0f} points")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[3, 30])
    parser.add_argument("--crop-size", type=float, default=32)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for millions in arguments.millions:
        measure_crops(int(millions * 1e6), arguments.crop_size)


if __name__ == "__main__":
    main()
