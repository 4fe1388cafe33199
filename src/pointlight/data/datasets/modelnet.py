"""ModelNet40, in the three formats that it is distributed in, and ScanObjectNN's HDF5 files."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor

from pointlight.data.clouds import Clouds, InMemoryShapes
from pointlight.data.conversion import get_cache_directory, lock_cache, rebuild_stale_entries
from pointlight.data.file_search import glob_visible, read_name_list, require_directory
from pointlight.data.module import PointDataModule
from pointlight.data.shape_cache import ShapeShard, make_shards
from pointlight.data.validation import check_integer
from pointlight.errors import InputError, add_error_context
from pointlight.geometry.coordinate_frames import normalize_coordinates
from pointlight.io.download import download_tar
from pointlight.io.points.hdf5 import read_hdf5_shapes
from pointlight.structures import InputSpec

DATASET_PAGE_URL = "https://huggingface.co/datasets/Pointcept/modelnet40_normal_resampled-compressed"
ARCHIVE_NAME = "modelnet40_normal_resampled.tar.gz"
ARCHIVE_URL = f"{DATASET_PAGE_URL}/resolve/main/{ARCHIVE_NAME}"
ARCHIVE_MD5 = "46ed374f8ef5f7504ec4870298772ac2"
DEFAULT_ROOT = Path("data/modelnet40_normal_resampled")
MAX_AUTO_POINTS = 8192
SCANOBJECTNN_CLASSES = "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa toilet"
SCANOBJECTNN_HARDEST_VARIANT = "_objectdataset_augmentedrot_scale75.h5"
_DOWNLOAD_HINT = (
    f"Download {ARCHIVE_NAME} from {DATASET_PAGE_URL}, extract it into a new directory, "
    "and set data.root to that directory"
)


class _Format(ABC):
    """A layout on disk.

    Attributes:
        marker_pattern: The glob pattern that identifies the layout.
        grid_size, features: The values of `auto`.
    """

    marker_pattern: str
    classes: list[str]
    grid_size = 0.01
    features: tuple[str, ...] = ("coord", "normal")

    def __init__(self, root: Path, cache_directory: Path) -> None:
        self.root = root
        self.cache_directory = cache_directory

    @abstractmethod
    def prepare_data(self, worker_count: int | None) -> None:
        """Converts the files, or checks them if they need no conversion."""

    @abstractmethod
    def get_labels(self, split: str) -> tuple[list[str], Tensor]:
        """Returns the shapes' names and their (S,) class indices."""

    @abstractmethod
    def read_chunks(self, split: str) -> Iterator[tuple[Path, Tensor]]:
        """Yields a source file, for error messages, and (S, P, 3 or 6) points, y up, per chunk of shapes."""


class _Hdf5Format(_Format):
    marker_pattern = "train_files.txt"
    grid_size = 0.04
    features = ("coord",)

    def __init__(self, root: Path, cache_directory: Path) -> None:
        super().__init__(root, cache_directory)
        self.classes = self._read_classes()
        self._chunks_by_split: dict[str, list[tuple[Path, Tensor, Tensor]]] = {}

    def _read_classes(self) -> list[str]:
        return read_name_list(self.root / "shape_names.txt")

    def _list_files(self, split: str) -> list[Path]:
        # The listed paths include the directory that the files had on their author's machine.
        listed_paths = read_name_list(self.root / f"{split}_files.txt")
        return [self.root / PureWindowsPath(path).name for path in listed_paths]

    def _read_split(self, split: str) -> list[tuple[Path, Tensor, Tensor]]:
        """Returns the path, points and labels of each HDF5 file."""
        if split not in self._chunks_by_split:
            files = self._list_files(split)
            self._chunks_by_split[split] = [
                (file, *read_hdf5_shapes(file, len(self.classes))) for file in files
            ]
        return self._chunks_by_split[split]

    def prepare_data(self, worker_count: int | None) -> None:
        self._read_split("test")

    def get_labels(self, split: str) -> tuple[list[str], Tensor]:
        chunks = self._read_split(split)
        names = [f"{file.stem}_{index:04d}" for file, _, labels in chunks for index in range(len(labels))]
        return names, torch.cat([labels for _, _, labels in chunks])

    def read_chunks(self, split: str) -> Iterator[tuple[Path, Tensor]]:
        return ((file, points) for file, points, _ in self._read_split(split))


