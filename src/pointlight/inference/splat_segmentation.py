"""Segmentation of Gaussians by a point network, which reads their centers and colors."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation
from torch import Tensor

from pointlight.errors import InputError
from pointlight.inference.assumptions import describe_assumptions, resolve_assumptions
from pointlight.inference.options import PredictOptions
from pointlight.inference.scans import find_objects, label_cloud
from pointlight.io.atomic import atomic_path
from pointlight.io.points import READERS as POINT_READERS
from pointlight.io.splats import is_splat_path, read_comments, read_gaussians, write_gaussians
from pointlight.io.splats.comments import (
    format_transform_comment,
    format_up_comment,
    parse_transform,
    parse_up_vector,
)
from pointlight.io.splats.ply import is_gaussian_ply
from pointlight.structures import Gaussians, PointCloud
from pointlight.tasks.instances import InstanceSegmentation
from pointlight.tasks.segmentation import Segmentation
from pointlight.visualization.up_axes import DEFAULT_GAUSSIANS_UP, UP_AXES

MIN_OPACITY = 0.1  # Fainter Gaussians often lie off the surface, and a scanner has no such points.


def is_gaussian_file(path: Path) -> bool:
    """Returns whether `path` is a splat file, and not a PLY of points."""
    path = path.expanduser()
    if path.suffix.lower() == ".ply":
        return path.is_file() and is_gaussian_ply(path)
    return is_splat_path(path) and path.suffix.lower() not in POINT_READERS  # a GLB is read as a mesh


def _make_cloud(task: Segmentation, gaussians: Gaussians, up: str | Tensor) -> tuple[PointCloud, Tensor]:
    """Returns the cloud of the opaque Gaussians, rotated to a positive `up`, and their (N,) mask."""
    if isinstance(up, str) and up not in UP_AXES:
        raise InputError(f"up must be one of {', '.join(UP_AXES)}, not {up!r}")
    is_opaque = gaussians.opacities >= MIN_OPACITY
    if not is_opaque.any():
        raise InputError(f"no Gaussian has an opacity of at least {MIN_OPACITY}")
    coord = gaussians.means[is_opaque]
    if isinstance(up, Tensor):
        rotation = Rotation.align_vectors([[0, 0, 1]], [up.tolist()])[0]
        coord = coord @ torch.from_numpy(rotation.as_matrix()).to(coord).T
        up = "z"
    elif up.startswith("-"):  # Negating two axes is a rotation.
        axis = "xyz".index(up[-1])
        coord[:, [axis, (axis + 1) % 3]] *= -1
    color = gaussians.colors[is_opaque].clamp(0, 1)
    extra_fields = {
        name: values[is_opaque]
        for name, values in gaussians.extra_fields.items()
        if name in task.spec.extra_fields
    }
    return PointCloud(coord=coord, color=color, up=up[-1], extra_fields=extra_fields), is_opaque


@torch.no_grad()
def label_gaussians(
    task: Segmentation, gaussians: Gaussians, *, up: str | Tensor = DEFAULT_GAUSSIANS_UP, **options: Any
) -> Gaussians:
    """Returns `gaussians` with the fields `label`, in the data set's ids, and `confidence`.

    An instance segmenter adds `instance`. A Gaussian under `MIN_OPACITY` is not given to the network, and
    takes the results of the nearest one that is.

    Args:
        up: one of `UP_AXES`, or a (3,) vector. The default is the convention of splat files.
        options: `scale` and `max_voxels`, as in `label_cloud`.
    """
    host_gaussians = gaussians.to("cpu")
    cloud, is_opaque = _make_cloud(task, host_gaussians, up)
    fields = {}
    if isinstance(task, InstanceSegmentation):
        prediction, instances = find_objects(task, cloud, **options)
        fields["instance"] = instances.index
    else:
        prediction = label_cloud(task, cloud, **options)
    fields["label"] = torch.tensor(task.label_ids)[prediction.label]
    fields["confidence"] = prediction.confidence
    means = host_gaussians.means.detach()
    cloud_rows = is_opaque.cumsum(0) - 1
    _, nearest_rows = KDTree(means[is_opaque].numpy()).query(means[~is_opaque].numpy())
    cloud_rows[~is_opaque] = torch.from_numpy(nearest_rows)
    fields = {name: values[cloud_rows].to(gaussians.means.device) for name, values in fields.items()}
    return replace(gaussians, extra_fields={**gaussians.extra_fields, **fields})


def label_gaussian_file(task: Segmentation, file: Path, stem: Path, options: PredictOptions) -> None:
    """Writes `<stem>.labelled.ply`, which holds the Gaussians with their labels, and `<stem>.labels.npy`."""
    if options.sensor is not None or options.raw_color_range is not None:
        raise InputError("--sensor and --raw-color-range do not apply to Gaussians")
    gaussians = read_gaussians(file)
    comments = read_comments(file)
    file_up = parse_up_vector(comments)
    up = options.up or (DEFAULT_GAUSSIANS_UP if file_up is None else file_up)
    cloud, _ = _make_cloud(task, gaussians, up)
    up_name = up if isinstance(up, str) else " ".join(f"{value:.2f}" for value in up.tolist())
    assumptions = replace(resolve_assumptions(task, cloud, scale=options.scale), up=up_name)
    print(f"{file}: assuming {describe_assumptions(task, cloud, assumptions)}", file=sys.stderr)
    gaussians = label_gaussians(task, gaussians, up=up, scale=options.scale, max_voxels=options.max_voxels)
    with atomic_path(Path(f"{stem}.labels.npy")) as temporary_path:
        np.save(temporary_path, gaussians.extra_fields["label"].int().numpy())
    frame_comments = [] if file_up is None else [format_up_comment(file_up)]
    if (scene_to_file := parse_transform(comments)) is not None:
        frame_comments.append(format_transform_comment(scene_to_file))
    write_gaussians(gaussians, f"{stem}.labelled.ply", frame_comments)
    print(f"{file}: {len(gaussians):,} Gaussians -> {stem}.labelled.ply")
