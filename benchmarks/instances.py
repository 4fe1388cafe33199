"""Times clustering on a prepared scene's true instance centers, with noise that models a network's errors.

python benchmarks/instances.py SCENE_DIRECTORY [--copies 1 12] [--noise 0.01 0.1]
"""

import argparse
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch.utils.benchmark import Timer

import cuda_ops
from pointlight.models.pointgroup import compute_target_shifts
from pointlight.structures import PointBatch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scene", type=Path, help="a directory with coord.npy and instance.npy")
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 12], help="batch sizes")
    parser.add_argument("--noise", type=float, nargs="+", default=[0.01, 0.1], help="sigmas in meters")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    coord = torch.from_numpy(np.load(args.scene / "coord.npy")).float()
    instance = torch.from_numpy(np.load(args.scene / "instance.npy")).flatten().long()
    scene = PointBatch(coord=coord, offset=torch.tensor([len(coord)]))
    centers = scene.replace(coord=scene.coord + compute_target_shifts(scene, instance))
    for batch_size, sigma in product(args.copies, args.noise):
        batch = PointBatch.cat([centers] * batch_size).to(device)
        noisy_coord = batch.coord + sigma * torch.randn_like(batch.coord)
        cluster_points = partial(cuda_ops.cluster, noisy_coord, batch.offset, 0.03, min_points=101)
        timer = Timer("function()", globals={"function": cluster_points}, num_threads=torch.get_num_threads())
        print(
            f"{len(noisy_coord):,} points, noise {sigma:g} m: {int(cluster_points().max()) + 1} clusters "
            f"in {1e3 * timer.timeit(3).mean:.2f} ms on {device}"
        )


if __name__ == "__main__":
    main()