class _ScanObjectNNFormat(_Hdf5Format):
    """A split directory of ScanObjectNN. Of several variants, the hardest (PB_T50_RS) is read."""

    marker_pattern = "training_objectdataset*.h5"

    def _read_classes(self) -> list[str]:
        return SCANOBJECTNN_CLASSES.split()

    def _list_files(self, split: str) -> list[Path]:
        variants = [
            file.name.removeprefix("training") for file in glob_visible(self.root, self.marker_pattern)
        ]
        if len(variants) > 1 and SCANOBJECTNN_HARDEST_VARIANT not in variants:
            raise InputError(f"{self.root} has several variants; put the two files of one in a directory")
        variant = variants[0] if len(variants) == 1 else SCANOBJECTNN_HARDEST_VARIANT
        return [self.root / f"{'training' if split == 'train' else split}{variant}"]


class _CachedFormat(_Format):
    """A format with one file per shape, read through the shape cache."""

    @abstractmethod
    def _list_files(self, split: str) -> list[tuple[Path, str]]:
        """Returns the file and class name of each shape."""

    def _make_shards(self, split: str) -> list[ShapeShard]:
        return make_shards(self.cache_directory, split, [file for file, _ in self._list_files(split)])

    def prepare_data(self, worker_count: int | None) -> None:
        with lock_cache(self.cache_directory):
            for split in ("train", "test"):
                description = f"Converting {split} shapes into {self.cache_directory}"
                rebuild_stale_entries(self._make_shards(split), description, worker_count)

    def get_labels(self, split: str) -> tuple[list[str], Tensor]:
        files = self._list_files(split)
        # ModelNet's file names start with the class. Others may repeat in several classes.
        names = [
            file.stem if file.stem.startswith(class_name) else f"{class_name}/{file.stem}"
            for file, class_name in files
        ]
        return names, torch.tensor([self.classes.index(class_name) for _, class_name in files])

    def read_chunks(self, split: str) -> Iterator[tuple[Path, Tensor]]:
        return ((shard.source_files[0], shard.load_points()) for shard in self._make_shards(split))


class _ResampledFormat(_CachedFormat):
    marker_pattern = "modelnet40_shape_names.txt"

    def __init__(self, root: Path, cache_directory: Path) -> None:
        super().__init__(root, cache_directory)
        self.classes = read_name_list(root / self.marker_pattern)

    def _list_files(self, split: str) -> list[tuple[Path, str]]:
        list_file = self.root / f"modelnet40_{split}.txt"
        files = []
        for name in read_name_list(list_file):
            class_name = name.rpartition("_")[0]
            file = self.root / class_name / f"{name}.txt"
            if class_name not in self.classes:
                raise InputError(f"{list_file}: the class of {name} is not in {self.marker_pattern}")
            if not file.is_file():
                raise InputError(f"{file} is missing, but {list_file.name} lists it")
            files.append((file, class_name))
        return files


class _MeshFormat(_CachedFormat):
    marker_pattern = "*/train/*.[oO][fF][fF]"

    def __init__(self, root: Path, cache_directory: Path) -> None:
        super().__init__(root, cache_directory)
        split_directories = glob_visible(root, "*/train") + glob_visible(root, "*/test")
        self.classes = sorted({directory.parent.name for directory in split_directories})

    def _list_files(self, split: str) -> list[tuple[Path, str]]:
        files = glob_visible(self.root, self.marker_pattern.replace("train", split))
        if not files:
            raise InputError(f"{self.root}: no meshes in <class>/{split}/")
        return [(file, file.parents[1].name) for file in files]


def find_formats(root: Path) -> list[tuple[type[_Format], Path]]:
    """Returns each ModelNet40 format in `root`, or else in its subdirectories, with its directory."""

    def match_formats(directories: list[Path]) -> list[tuple[type[_Format], Path]]:
        return [
            (format_class, directory)
            for directory in directories
            for format_class in (_ResampledFormat, _Hdf5Format, _ScanObjectNNFormat, _MeshFormat)
            if glob_visible(directory, format_class.marker_pattern)
        ]

    return match_formats([root]) or match_formats(glob_visible(root, "*/"))


def has_hdf5_format(root: str | Path | None) -> bool:
    """Returns whether `ModelNet40DataModule` reads `root` as ModelNet40's HDF5."""
    directory = Path(str(root or DEFAULT_ROOT)).expanduser()
    if not any(glob_visible(directory, prefix + _Hdf5Format.marker_pattern) for prefix in ("", "*/")):
        return False  # `find_formats` would list every mesh, for each value of a config.
    return [format_class for format_class, _ in find_formats(directory)] == [_Hdf5Format]


def _download_dataset() -> None:
    # The mirror is not a setting, because a checkpoint's config must not choose what is downloaded.
    url = os.environ.get("POINTLIGHT_MODELNET_URL", ARCHIVE_URL)
    DEFAULT_ROOT.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(DEFAULT_ROOT.with_name(".modelnet40.lock")):
        try:
            if not DEFAULT_ROOT.exists():
                download_tar(url, DEFAULT_ROOT, ARCHIVE_MD5)
        except InputError as error:
            raise InputError(f"{error}. {_DOWNLOAD_HINT}") from error


