"""Runs a voxel network's segmenter on a scan in PyTorch and in ONNX Runtime, and prints a table.

The network has its default size and random weights. Each runtime has its own process and takes the clouds in
ascending size, once each. Memory is the peak resident size of the process.
"""

import argparse
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import cuda_ops
from pointlight.interop.onnx import export_onnx, make_session_options
from pointlight.models.heads import Segmenter
from pointlight.models.litept import LitePT
from pointlight.models.ptv3 import PointTransformerV3
from pointlight.models.sonata import Sonata, Utonia
from pointlight.models.spunet import SpUNet
from pointlight.structures import InputSpec, PointBatch

NETWORKS = {
    "ptv3": PointTransformerV3,
    "spunet": SpUNet,
    "sonata": Sonata,
    "utonia": Utonia,
    "litept": LitePT,
}
CLASS_COUNT = 20
Cloud = dict[str, Tensor]


def read_scan(path: Path) -> tuple[Cloud, InputSpec]:
    """Returns one point of each voxel of a KITTI scan, or of a room in Pointcept's layout."""
    if path.is_dir():
        spec = InputSpec(grid_size=0.02, features=("color", "normal"))
        coord, color, normal = (np.load(path / f"{name}.npy") for name in ("coord", "color", "normal"))
        feat = np.hstack([color / 255, normal])
    else:
        spec = InputSpec(grid_size=0.05, features=("coord", "intensity"))
        feat = np.fromfile(path, np.float32).reshape(-1, 4)
        coord = feat[:, :3]
    coord = torch.tensor(coord).float()
    voxels = cuda_ops.grid_sample(coord, torch.tensor([len(coord)]), spec.grid_size)
    feat = torch.tensor(feat).float()
    return {"grid": voxels.grid, "feat": feat[voxels.index], "coord": coord[voxels.index]}, spec


def resize_cloud(cloud: Cloud, voxel_count: int) -> Cloud:
    """Returns the first `voxel_count` voxels, in Z-order, of copies of `cloud` that lie side by side."""
    rows = torch.arange(voxel_count)
    resized = {name: values[rows % len(values)] for name, values in cloud.items()}
    resized["grid"][:, 0] += (rows // len(cloud["grid"])).int() * (cloud["grid"][:, 0].max() + 1)
    return resized


@torch.no_grad()
def run_model(model: nn.Module, cloud: Cloud) -> Tensor:
    return model(PointBatch(**cloud, offset=torch.tensor([len(cloud["grid"])])))


def build_model(network: str, cloud: Cloud) -> nn.Module:
    """Takes BatchNorm's statistics from all of `cloud`, as training would.

    Statistics from one corner of a LiDAR scan give SpUNet logits near 1e6, which float32 resolves to 0.06.
    """
    torch.manual_seed(0)
    model = Segmenter(NETWORKS[network](cloud["feat"].shape[1]), CLASS_COUNT).eval()
    norms = [module.train() for module in model.modules() if isinstance(module, nn.BatchNorm1d)]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        run_model(model, cloud)
    return model.eval()


def measure_runtime(path: Path, scan: Path, voxel_counts: list[int]) -> list[tuple[np.ndarray, str]]:
    """Returns the logits at each size, and a summary of the time and the peak memory."""
    import onnxruntime

    if path.suffix == ".onnx":
        options = make_session_options(None)
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options)
    else:
        model = torch.load(path, weights_only=False)
    full_cloud = read_scan(scan)[0]
    results = []
    for voxel_count in voxel_counts:
        cloud = resize_cloud(full_cloud, voxel_count)
        start = time.process_time()
        wall_start = time.perf_counter()
        if path.suffix == ".onnx":
            logits = session.run(
                None, {item.name: cloud[item.name].numpy() for item in session.get_inputs()}
            )[0]
        else:
            logits = run_model(model, cloud).numpy()
        times = f"{time.process_time() - start:.2f} s ({time.perf_counter() - wall_start:.2f} s wall)"
        peak_mib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10
        results.append((logits, f"{times}, {peak_mib:,.0f} MiB"))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("scan", type=Path, help="a KITTI .bin file, or a room's directory of .npy files")
    parser.add_argument("--voxels", type=int, nargs="+", default=[0], help="0 stands for the whole scan")
    args = parser.parse_args()
    cloud, spec = read_scan(args.scan)
    voxel_counts = sorted(count or len(cloud["grid"]) for count in args.voxels)
    model = build_model(args.network, cloud)
    results = []
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "model.pt"), Path(directory, "model.onnx")
        torch.save(model, paths[0])
        start = time.process_time()
        export_onnx(model, spec, [str(index) for index in range(CLASS_COUNT)], paths[1])
        print(f"{args.network}: the export took {time.process_time() - start:.0f} CPU seconds", flush=True)
        for path in paths:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                results.append(pool.submit(measure_runtime, path, args.scan, voxel_counts).result())
    print("voxels | PyTorch | ONNX Runtime | largest error | largest logit | different labels | classes")
    for voxel_count, (expected, torch_cost), (actual, onnx_cost) in zip(voxel_counts, *results, strict=True):
        labels = expected.argmax(1)
        print(
            f"{voxel_count:,} | {torch_cost} | {onnx_cost} | {abs(actual - expected).max():.1e} | "
            f"{abs(expected).max():.1f} | {(actual.argmax(1) != labels).sum()} | {len(set(labels))}"
        )


if __name__ == "__main__":
    main()
