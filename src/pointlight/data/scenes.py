"""DataModules of posed images."""

import itertools
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import psutil
import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from pointlight.data.scene_extent import compute_camera_extent, estimate_extent
from pointlight.data.scene_splits import DEFAULT_TEST_EVERY, Splits, restore_splits, split_frames
from pointlight.data.trajectories import estimate_focus_point
from pointlight.data.validation import check_fraction, check_integer
from pointlight.data.views import ViewCache
from pointlight.errors import InputError
from pointlight.io.scenes import read_scene
from pointlight.seeding import seeded_generator
from pointlight.structures import Camera, Frame, PointCloud, Scene, View

log = logging.getLogger(__name__)


class SceneDataModule(LightningDataModule, ABC):
    """Splits a scene's frames and yields its views on the device. A subclass defines `load_scene`.

    The training loader is infinite and yields lists of views, one view per optimizer step. The validation and
    test loaders yield single views.

    Args:
        test_every: Hold out every n-th image, starting with the first. 0 trains on every image.
        use_listed_test_images: Whether test images that the scene's files list replace those of `test_every`.
            With None they replace the default, and another positive `test_every` is an error.
        val_every: Move every n-th training image to the validation split. 0 disables validation.
        views_per_batch: The maximum number of optimizer steps in one Lightning step.
        device_memory: The fraction of GPU memory that training images may occupy.
        host_memory: The fraction of available host memory that the remaining images may occupy.
        num_workers: The number of threads that decode images. Defaults to one per core, up to 16.

    Attributes:
        split_settings: The arguments that, if overridden, replace the splits that a checkpoint stores.
    """

    split_settings: ClassVar[tuple[str, ...]] = ("test_every", "val_every", "use_listed_test_images")

    def __init__(
        self,
        *,
        test_every: int = DEFAULT_TEST_EVERY,
        use_listed_test_images: bool | None = None,
        val_every: int = 0,
        views_per_batch: int = 10,
        device_memory: float = 0.3,
        host_memory: float = 0.5,
        num_workers: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.test_every = test_every or 0
        self.use_listed_test_images = use_listed_test_images
        self.val_every = val_every or 0
        self.views_per_batch = views_per_batch
        self.device_memory = device_memory
        self.host_memory = host_memory
        self.num_workers = min(16, os.cpu_count() or 1) if num_workers is None else num_workers
        self.seed = seed
        self._run_info: Mapping[str, Any] = {}
        self._overridden_keys: Collection[str] = ()
        self._preloaded_views: ViewCache | None = None
        check_integer("data.test_every", self.test_every, minimum=0)
        check_integer("data.val_every", self.val_every, minimum=0)
        check_integer("data.views_per_batch", views_per_batch, minimum=1)
        check_integer("data.num_workers", self.num_workers, minimum=0)
        check_fraction("data.device_memory", device_memory)
        check_fraction("data.host_memory", host_memory)

    @abstractmethod
    def load_scene(self) -> Scene: ...

    @cached_property
    def scene(self) -> Scene:
        return self.load_scene()

    @property
    def points(self) -> PointCloud | None:
        return self.scene.points

    def restore_description(self, info: Mapping[str, Any], overridden_keys: Collection[str]) -> None:
        """Keeps the splits, origin and extent of the run whose `describe()` returned `info`."""
        self._run_info = info
        self._overridden_keys = overridden_keys
        for cached_name in ("scene", "splits"):
            vars(self).pop(cached_name, None)

    @property
    def _keeps_run_splits(self) -> bool:
        return bool(self._run_info) and not any(key in self._overridden_keys for key in self.split_settings)

    @cached_property
    def splits(self) -> Splits:
        """The frames of `train`, `val` and `test`."""
        frames = self.scene.frames
        run_members = self._run_info.get("splits", {})
        if run_members and self._keeps_run_splits:
            member_paths = set(itertools.chain(*run_members.values()))
            if any(frame.path in member_paths for frame in frames):
                return restore_splits(frames, run_members)
            if "root" not in self._overridden_keys:
                raise InputError(f"the scene has none of the run's images, such as {min(member_paths)}")
        splits = split_frames(
            frames, self.test_every, self.val_every, self.use_listed_test_images, run_members
        )
        if self._keeps_run_splits and not run_members:
            _check_training_frames(splits["train"], self._run_info)
        return splits

    @property
    def trained_paths(self) -> list[str]:
        """The `Frame.path` of the restored run's training views, by their index. Empty if it is unknown."""
        if "splits" in self._run_info:
            return self._run_info["splits"]["train"]
        return [frame.path for frame in self.splits["train"]] if self._keeps_run_splits else []

    @property
    def train_cameras(self) -> list[Camera]:
        return [frame.camera for frame in self.splits["train"]]

    @property
    def upright_cameras(self) -> list[Camera]:
        """The training cameras, rotated by their images' EXIF orientation. For videos and viewers."""
        return [frame.camera.rotate_image(frame.quarter_turns) for frame in self.splits["train"]]

    def describe(self) -> dict[str, Any]:
        """Returns the `info` argument of a task.

        `extent` is the scene's size, and `focus` is the point that the training cameras look at. `center` is
        their mean position and `camera_extent` their spread, by which a resumed run detects changed poses.
        These values are rounded, because they may be compared on another processor.
        """
        train_frames = self.splits["train"]
        if not train_frames:
            raise InputError("the scene has none of the run's training images")
        cameras = self.train_cameras
        run_info = self._run_info
        camera_extent = compute_camera_extent(cameras, self.points)
        # In a version 1 checkpoint, `extent` is the cameras' extent.
        has_run_cameras = camera_extent == run_info.get("camera_extent", run_info.get("extent"))
        extent = run_info["extent"] if has_run_cameras else estimate_extent(cameras, self.points)

        def round_position(position: Tensor) -> list[float]:
            return [round(value / extent, 2) * extent for value in position.tolist()]

        return {
            "layout": self.scene.layout,
            "train_views": len(train_frames),
            "has_alpha": any(len(frame.load()[0]) == 4 for frame in {train_frames[0], train_frames[-1]}),
            "extent": extent,
            "camera_extent": camera_extent,
            "center": round_position(_compute_mean_position(train_frames)),
            "focus": run_info["focus"] if has_run_cameras else round_position(estimate_focus_point(cameras)),
            "origin": list(self.scene.origin),
            "splits": {split: [frame.path for frame in frames] for split, frames in self.splits.items()},
        }

    def get_views(self, split: str, device: torch.device | str | None = None) -> ViewCache:
        """Returns the views of `split`, decoded on demand. `device` defaults to the trainer's."""
        device = device or (self.trainer.strategy.root_device if self.trainer else "cpu")
        return ViewCache(self.splits[split], torch.device(device), self.num_workers)

    def share_training_views(self, device: torch.device) -> ViewCache:
        """Returns the training views that the next `train_dataloader` will use, so each is decoded once.

        An override of that method may not use them, so then they are decoded on demand.
        """
        views = self.get_views("train", device)
        if not is_overridden("train_dataloader", self, SceneDataModule):
            self._preloaded_views = self._preload_views(views)
        return views

    def train_dataloader(self) -> "TrainingViewLoader":
        counts = ", ".join(f"{len(frames)} {split}" for split, frames in self.splits.items() if frames)
        camera = self.train_cameras[0]
        log.info(f"Images: {counts}, of {camera.width} x {camera.height}. Points: {len(self.points or ()):,}")
        views = self._preloaded_views or self._preload_views(self.get_views("train"))
        self._preloaded_views = None  # Their memory is released with the loader.
        return TrainingViewLoader(views, self)

    def _preload_views(self, views: ViewCache) -> ViewCache:
        local_rank_count = self.trainer.num_devices if self.trainer else 1
        host_bytes = self.host_memory * psutil.virtual_memory().available / local_rank_count
        if views.device.type == "cuda":
            views.preload_views(self.device_memory * torch.cuda.mem_get_info(views.device)[1], host_bytes)
        else:
            views.preload_views(host_bytes, 0)
        return views

    @property
    def val_dataloader(self) -> Callable[[], ViewCache] | None:  # type: ignore[override]
        """The hook, or None without a validation split: Lightning then skips validation without a warning."""
        return partial(self.get_views, "val") if self.val_every else None

    def test_dataloader(self) -> ViewCache:
        return self.get_views("test")

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch


def _compute_mean_position(frames: list[Frame]) -> Tensor:
    return torch.stack([frame.camera.position for frame in frames]).mean(0)


def _check_training_frames(frames: list[Frame], run_info: Mapping[str, Any]) -> None:
    """Compares `frames` with the description of a run that did not store the members of its splits."""
    center_shift = (_compute_mean_position(frames) - torch.tensor(run_info["center"])).abs().max()
    if len(frames) != run_info["train_views"] or center_shift > 0.01 * run_info["extent"]:
        raise InputError(
            f"the scene's {len(frames)} training views are not the {run_info['train_views']} that the run "
            "was trained on, and its checkpoint does not list its test images. Restore the scene's images "
            "and poses, or select the run's sparse model with data.root=DIR/sparse/0"
        )


class TrainingViewLoader:
    """An infinite sequence of shuffled epochs. A step's view depends only on the seed, step and rank."""

    def __init__(self, views: ViewCache, data: SceneDataModule) -> None:
        self.views = views
        self.data = data

    def __iter__(self) -> Iterator[list[View]]:
        trainer = self.data.trainer
        batch_size = self.data.views_per_batch
        step = trainer.global_step if trainer else 0
        rank = trainer.global_rank if trainer else 0
        world_size = trainer.world_size if trainer else 1
        indices = itertools.islice(self._generate_indices(step * world_size), rank, None, world_size)
        stream = self.views.stream_views(indices, prefetch_count=2 * batch_size)
        yield list(itertools.islice(stream, batch_size - step % batch_size))
        while True:
            yield list(itertools.islice(stream, batch_size))

    def _generate_indices(self, start: int) -> Iterator[int]:
        """Yields the view indices of all ranks, from position `start` of the sequence."""
        first_epoch, skip_count = divmod(start, len(self.views))
        for epoch in itertools.count(first_epoch):
            generator = seeded_generator(self.data.seed, "views", epoch)
            yield from torch.randperm(len(self.views), generator=generator).tolist()[skip_count:]
            skip_count = 0


class PosedImageDataModule(SceneDataModule):
    """A scene on disk. See `read_scene` for the named arguments, and `SceneDataModule` for `options`."""

    def __init__(
        self,
        root: str | Path | None,
        *,
        images: str | Path | None = None,
        downscale: float = 1,
        max_width: int | None = 1600,
        masks: bool = True,
        mask_mode: str = "ignore",
        extra_maps: Sequence[str] = (),
        depth_unit: float | None = None,
        sparse_points: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if root is None:
            raise InputError("set data.root=DIR to the scene's directory")
        self.root = str(root)
        self.images = None if images is None else str(images)
        self.downscale = downscale
        self.max_width = max_width
        self.masks = masks
        self.mask_mode = mask_mode
        self.extra_maps = extra_maps
        self.depth_unit = depth_unit
        self.sparse_points = sparse_points

    def load_scene(self) -> Scene:
        return read_scene(
            self.root,
            images=self.images,
            downscale=self.downscale,
            max_width=self.max_width,
            masks=self.masks,
            mask_mode=self.mask_mode,
            extra_maps=self.extra_maps,
            depth_unit=self.depth_unit,
            sparse_points=self.sparse_points,
            origin=self._run_info.get("origin"),
        )
