"""The base class of DataModules of labeled scans."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pointlight.data.clouds import Clouds, Subset
from pointlight.data.conversion import get_cache_directory
from pointlight.data.file_search import require_directory
from pointlight.data.inputs import GridOverflowError, crop_to_grid
from pointlight.data.loader import BatchLoader
from pointlight.data.module import PointDataModule
from pointlight.data.scans.features import fit_extra_features
from pointlight.data.scans.labels import LabelMap
from pointlight.data.scans.summary import CACHE_VERSION, ScanReader, ScanSummary, summarize_scans
from pointlight.data.splits import SPLITS, SplitRecord, format_names
from pointlight.data.transforms import Clamp, PointBudget
from pointlight.data.validation import check_integer
from pointlight.errors import InputError
from pointlight.geometry.coordinate_frames import to_batch
from pointlight.seeding import seeded_generator
from pointlight.structures import InputSpec, PointBatch, PointCloud
from pointlight.structures.input_spec import find_extra_features

ScanReaders = dict[str, Callable[[], PointCloud]]
SplitNames = str | Sequence[str]
MAX_RADIUS_VOXELS = 1 << 21  # Further from the origin, float32 resolves less than a quarter of a voxel.


def to_split_list(split_names: SplitNames | None) -> list[str]:
    """Returns the value of `train_split`, `val_split` or `test_split` as a list."""
    return [split_names] if isinstance(split_names, str) else list(split_names or [])


class LazyScans(Clouds):
    """Scans that are read at each access, by the function that `readers` holds for their name."""

    def __init__(self, readers: Mapping[str, Callable[[], PointCloud]], spec: InputSpec) -> None:
        super().__init__(list(readers))
        self.readers = readers
        self.spec = spec

    def load(self, indices: list[int]) -> PointBatch:
        return PointBatch.cat([to_batch(self.readers[self.names[index]](), self.spec) for index in indices])


def get_readers(clouds: Clouds | None) -> ScanReaders:
    """Returns the readers of `clouds` in order, or none if a subclass loads its scans in another way."""
    if isinstance(clouds, Subset) and (readers := get_readers(clouds.dataset)):
        return {name: readers[name] for name in clouds.names}
    return dict(clouds.readers) if isinstance(clouds, LazyScans) else {}


class ScanDataModule(PointDataModule):
    """Scans with a label per point. A subclass defines `labels` and `find_scans`.

    Args:
        train_split, val_split, test_split: The name of a split of the data set, or a list of names.
            `val_fraction` replaces the default `val_split`, and cannot be combined with another.
        grid_size, features, origin, bounds, color_range: See `InputSpec`.
        max_raw_points: A training batch with more points is cropped by `PointBudget` before it is copied to
            the device.
        instances: Also read each point's instance id.
        labeled: False accepts scans without labels in every split, for a self-supervised task.
    """

    benchmark: str | None = None
    labels: LabelMap
    supports_instances = True
    default_val_split = "val"
    cache_dir: str | Path | None = None
    _stored_input: Mapping[str, Any] | None = None  # The restored run's `InputSpec`, as a mapping.

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        train_split: SplitNames = "train",
        val_split: SplitNames | None = "val",
        test_split: SplitNames = "val",
        grid_size: float | None = 0.02,
        features: Sequence[str] = ("color", "normal"),
        origin: str = "floor",
        bounds: Any = None,
        color_range: Any = (0.0, 1.0),
        instances: bool = False,
        labeled: bool = True,
        max_raw_points: int | None = 25_000_000,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if instances and not self.supports_instances:
            raise InputError(f"data.instances cannot be true: {type(self).__name__} reads no instance ids")
        if self.val_fraction and val_split not in (None, self.default_val_split):
            raise InputError(
                f"data.val_fraction={self.val_fraction} and data.val_split={val_split} both define the "
                "validation split; set only one"
            )
        if max_raw_points is not None:
            check_integer("data.max_raw_points", max_raw_points, minimum=1)
        self._root = root
        self.instances = instances
        self.labeled = labeled
        self._raw_point_budget = PointBudget(max_raw_points)
        self._readers_by_split: dict[str, ScanReaders] = {}
        self._summaries: dict[ScanReader, ScanSummary] = {}
        self._is_val_split_default = val_split == self.default_val_split or val_split is None
        self.splits = {"train": train_split, "val": val_split, "test": test_split}
        self.spec = InputSpec(
            grid_size=grid_size,
            features=tuple(features),
            origin=origin,
            bounds=bounds,
            color_range=color_range,
            extra_features=dict.fromkeys(find_extra_features(features)),
        )

    def restore_description(self, info: Mapping[str, Any], overridden_keys: Set[str]) -> None:
        """Also keeps what the run derived from its training scans."""
        super().restore_description(info, overridden_keys)
        self._stored_input = info.get("input")

    def _fit_extra_features(self) -> None:
        """Completes `spec.extra_features` from the restored run, or else from the training scans."""
        stored = (self._stored_input or {}).get("extra_features", {})
        statistics = {name: value or stored.get(name) for name, value in self.spec.extra_features.items()}
        if names := [name for name, value in statistics.items() if value is None]:
            statistics |= fit_extra_features(self._find_split_readers("train"), names)
        self.spec = replace(self.spec, extra_features=statistics)

    @abstractmethod
    def find_scans(self, split: str) -> ScanReaders:
        """Returns a reader per scan name in the data set's `split`. Labels are class indices, or None."""

    @cached_property
    def root(self) -> Path:
        hint = f"Set data.root=DIR to the data directory of {type(self).__name__}"
        if self._root is None:
            raise InputError(hint)
        return require_directory(self._root, hint)

    @property
    def classes(self) -> list[str]:  # type: ignore[override]
        return self.labels.names

    @property
    def label_ids(self) -> list[int]:
        """The id of each class in a submission or a labeled file."""
        return self.labels.first_ids

    @property
    def has_val_split(self) -> bool:  # type: ignore[override]
        return self.splits["val"] is not None

    def setup(self, stage: str) -> None:
        """Checks every scan that `stage` and the test after it will read."""
        for split in {"fit": SPLITS, "validate": ["val"]}.get(stage, ["test"]):
            self._check_split(split)

    def _check_split(self, split: str) -> list[ScanSummary]:
        """Returns the summaries of the scans of `split`, or raises an `InputError` that names a scan."""
        readers = get_readers(getattr(self, f"{split}_set"))
        summaries = self._summarize_scans(readers)
        needs_labels = self.labeled and split != "test"
        if needs_labels and summaries and not any(summary.has_labels for summary in summaries):
            split_name = "training" if split == "train" else "validation"
            raise InputError(f"nothing in the {split_name} split has a label: {format_names(list(readers))}")
        if self.spec.grid_size is None or self.spec.bounds is not None:
            return summaries
        for name, summary in zip(readers, summaries, strict=True):
            radius = summary.radius + (summary.offset if self.spec.origin == "sensor" else 0)
            if radius > MAX_RADIUS_VOXELS * self.spec.grid_size:
                raise InputError(
                    f"{name}: over 1% of its points are {radius:,.0f} m from its origin (data.origin="
                    f"{self.spec.origin}), too far for float32 at data.grid_size={self.spec.grid_size:g}"
                )
        return summaries

    def _summarize_scans(self, readers: ScanReaders) -> list[ScanSummary]:
        if new_readers := {name: reader for name, reader in readers.items() if reader not in self._summaries}:
            settings = (type(self).__name__, self._describe_label_ids(), self.spec.fields, self.instances)
            root = Path(self._root or ".").expanduser()
            directory = get_cache_directory(f"scan-checks-v{CACHE_VERSION}", root, self.cache_dir)
            file = directory / f"{hashlib.blake2b(repr(settings).encode(), digest_size=8).hexdigest()}.json"
            summaries = summarize_scans(new_readers, self.spec, len(self.classes), file, self.num_workers)
            self._summaries.update(zip(new_readers.values(), summaries, strict=True))
        return [self._summaries[reader] for reader in readers.values()]

    def _describe_label_ids(self) -> object:
        """Returns what determines the class of each label id, for the key of the cached checks."""
        return self.labels.class_by_id

    def _describe_splits(self) -> dict[str, Any]:
        if self._root is None:
            return {}
        record = self._split_record or SplitRecord()
        digests = {}
        for split in SPLITS:
            current_digests = [summary.digest for summary in self._check_split(split)]
            digests[split] = list(record.digests[split]) if record.is_current(split) else current_digests
        return {**super()._describe_splits(), "split_digests": digests}

    def _find_members(self, split: str, names: list[str], candidates: Clouds) -> Clouds:
        """Also finds the scans that have moved to another split, by their file name and digest."""
        if not isinstance(candidates, LazyScans):
            return super()._find_members(split, names, candidates)
        assert self._split_record is not None
        readers = dict(candidates.readers)
        digests = dict(zip(names, self._split_record.digests[split], strict=True))
        missing_names = {(Path(name).name, digests[name]): name for name in names if name not in readers}
        if missing_names and not self._split_record.has_other_root:
            file_names = {file_name for file_name, _ in missing_names}
            for source_split in {name for value in self.splits.values() for name in to_split_list(value)}:
                source_readers = self._find_scans_once(source_split).items()
                matches = {name: reader for name, reader in source_readers if Path(name).name in file_names}
                for name, summary in zip(matches, self._summarize_scans(matches), strict=True):
                    if stored_name := missing_names.get((Path(name).name, summary.digest)):
                        readers[stored_name] = matches[name]
        return LazyScans({name: readers[name] for name in names if name in readers}, candidates.spec)

    def _find_trained_indices(self, split: str, clouds: Clouds) -> set[int]:
        """Compares digests, which recognize a moved, renamed or copied scan, and names within one split."""
        record = self._split_record
        if record is None:
            trained_digests = {item.digest for item in self._summarize_scans(self._get_train_readers())}
        else:
            trained_digests = set(record.digests.get("train", ()))
        summaries = self._summarize_scans(get_readers(clouds))
        indices = {index for index, summary in enumerate(summaries) if summary.digest in trained_digests}
        is_holdout = split == "val" and self.val_fraction
        if not is_holdout and set(to_split_list(self.splits[split])).isdisjoint(
            to_split_list(self.splits["train"])
        ):
            return indices
        if record is None or not record.members:
            trained_names = set(self._get_train_readers())
        else:
            trained_names = set() if record.has_other_root else set(record.members["train"])
        return indices | {index for index, name in enumerate(clouds.names) if name in trained_names}

    def _get_train_readers(self) -> ScanReaders:
        try:
            return get_readers(self.train_set)
        except InputError:  # The data may hold a test split only. Training raises this error again.
            return {}

    def _report_trained_val_split(self) -> None:
        if not self._is_val_split_default and self._split_record is None:
            raise InputError(
                f"data.val_split={self.splits['val']} cannot validate, because data.train_split contains all "
                "of its scans. Set data.val_split=null"
            )
        super()._report_trained_val_split()

    def _find_scans_once(self, split: str) -> ScanReaders:
        if split not in self._readers_by_split:
            self._readers_by_split[split] = self.find_scans(split)
        return self._readers_by_split[split]

    def describe(self) -> dict[str, Any]:
        if self._root is not None:  # An imported checkpoint has no data, and is described by settings alone.
            self.prepare_data()
        self._fit_extra_features()
        return {**super().describe(), "benchmark": self.benchmark, "label_ids": self.label_ids}

    def _find_split_readers(self, split: str) -> ScanReaders:
        readers: ScanReaders = {}
        for name in to_split_list(self.splits[split]):
            if not self._find_scans_once(name):
                raise InputError(f"{self.root}: the split {name} is missing or empty (data.{split}_split)")
            readers |= self._readers_by_split[name]
        return readers

    def load_split(self, split: str) -> Clouds:
        readers = self._find_split_readers(split)
        self._fit_extra_features()
        return LazyScans(readers, self._get_training_spec() if split == "train" else self.spec)

    def _get_training_spec(self) -> InputSpec:
        # A `Clamp` transform applies the bounds in training, because they must follow the rotation.
        has_clamp = any(isinstance(transform, Clamp) for transform in (*self.augment, *self.after_grid))
        return replace(self.spec, bounds=None) if has_clamp else self.spec

    def _to_evaluation_clouds(self, train_clouds: Clouds) -> Clouds:
        if isinstance(train_clouds, LazyScans):
            return LazyScans(train_clouds.readers, self.spec)
        return train_clouds

    def _voxelize_training_batch(self, batch: PointBatch) -> PointBatch:
        try:  # Measuring the clouds first would synchronize with the device at every step.
            return super()._voxelize_training_batch(batch)
        except GridOverflowError:
            assert self.spec.grid_size is not None
            return super()._voxelize_training_batch(crop_to_grid(batch, self.spec.grid_size))

    def train_dataloader(self) -> BatchLoader:
        def crop_batch(batch: PointBatch) -> PointBatch:
            epoch, _ = self._get_progress()
            return self._raw_point_budget(batch, seeded_generator(self.seed, "trim", epoch, *batch.sizes))

        return replace(super().train_dataloader(), host_transform=crop_batch)
