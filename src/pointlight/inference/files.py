"""Runs any point cloud task on files, as `pointlight predict` does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from pointlight.errors import InputError
from pointlight.inference.assumptions import uses_meters, uses_sensor_frame
from pointlight.inference.features import write_features
from pointlight.inference.options import PredictOptions
from pointlight.inference.pair_files import align_files
from pointlight.inference.scan_files import label_files
from pointlight.inference.shape_files import classify_files
from pointlight.io.points import check_columns_apply
from pointlight.io.points.las import LAS_SUFFIXES
from pointlight.tasks.registration import Registration
from pointlight.tasks.scene import SceneTask
from pointlight.tasks.segmentation import Segmentation


def _check_options_apply(task: Any, files: Sequence[Path], options: PredictOptions) -> None:
    """Refuses each option that is set, and that the task or the files would ignore."""
    is_segmenter = isinstance(task, Segmentation) and not options.features
    has_las_output = is_segmenter and any(file.suffix.lower() in LAS_SUFFIXES for file in files)
    requirements = [
        ("--scale", options.scale, uses_meters(task), "a model that reads meters, not normalized shapes"),
        ("--sensor", options.sensor, uses_sensor_frame(task), "a LiDAR model, which reads the sensor frame"),
        ("--max-voxels", options.max_voxels, isinstance(task, SceneTask), "a segmenter"),
        (
            "--no-refine",
            None if options.refine else True,
            isinstance(task, Registration),
            "a registration model",
        ),
        ("--label-field", options.label_field, has_las_output, "a segmenter and LAS or LAZ files"),
    ]
    for field in ("color", "intensity"):
        value = getattr(options, f"raw_{field}_range")
        requirements.append(
            (f"--raw-{field}-range", value, field in task.spec.features, f"a model that reads {field}")
        )
    for name, value, is_applicable, requirement in requirements:
        if value is not None and not is_applicable:
            raise InputError(f"{name} has no effect: it requires {requirement}")
    check_columns_apply(files, options.get_read_options())


@torch.inference_mode()
def predict_files(task: Any, files: Sequence[Path], options: PredictOptions) -> None:
    """Classifies, labels or aligns `files` on the task's device, and prints and writes the results.

    Raises:
        InputError: names every file that failed, after the other files have been processed.
    """
    if not hasattr(task, "spec"):
        raise InputError(f"the checkpoint's task is {type(task).__name__}, which does not take point clouds")
    _check_options_apply(task, files, options)
    if isinstance(task, Registration) and not options.features:
        align_files(task, files, options)
        return
    process_files: Any = label_files if isinstance(task, Segmentation) else classify_files
    if options.features:
        process_files = write_features
    elif isinstance(task, SceneTask) and not isinstance(task, Segmentation):
        raise InputError(f"a {type(task).__name__} task predicts no classes; --features writes its features")
    if error_messages := process_files(task, files, options):
        raise InputError("\nerror: ".join(error_messages))
