"""The user's shapes, with one directory for each class."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from pointlight.data.clouds import Clouds
from pointlight.data.datasets.scan_files import assign_splits_by_name
from pointlight.data.file_search import glob_visible, require_directory
from pointlight.data.module import PointDataModule
from pointlight.data.splits import SPLITS
from pointlight.data.validation import check_integer
from pointlight.errors import InputError, add_error_context
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.io.points import READERS, read_points
from pointlight.prefetch import map_with_prefetch
from pointlight.structures import InputSpec, PointBatch

SHAPE_FEATURES = ("coord", "normal", "color", "local_shape")


class LoadedClouds(Clouds):
    """Clouds of any sizes in memory, each a batch of one."""

    def __init__(self, names: Sequence[str], batches: Sequence[PointBatch]) -> None:
        super().__init__(names)
        self.batches = batches

    def load(self, indices: list[int]) -> PointBatch:
        return PointBatch.cat([self.batches[index] for index in indices])


def _list_point_files(directory: Path) -> list[Path]:
    return [
        path for path in glob_visible(directory, "*") if path.suffix.lower() in READERS and path.is_file()
    ]


class ClassDirectoryDataModule(PointDataModule):
    """Clouds or meshes in `<split>/<class>/`, `<class>/<split>/` or `<class>/`, scaled to the unit ball.

    Without split directories, about a fifth of each class forms the test split.

    Args:
        grid_size, num_points, features: See `InputSpec`.
        up: The model's up axis, which is also that of the files whose format has no convention.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        grid_size: float | None = 0.02,
        num_points: int = 2048,
        features: Sequence[str] = ("coord", "local_shape"),
        up: str = "z",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_integer("data.num_points", num_points, minimum=1)
        if not set(features) <= set(SHAPE_FEATURES):
            raise InputError(f"data.features must be among {list(SHAPE_FEATURES)}, not {list(features)}")
        self.root = root
        self.spec = InputSpec(
            grid_size=grid_size, features=tuple(features), up=up, units="unit_ball", num_points=num_points
        )

    @cached_property
    def _files(self) -> dict[str, dict[str, tuple[Path, str]]]:
        """For each split, the file and the class name of each shape name."""
        hint = "Set data.root=DIR to a directory with a subdirectory of point files for each class"
        if self.root is None:
            raise InputError(hint)
        root = require_directory(self.root, hint)
        records = [
            (split, file, directory.name if directory.parent == root / split else directory.parent.name)
            for split in SPLITS
            for directory in glob_visible(root / split, "*/") or glob_visible(root, f"*/{split}/")
            for file in _list_point_files(directory)
        ]
        unsplit_records = [
            (split, file, directory.name)
            for directory in glob_visible(root, "*/")
            for file, split in assign_splits_by_name(_list_point_files(directory)).items()
        ]
        if records and unsplit_records:
            raise InputError(f"{unsplit_records[0][1]} lacks a class directory or a split directory")
        files: dict[str, dict[str, tuple[Path, str]]] = {split: {} for split in SPLITS}
        for split, file, class_name in records or unsplit_records:
            files[split][file.relative_to(root).as_posix()] = (file, class_name)
        if empty_splits := [split for split in ("train", "test") if not files[split]]:
            raise InputError(f"{root} has no shapes for the {empty_splits[0]} split. {hint}")
        return files

    @cached_property
    def classes(self) -> list[str]:  # type: ignore[override]
        return sorted({class_name for files in self._files.values() for _, class_name in files.values()})

    @property
    def has_val_split(self) -> bool:  # type: ignore[override]
        return bool(self._files["val"])

    def _read_shape(self, record: tuple[Path, str]) -> PointBatch:
        file, class_name = record
        cloud = read_points(file, extra_fields=())
        with add_error_context(file):
            batch = to_batch(cloud, self.spec, up=cloud.up)
        return batch.replace(
            label=None, instance=None, category=torch.tensor([self.classes.index(class_name)])
        )

    def load_split(self, split: str) -> Clouds:
        files = self._files[split]
        batches = map_with_prefetch(self._read_shape, list(files.values()), self.num_workers)
        return LoadedClouds(list(files), list(tqdm(batches, "Reading shapes", total=len(files), delay=2)))
