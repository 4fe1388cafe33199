"""One of the two ranks of test_sync_norm.py. Usage: `sync_norm_worker.py RANK DEVICE DIRECTORY`."""

import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch.distributed as dist
from conftest import MODEL_FACTORIES, TinyNetwork
from torch import nn

from pointlight.models.sync_norm import convert_sync_batchnorm

CLOUD_INDICES_BY_RANK = [(0,), (1, 2, 3)]


def run_rank(rank, device, directory):
    store = dist.FileStore(str(directory / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=5))
    convert = convert_sync_batchnorm if device == "cpu" else nn.SyncBatchNorm.convert_sync_batchnorm
    for name in MODEL_FACTORIES:
        network = TinyNetwork(name)
        model = convert(network.build_model().to(device))
        results = network.compute_results(model, network.make_inputs(device, CLOUD_INDICES_BY_RANK[rank]))
        np.savez(directory / f"{name}_{rank}.npz", **results)
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
