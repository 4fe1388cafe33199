"""Runs the browser viewers outside training, until Ctrl-C. viser is imported only when a page is served."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from cuda_ops import Rendering
from pointlight.data.trajectories import (
    compute_bounding_sphere,
    estimate_focus_point,
    make_orbit_around_gaussians,
)
from pointlight.errors import InputError, add_error_context
from pointlight.io.checkpoint import read_checkpoint
from pointlight.io.points import READERS, read_points
from pointlight.io.splats.ply import is_gaussian_ply
from pointlight.structures import Camera, Gaussians, PointCloud
from pointlight.visualization.pca import colorize_features
from pointlight.visualization.splat_rendering import make_render_function
from pointlight.visualization.up_axes import DEFAULT_CLOUD_UP, DEFAULT_GAUSSIANS_UP, make_up_vector
from pointlight.visualization.viewers.dataset_labels import add_dataset_labels
from pointlight.visualization.viewers.render_queue import RenderQueue


def is_point_cloud_file(path: Path) -> bool:
    """Returns whether `path` is a file that `read_points` opens, other than a PLY of Gaussians."""
    suffix = path.suffix.lower()
    return path.is_file() and suffix in READERS and not (suffix == ".ply" and is_gaussian_ply(path))


def _serve_until_interrupt(url: str, poll: Callable[[], object]) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        print(f"Open {url} in a browser. Ctrl-C ends the viewer.", flush=True)
        while True:
            poll()


def _read_class_names(checkpoint_path: Path) -> dict[int, str]:
    """Returns the name of each of the data set's label ids, which files hold and `predict` writes."""
    info = read_checkpoint(checkpoint_path, mmap=True)["pointlight"]["info"]
    if not (class_names := info.get("classes")):
        raise InputError(f"{checkpoint_path} has no class names")
    return dict(zip(info.get("label_ids", range(len(class_names))), class_names, strict=True))


def _read_feature_colors(path: Path, cloud: PointCloud) -> Tensor:
    """Colors `cloud` by the NPY file at `path`, which has a row for each point or for each record."""
    with add_error_context(path, OSError, ValueError):
        features = np.lib.format.open_memmap(path, "r")
    is_matrix = features.ndim == 2 and features.size > 0 and features.dtype.kind in "fiu"
    if is_matrix and cloud.valid is not None and len(features) == len(cloud.valid):
        return colorize_features(features, cloud.valid.numpy().nonzero()[0])
    if not is_matrix or len(features) != len(cloud):
        raise InputError(f"{path}: expected a numeric array of shape ({len(cloud)}, C), not {features.shape}")
    return colorize_features(features)


def view_point_cloud(
    path: Path,
    *,
    up: str | None,
    classes_checkpoint: Path | None,
    max_points: int,
    port: int,
    columns: str | None = None,
    label_field: str | None = None,
    features_path: Path | None = None,
) -> None:
    """Serves the cloud in the file at `path`.

    Args:
        up: one of `UP_AXES`. Defaults to the file format's up axis, and then to z.
        classes_checkpoint: a checkpoint or run directory whose class names the legend shows.
        max_points: a larger cloud is randomly subsampled.
        columns, label_field: see `read_points`.
        features_path: an NPY file of per-point features, to color by their principal components.
    """
    from pointlight.visualization.viewers.cloud_page import CloudPage

    class_names = _read_class_names(classes_checkpoint) if classes_checkpoint else {}
    cloud = read_points(path, columns=columns, label_field=label_field)
    up_vector = make_up_vector(up or cloud.up or DEFAULT_CLOUD_UP)
    feature_colors = _read_feature_colors(features_path.expanduser(), cloud) if features_path else None
    cloud, dataset_names = add_dataset_labels(cloud, path)
    label_names = class_names | dataset_names
    page = CloudPage(cloud, path.name, up_vector, label_names, max_points, port, feature_colors)
    with contextlib.closing(page):
        _serve_until_interrupt(page.server.url, lambda: time.sleep(0.1))


def view_gaussians(
    gaussians: Gaussians,
    cameras: Sequence[Camera],
    *,
    title: str,
    up: str | Tensor | None,
    background: Tensor,
    near: float | None,
    device: str,
    port: int,
    render: Callable[..., Rendering] | None = None,
) -> None:
    """Serves renderings of `gaussians`.

    Args:
        cameras: the training cameras. If empty, the initial view shows the scene from outside.
        up: one of `UP_AXES` or a (3,) vector, for a scene without `cameras`. Defaults to -y.
        background, near, device: see `make_render_function`.
        render: replaces that function, as a run's task does.
    """
    from pointlight.visualization.viewers.splat_page import SplatPage

    if cameras:
        focus = estimate_focus_point(cameras)
    else:
        up_vector = up if isinstance(up, Tensor) else make_up_vector(up or DEFAULT_GAUSSIANS_UP)
        cameras = make_orbit_around_gaussians(gaussians, up_vector, 1, 4, 3)
        focus = compute_bounding_sphere(gaussians.means)[0]
    render = render or make_render_function(
        gaussians, cameras, background=background, near=near, device=device
    )
    render_queue = RenderQueue(render)
    with contextlib.closing(SplatPage(render_queue, cameras, focus, port, title)) as page:
        page.set_status(f"{title}: {len(gaussians):,} Gaussians")
        _serve_until_interrupt(page.server.url, lambda: render_queue.serve_request(wait=0.1))
