"""The base class of DataModules that read scene directories, after converting a raw download to them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pointlight.data.clouds import Clouds
from pointlight.data.conversion import get_cache_directory
from pointlight.data.file_search import glob_visible
from pointlight.data.loader import make_training_batches
from pointlight.data.scans.crops import CELLS_PER_CROP, CellIndex, RandomCrops, build_cell_indices
from pointlight.data.scans.features import measure_extent_range
from pointlight.data.scans.module import ScanDataModule, ScanReaders, get_readers, to_split_list
from pointlight.data.scans.output_directory import EXTRA_FIELD_PREFIX, is_scene_directory
from pointlight.data.scans.store import (
    INCOMPLETE_MARKER_FILE,
    ScanSource,
    convert_scans,
    find_field_file,
    get_scene_cache_directory,
    read_scan_version,
    read_stored_scan,
    to_stored_arrays,
)
from pointlight.data.validation import check_integer
from pointlight.errors import InputError
from pointlight.io.points.arrays import load_array
from pointlight.io.points.columns import Columns
from pointlight.seeding import derive_seed
from pointlight.structures import InputSpec, PointCloud
from pointlight.structures.input_spec import HEIGHT_FIELD


class SceneLocation(NamedTuple):
    """A scene's data set, its `<split>/.../<scene>` path in that, and whether it is in the cache."""

    root: Path
    relative_path: Path
    is_converted: bool

    @property
    def split(self) -> str:
        return self.relative_path.parts[0]


def _read_with_estimated_normals(directory: Path) -> Columns:
    arrays = {file.stem: load_array(file) for file in glob_visible(directory, "*.npy")}
    return arrays | to_stored_arrays(read_stored_scan(directory, ["coord.npy"], None))


