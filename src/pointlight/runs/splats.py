"""Loads a splatting run or a plain file of Gaussians, and its scene, for `render`, `view` and `export`.

Lightning takes seconds to import, so it is imported only for a checkpoint or a scene.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pointlight.errors import InputError, add_error_context
from pointlight.geometry.upright import roll_camera_upright
from pointlight.inference.splat_classes import ClassSelection, select_classes
from pointlight.inference.splat_model import SplatModel
from pointlight.io.splats import is_splat_path, read_comments, read_gaussians
from pointlight.io.splats.comments import parse_up_vector
from pointlight.io.splats.inria import find_latest_ply, read_adjacent_cameras
from pointlight.structures import Camera

if TYPE_CHECKING:
    from pointlight.data.scenes import SceneDataModule

MODEL_SOURCES = "a run directory, a checkpoint, or a .ply, .splat, .spz, .sog or .glb file"


def _load_task_and_data_config(path: Path) -> tuple[Any, dict[str, Any]]:
    """Returns a checkpoint's task and the config of its DataModule, after checking that both are trusted."""
    from pointlight.io.checkpoint import find_scored_checkpoint, read_checkpoint
    from pointlight.runs.loading import restore_task
    from pointlight.runs.trust import check_trusted, resolve_untrusted

    checkpoint = read_checkpoint(find_scored_checkpoint(path), mmap=True)
    config = resolve_untrusted(checkpoint["pointlight"]["config"])
    check_trusted([config["task"], config["data"]])
    # LPIPS would load, or download, a network that rendering does not use.
    task_config = {key: value for key, value in config["task"].items() if key != "lpips"}
    return restore_task(checkpoint, task_config, checkpoint["pointlight"]["info"]), config["data"]


def load_splat_model(
    path: Path, classes: ClassSelection | None = None, *, scene_frame: bool = False
) -> SplatModel:
    """Loads one of `MODEL_SOURCES`, or the latest PLY in an output directory of Inria's implementation.

    Args:
        classes: filters and colors the Gaussians of a labeled file.
        scene_frame: see `read_gaussians`.
    """
    model = _read_splat_model(path, scene_frame)
    if classes is None:
        return model
    if model.task is not None:
        raise InputError(
            f"{path}: classes are selected in a PLY from `pointlight lift` or `pointlight predict`"
        )
    with add_error_context(path):
        return replace(model, gaussians=select_classes(model.gaussians, keep=classes.keep, show=classes.show))


def _read_splat_model(path: Path, scene_frame: bool) -> SplatModel:
    path = path.expanduser()
    source = find_latest_ply(path) or path
    if is_splat_path(source):
        gaussians = read_gaussians(source, scene_frame=scene_frame)
        if len(gaussians) == 0:
            raise InputError(f"{source} contains no Gaussians")
        up = parse_up_vector(read_comments(source)) if source.suffix.lower() == ".ply" else None
        cameras = read_adjacent_cameras(source)
        if up is not None:
            cameras = [roll_camera_upright(camera, up) for camera in cameras]
        return SplatModel(path, gaussians, cameras, up=up)
    if path.is_file() and path.suffix.lower() not in (".ckpt", ".pt", ".pth"):
        raise InputError(f"{path}: expected {MODEL_SOURCES}")

    from pointlight.tasks.splatting import Splatting

    task, data_config = _load_task_and_data_config(path)
    if not isinstance(task, Splatting):
        raise InputError(
            f"{path} contains no Gaussians, but a model for {type(task).__name__.lower()}. "
            "`pointlight predict` applies it to files"
        )
    return SplatModel(path, task.gaussians, task=task, data_config=data_config)


def load_scene(model: SplatModel, root: Path | None = None, **overrides: Any) -> "SceneDataModule | None":
    """Returns the scene at `root`, or else the run's scene. Returns None for a plain file without `root`.

    The scene has the splits and the origin that the model's run stored.

    Args:
        overrides: DataModule arguments that replace the run's. Those that are None are skipped.
    """
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if root is None and model.data_config is None:
        if overrides:
            raise InputError(
                f"{min(overrides)} applies to images, and {model.path} has none; pass --data DIR"
            )
        return None

    from pointlight.runs.build import instantiate

    config = model.data_config or {}
    if root is not None and "root" not in config:
        config = {"_target_": "pointlight.data.PosedImageDataModule", "root": root}
    if (
        root is not None
        and config.get("images")
        and root.resolve() != Path(config["root"]).expanduser().resolve()
    ):
        config = config | {"images": None}  # They belong to the run's scene.
    if "root" in config:
        config = config | {"root": root or config["root"], "sparse_points": False}
        if root is None and not Path(config["root"]).expanduser().exists():
            raise InputError(f"the run's scene is no longer at {config['root']}; pass --data DIR")
    data = instantiate(config | overrides)
    if (info := _find_run_info(model)) and hasattr(data, "restore_description"):
        data.restore_description(info, {*overrides, *(["root"] if root else [])})
    return data


def _find_run_info(model: SplatModel) -> Mapping[str, Any] | None:
    """Returns the data description of a checkpoint, or of the run directory that holds an exported PLY."""
    from pointlight.io.checkpoint import read_checkpoint
    from pointlight.runs.directory import LAST_CHECKPOINT

    if model.task is not None:
        return model.task.info
    checkpoint_path = model.path.parent / LAST_CHECKPOINT
    if not (model.path.match("gaussians*.ply") and checkpoint_path.is_file()):
        return None
    info = read_checkpoint(checkpoint_path, mmap=True)["pointlight"]["info"]
    return info if "splits" in info else None


def load_viewer_cameras(model: SplatModel, root: Path | None, up: str | None) -> list[Camera]:
    """Returns the training cameras for the viewer, or an empty list if the run's scene cannot be loaded.

    Args:
        root: a scene directory, whose cameras take precedence. An error in it is raised.
        up: an explicit up axis, which takes precedence over the model's cameras and gives an empty list.
    """
    if root is None and up is not None:
        return []
    try:
        scene = load_scene(model, root)
        return model.cameras if scene is None else scene.upright_cameras
    except InputError as error:
        if root is not None:
            raise
        print(f"Showing the Gaussians without their cameras: {error}")
        return []