class ModelNet40DataModule(PointDataModule):
    """ModelNet40 from resampled text, HDF5 or OFF meshes, normalized to y up and the unit ball.

    Args:
        root: The data directory. None is `data/modelnet40_normal_resampled`, which only a new run downloads.
        grid_size, num_points, features: See `InputSpec`. `auto` selects the format's default.
        hdf5: The values of `auto` for the HDF5 format, which has few points and often no normals.
        cache_dir: The parent directory of converted text and meshes. Defaults to the user's cache directory.
        processes: The number of conversion processes. Defaults to one per core.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        grid_size: float | str | None = "auto",
        num_points: int | str | None = "auto",
        features: Sequence[str] | str = "auto",
        hdf5: Mapping[str, Any] | None = None,
        cache_dir: str | Path | None = None,
        processes: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if processes is not None:
            check_integer("data.processes", processes, minimum=1)
        self.root = root
        self.cache_dir = cache_dir
        self.processes = processes
        self._requested_spec: dict[str, Any] = {
            "grid_size": grid_size,
            "num_points": num_points,
            "features": features,
        }
        self.hdf5 = dict(hdf5 or {})
        if unknown_keys := [key for key in self.hdf5 if key not in self._requested_spec]:
            raise InputError(
                f"data.hdf5 accepts {', '.join(self._requested_spec)}, not {', '.join(unknown_keys)}"
            )
        with add_error_context("data.hdf5"):  # Validates the values, whichever format the data has.
            InputSpec(**{"grid_size": None, "features": _Hdf5Format.features, **self.hdf5})

    @cached_property
    def _format(self) -> _Format:
        """The data's format. The first access downloads and converts the data, if that is required."""
        if self.root is None and not DEFAULT_ROOT.exists():
            if self._split_record is not None:
                raise InputError(
                    f"{DEFAULT_ROOT.absolute()} is missing, and only a new training run downloads it. Set "
                    f"data.root to the run's data, or to a new copy. {_DOWNLOAD_HINT}"
                )
            _download_dataset()
        root = require_directory(self.root or DEFAULT_ROOT, _DOWNLOAD_HINT)
        matches = find_formats(root)
        if not matches:
            raise InputError(
                f"{root} contains no ModelNet40 data: expected {_ResampledFormat.marker_pattern}, "
                f"{_Hdf5Format.marker_pattern} or <class>/train/*.off. {_DOWNLOAD_HINT}"
            )
        if len(matches) > 1:
            directories = [str(directory) for _, directory in matches]
            raise InputError(f"{root} contains several formats; set data.root to one of {directories}")
        format_class, directory = matches[0]
        data_format = format_class(directory, get_cache_directory("modelnet40", directory, self.cache_dir))
        data_format.prepare_data(self.processes)
        return data_format

    def prepare_data(self) -> None:
        _ = self._format

    @cached_property
    def classes(self) -> list[str]:  # type: ignore[override]
        return self._format.classes

    @cached_property
    def stored_point_count(self) -> int:
        """The number of points per shape in the files, or in the cache."""
        _, points = next(self._format.read_chunks("test"))
        return points.shape[1]

    @cached_property
    def spec(self) -> InputSpec:  # type: ignore[override]
        values: dict[str, Any] = {
            "grid_size": self._format.grid_size,
            "features": self._format.features,
            "num_points": min(self.stored_point_count, MAX_AUTO_POINTS),
        }
        if isinstance(self._format, _Hdf5Format):
            values |= self.hdf5
        values |= {name: value for name, value in self._requested_spec.items() if value != "auto"}
        if values["num_points"] is None:
            values["num_points"] = self.stored_point_count
        return InputSpec(up="y", units="unit_ball", **values)

    def load_split(self, split: str) -> Clouds:
        names, category = self._format.get_labels(split)
        point_count = self.spec.num_points
        assert point_count is not None
        coord = torch.empty(len(names), point_count, 3)
        normal = torch.empty_like(coord) if "normal" in self.spec.features else None
        start = 0
        for file, points in self._format.read_chunks(split):
            end = start + len(points)
            if points.shape[1] < point_count:
                raise InputError(
                    f"{file}: has {points.shape[1]} points per shape, but data.num_points is {point_count}"
                )
            coord[start:end] = normalize_coordinates(points[:, :point_count, :3], self.spec)
            if normal is not None:
                if points.shape[2] < 6:
                    raise InputError(f"{file}: has no normals, but data.features includes normal")
                normal[start:end] = points[:, :point_count, 3:]
            start = end
        return InMemoryShapes(names, coord, normal, category)