class PreprocessedScanDataModule(ScanDataModule):
    """Reads prepared scene directories directly, and converts other input into `cache_dir` first.

    Args:
        extra_fields: Extra fields that batches carry besides those in `features`, for a transform or a loss.
        crop_size: If set, training reads random square crops with this side in meters, instead of scans.
        min_crops: An epoch has as many crops as cover the training scans' area, but at least this many.
    """

    label_file = "segment.npy"
    scan_format_version = 1
    optional_files: tuple[str, ...] = (f"{HEIGHT_FIELD}.npy",)

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        cache_dir: str | Path | None = None,
        extra_fields: Sequence[str] = (),
        crop_size: float | None = None,
        min_crops: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(root, **options)
        self.cache_dir = cache_dir
        if crop_size is not None and not (isinstance(crop_size, int | float) and crop_size > 0):
            raise InputError(f"data.crop_size must be a positive number or null, not {crop_size!r}")
        check_integer("data.min_crops", min_crops, minimum=1)
        if crop_size is None and min_crops != 1:
            raise InputError("data.min_crops has no effect without data.crop_size")
        self.extra_fields = list(extra_fields)
        self.crop_size = crop_size
        self.min_crops = min_crops
        self._is_spec_derived = False

    @staticmethod
    @abstractmethod
    def find_raw_sources(root: Path) -> list[ScanSource]:
        """Returns the scans in `root` if it is a raw download, and otherwise an empty list."""

    def _find_sources(self, root: Path) -> list[ScanSource]:
        return self.find_raw_sources(root)

    @property
    def roots(self) -> list[Path]:
        """The directory of each data set."""
        return [self.root]

    @cached_property
    def scene_locations(self) -> dict[Path, SceneLocation]:
        """By scene directory. The first access runs the conversion, if one is required."""
        locations = {}
        for root in self.roots:
            parent, directories = self._find_scene_directories(root)
            for directory in directories:
                locations[directory] = SceneLocation(root, directory.relative_to(parent), parent != root)
        return locations

    @property
    def scene_directories(self) -> list[Path]:
        return list(self.scene_locations)

    def _find_scene_directories(self, root: Path) -> tuple[Path, list[Path]]:
        """Returns `root` or its cache directory, and the scene directories under that."""
        if (root / INCOMPLETE_MARKER_FILE).exists():
            raise InputError(f"{root} is an incomplete conversion: run `pointlight prepare` again")
        sources = self._find_sources(root)
        if not sources:
            directories = self._find_prepared_directories(root)
            has_normals = any((directory / "normal.npy").exists() for directory in directories)
            if has_normals or "normal" not in self.spec.features:
                return root, directories
            sources = [
                ScanSource(
                    str(directory.relative_to(root)),
                    glob_visible(directory, "*.npy"),
                    partial(_read_with_estimated_normals, directory),
                    self.scan_format_version,
                )
                for directory in directories
            ]
        cache_directory = get_scene_cache_directory(sources, root, self.cache_dir)
        convert_scans(sources, cache_directory)
        return cache_directory, [cache_directory / source.name for source in sources]

    def _find_prepared_directories(self, root: Path) -> list[Path]:
        split_directories = sorted({file.parents[1] for file in glob_visible(root, "*/*/*.npy")})
        directories = [directory for split in split_directories for directory in glob_visible(split, "*/")]
        if directories := list(filter(is_scene_directory, directories)):
            return directories
        # Pointcept groups the rooms of Structured3D by building, and the frames of Waymo by drive.
        if nested_files := glob_visible(root, "*/*/*/coord.npy"):
            return [file.parent for file in nested_files]
        if pickle_files := glob_visible(root, "*/*.pth"):
            raise InputError(
                f"{pickle_files[0]} is a pickle of Pointcept 1.5.1 or older, which could execute code; "
                "pass the raw download, or scenes that a later Pointcept preprocessed into NPY files"
            )
        raise InputError(f"{root} contains neither raw {type(self).__name__} data nor prepared scenes")

    def prepare_data(self) -> None:
        _ = self.scene_directories
        if not self._is_spec_derived:
            self.spec = self._derive_spec()
            self._is_spec_derived = True

    def _get_split_directories(self, *splits: str) -> list[Path]:
        """Returns the scene directories of `splits`, which are among `train`, `val` and `test`."""
        names = {name for split in splits for name in to_split_list(self.splits[split])}
        return [directory for directory, location in self.scene_locations.items() if location.split in names]

    def _derive_spec(self) -> InputSpec:
        """Returns `spec` with the values that depend on the training scans."""
        if self._stored_input is not None:
            return replace(self.spec, extent_range=self._stored_input.get("extent_range"))
        return replace(self.spec, extent_range=measure_extent_range(self._get_split_directories("train")))

    def get_scene_name(self, directory: Path) -> str:
        location = self.scene_locations[directory]
        prefix = f"{location.root.name}/" if len(self.roots) > 1 else ""
        return prefix + location.relative_path.as_posix()

    def _get_scan_weights(self, sizes: Sequence[int]) -> list[float] | None:
        """Returns the probability of each training scan, or None for one in proportion to its size."""
        return None

    def find_scans(self, split: str) -> ScanReaders:
        directories = [
            directory for directory, location in self.scene_locations.items() if location.split == split
        ]
        has_labels = self.labeled and (
            split != "test" or any((path / self.label_file).exists() for path in directories)
        )
        label_file = self.label_file if has_labels else None
        fields = dict.fromkeys([*self.spec.fields, *self.extra_fields])
        readers: ScanReaders = {}
        for directory in directories:
            read_scan_version(directory)
            field_files = [find_field_file(directory, name) for name in fields]
            # `to_batch` estimates the normals and heights that are not stored.
            for file in self.optional_files:
                if file in field_files and not (directory / file).exists():
                    field_files.remove(file)
            if self.instances and has_labels:
                field_files.append("instance.npy")
            required_files = [*field_files, self.label_file] if has_labels else field_files
            if missing_files := [file for file in required_files if not (directory / file).exists()]:
                hint = self.get_missing_files_hint(missing_files)
                if extra_files := glob_visible(directory, f"{EXTRA_FIELD_PREFIX}*.npy"):
                    names = [file.stem.removeprefix(EXTRA_FIELD_PREFIX) for file in extra_files]
                    hint += f". Its extra fields are {', '.join(names)}"
                raise InputError(f"{directory} lacks {' and '.join(missing_files)}. {hint}")
            readers[self.get_scene_name(directory)] = partial(
                self._read_scan, directory, field_files, label_file
            )
        return readers

    @cached_property
    def _crops(self) -> RandomCrops:
        assert self.crop_size is not None
        readers = get_readers(self.train_set)
        cell_size = self.crop_size / CELLS_PER_CROP
        cache_directory = get_cache_directory("cell-indices", self.root, self.cache_dir)
        directories = {reader: reader.args[0] for reader in readers.values()}  # type: ignore[attr-defined]
        indices = [CellIndex(cache_directory, path / "coord.npy", cell_size) for path in directories.values()]
        build_cell_indices(indices, cache_directory)
        weights = self._get_scan_weights([index.count_cells() for index in indices])
        return RandomCrops(readers, indices, self._get_training_spec(), self.crop_size, self.seed, weights)

    def _get_training_samples(self) -> Clouds:
        return super()._get_training_samples() if self.crop_size is None else self._crops

    def _make_epoch_batches(self, epoch: int, shard_count: int) -> list[list[int]]:
        if self.crop_size is None:
            batches = super()._make_epoch_batches(epoch, shard_count)
            if (weights := self._get_scan_weights([1] * len(self.train_set))) is None:
                return batches
            generator = np.random.default_rng(derive_seed(self.seed, "scans", epoch))
            return generator.choice(len(weights), np.shape(batches), p=weights).tolist()
        count = max(self._crops.covering_count, self.min_crops) * self.repeats
        batches = make_training_batches(
            max(count, self.batch_size), self.batch_size, seed=self.seed, epoch=epoch, shard_count=shard_count
        )
        return [[(epoch << 32) + index for index in batch] for batch in batches]

    def get_missing_files_hint(self, missing_files: list[str]) -> str:
        if missing_files == ["instance.npy"]:
            return "data.instances needs an instance id for each point of every labeled scan"
        return "Prepare it again if it is incomplete, or remove the field from data.features"

    def _read_scan(
        self, directory: Path, field_files: list[str], label_file: str | None, rows: np.ndarray | None = None
    ) -> PointCloud:
        cloud = read_stored_scan(directory, field_files, label_file, rows)
        if cloud.label is None:
            return cloud
        return replace(cloud, label=self._map_labels(cloud.label, directory))

    def _map_labels(self, label_ids: Tensor, directory: Path) -> Tensor:
        return self.labels(label_ids, directory / self.label_file)
