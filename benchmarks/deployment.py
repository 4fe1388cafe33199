"""Runs a PointNet++ checkpoint in PyTorch and in both ONNX forms, at batch sizes 1, 8 and 32.

Prints latency and memory or, with `--data`, how many of ModelNet40's test shapes get PyTorch's class.
"""

import argparse
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path

import onnxruntime
import torch
from timing import measure_median_ms
from torch import Tensor

import pointlight
from pointlight.interop.onnx import make_session_options
from pointlight.interop.onnx_points import DenseClassifier

BATCH_SIZES = (1, 8, 32)
Runner = Callable[[Tensor], Tensor]
RunnerFactory = Callable[[], Runner]


def make_pytorch_runner(checkpoint: Path, device: str) -> Runner:
    model = DenseClassifier(pointlight.load_task(checkpoint).model).to(device).requires_grad_(False)
    return lambda points: model(points.to(device)).cpu()


def make_onnx_runner(path: Path, library: Path | None) -> Runner:
    options = make_session_options(library)
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda points: torch.from_numpy(session.run(None, {"points": points.numpy()})[0])


def get_peak_memory_mib() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**10


def measure_runner(make_runner: RunnerFactory) -> str:
    """Returns a table row with the latency and memory at each batch size.

    Memory is the increase over the peak after loading the model, so each runner needs a separate process.
    """
    runner = make_runner()
    baseline_mib = get_peak_memory_mib()
    row = ""
    for batch_size in BATCH_SIZES:
        points = torch.nn.functional.normalize(torch.randn(batch_size, 1024, 3), dim=-1)
        for _ in range(2):  # ONNX Runtime plans its memory in the first call, and allocates it in the second
            runner(points)
        latency_ms = measure_median_ms(partial(runner, points), min_seconds=0.5)
        row += f"{latency_ms:9.2f} ms{get_peak_memory_mib() - baseline_mib:6.0f} MiB"
    return row


def compare_predictions(
    checkpoint: Path, factories: dict[str, RunnerFactory], root: Path, shape_count: int | None
) -> None:
    """Prints, for each runner and batch size, the number of test shapes whose class equals PyTorch's."""
    from pointlight.data.datasets.modelnet import ModelNet40DataModule

    task = pointlight.load_task(checkpoint)
    data = ModelNet40DataModule(root, batch_size=8, grid_size=None, num_points=1024, features=["coord"])
    batches = list(islice(data.test_dataloader(), shape_count and shape_count // 8))
    with torch.no_grad():
        expected = torch.cat([task.compute_probabilities(batch).argmax(1) for batch in batches])
    is_correct = expected == torch.cat([batch.category for batch in batches])
    print(f"PyTorch in float32 is correct on {is_correct.sum()} of {len(is_correct)} shapes.")
    print(f"Predictions equal to PyTorch's, at batch sizes {BATCH_SIZES}:", flush=True)
    points = torch.cat([batch.coord for batch in batches]).view(len(expected), -1, 3)
    for name, make_runner in factories.items():
        runner = make_runner()
        match_counts = []
        for batch_size in BATCH_SIZES:
            predicted = torch.cat([runner(chunk).argmax(1) for chunk in points.split(batch_size)])
            match_counts.append(int((predicted == expected).sum()))
        print(f"{name:24}", *match_counts, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--standard", type=Path, help="the ONNX file with standard operators")
    parser.add_argument(
        "--custom", type=Path, nargs=2, metavar=("FILE", "LIBRARY"), help="the ONNX file with custom nodes"
    )
    parser.add_argument("--device", default="cpu", help="the device for PyTorch")
    parser.add_argument("--data", type=Path, help="the ModelNet40 directory")
    parser.add_argument("--shapes", type=int, help="the number of test shapes to compare (default: all)")
    args = parser.parse_args()
    factories: dict[str, RunnerFactory] = {}
    if args.standard:
        factories["ONNX Runtime, standard"] = partial(make_onnx_runner, args.standard, None)
    if args.custom:
        factories["ONNX Runtime, custom"] = partial(make_onnx_runner, *args.custom)
    if args.data:
        compare_predictions(args.checkpoint, factories, args.data, args.shapes)
        return
    row = measure_runner(partial(make_pytorch_runner, args.checkpoint, args.device))
    print(f"{'PyTorch, ' + args.device:24}{row}", flush=True)
    for name, make_runner in factories.items():
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(f"{name:24}{pool.submit(measure_runner, make_runner).result()}", flush=True)


if __name__ == "__main__":
    main()
