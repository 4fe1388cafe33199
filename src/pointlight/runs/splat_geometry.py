"""Loads a splat model with its scene, and writes its mesh or its Gaussians with lifted labels."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from tqdm.auto import tqdm

from pointlight.data.trajectories import estimate_up_vector
from pointlight.errors import InputError
from pointlight.inference.map_directory import find_frame_maps, read_frame_map
from pointlight.inference.splat_classes import ClassSelection
from pointlight.inference.splat_lifting import lift_features, lift_labels
from pointlight.inference.splat_meshing import extract_mesh
from pointlight.inference.splat_model import SplatModel
from pointlight.io.points.labeled import write_cloud_ply
from pointlight.io.splats import write_gaussians
from pointlight.io.splats.comments import format_up_comment
from pointlight.prefetch import map_with_prefetch
from pointlight.runs.export import check_overwrite
from pointlight.runs.splats import load_scene, load_splat_model
from pointlight.structures import Frame, View

if TYPE_CHECKING:
    from pointlight.data.scenes import SceneDataModule

LIFTED_FILE_NAME = "gaussians_lifted.ply"
_MAX_READER_THREADS = 2  # A resized feature map can take gigabytes.


class StageTimer:
    """Prints the wall-clock time of consecutive stages. The first starts at construction."""

    def __init__(self) -> None:
        self._stage_start = time.perf_counter()

    def end_stage(self, description: str) -> None:
        now = time.perf_counter()
        print(f"{now - self._stage_start:6.1f} s  {description}", flush=True)
        self._stage_start = now


def _check_output_ply(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() != ".ply" or path.is_dir():
        raise InputError(f"{path}: the output must be a .ply file")
    check_overwrite(path, overwrite)


def export_mesh(
    model_path: Path,
    output_path: Path,
    *,
    scene_root: Path | None = None,
    downscale: float | None = None,
    classes: ClassSelection | None = None,
    device: str = "cpu",
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Writes the mesh that the training cameras see. `options` are those of `extract_mesh`."""
    output_path = output_path.expanduser()
    _check_output_ply(output_path, overwrite)
    if output_path.resolve() == model_path.expanduser().resolve():
        raise InputError(f"{output_path} is the input, and the mesh would overwrite its Gaussians")
    timer = StageTimer()
    model = load_splat_model(model_path, classes, scene_frame=scene_root is not None)
    timer.end_stage("imports and model")
    data = load_scene(model, scene_root, downscale=downscale)
    cameras = model.cameras if data is None else data.train_cameras
    if not cameras:
        raise InputError(f"a mesh needs cameras, and {model.path} has none; pass --data DIR")
    source = (model.task or model.gaussians).to(device)
    timer.end_stage(f"cameras, and transfer to {device}")
    mesh = extract_mesh(source, cameras, on_stage_end=timer.end_stage, **options)
    write_cloud_ply(output_path, mesh)
    timer.end_stage("PLY")
    assert mesh.faces is not None
    print(f"{output_path}: {len(mesh):,} vertices and {len(mesh.faces):,} faces, from {len(cameras)} views")


def _read_view_maps(
    model: SplatModel, data: "SceneDataModule", paths: dict[Frame, Path], ignored_labels: Sequence[int]
) -> Iterator[tuple[View, Tensor]]:
    """Yields each frame's view, with its learned pose, and its map. The maps are all of one kind."""
    training_indices = {path: index for index, path in enumerate(data.trained_paths)}

    def read_view_and_map(frame: Frame) -> tuple[View, Tensor]:
        view = frame.view(training_indices.get(frame.path, -1))
        return view, read_frame_map(paths[frame], frame, view.mask, ignored_labels)

    first_shape = None
    results = map_with_prefetch(read_view_and_map, paths, min(data.num_workers, _MAX_READER_THREADS))
    progress = tqdm(paths.values(), desc="lift", unit="view", leave=False, disable=None)
    for path, (view, values) in zip(progress, results, strict=True):
        first_shape = values.shape[:-2] if first_shape is None else first_shape
        if values.shape[:-2] != first_shape:
            raise InputError(f"{path}: its type or channel count differs from {next(iter(paths.values()))}")
        if model.task is not None and view.index >= 0:
            view = replace(view, camera=model.task.camera_of(view.to(model.task.device)))
        yield view, values


def export_lifted_gaussians(
    model_path: Path,
    map_directory: Path,
    output_path: Path | None = None,
    *,
    ignored_labels: Sequence[int] = (),
    scene_root: Path | None = None,
    downscale: float | None = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> None:
    """Writes the Gaussians with the labels or features that `map_directory` holds for the training views."""
    model_path = model_path.expanduser()
    default_path = (model_path if model_path.is_dir() else model_path.parent) / LIFTED_FILE_NAME
    output_path = (output_path or default_path).expanduser()
    _check_output_ply(output_path, overwrite)
    model = load_splat_model(model_path, scene_frame=scene_root is not None)
    data = load_scene(model, scene_root, downscale=downscale)
    if data is None:
        raise InputError(f"lifting needs the scene's images, and {model.path} has none; pass --data DIR")
    frames = data.splits["train"]
    paths = find_frame_maps(map_directory.expanduser(), frames)
    source = (model.task or model.gaussians).to(device)
    view_maps = _read_view_maps(model, data, paths, ignored_labels)
    first_pair = next(view_maps)
    pairs = itertools.chain([first_pair], view_maps)
    if first_pair[1].is_floating_point():
        gaussians = lift_features(source, pairs)
        summary = f"{len(first_pair[1])} feature channels"
    else:
        gaussians = lift_labels(source, pairs)
        label_ids, counts = gaussians.extra_fields["label"].unique(return_counts=True)
        summary = f"{int((label_ids >= 0).sum())} labels ({int(counts[label_ids < 0].sum()):,} unlabeled)"
    write_gaussians(gaussians, output_path, [format_up_comment(estimate_up_vector(data.upright_cameras))])
    view_counts = f"{len(paths)} of {len(frames)} views"
    print(f"{output_path}: {len(gaussians):,} Gaussians with {summary}, from {view_counts}")
