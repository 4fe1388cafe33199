"""A directory of the user's labeled scans."""

import math
import os
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
from torch import Tensor

from pointlight.data.clouds import Clouds
from pointlight.data.datasets.scan_files import CLASS_LIST_FILE, ScanConversion, find_scan_sources
from pointlight.data.file_search import read_name_list, require_directory
from pointlight.data.scans.features import (
    check_common_units,
    check_features_are_present,
    check_raw_range,
    fit_raw_range,
    select_features,
    summarize_raw_values,
)
from pointlight.data.scans.labels import LabelMap, UnknownLabelError
from pointlight.data.scans.module import SplitNames, to_split_list
from pointlight.data.scans.preprocessed import PreprocessedScanDataModule
from pointlight.data.scans.store import SCAN_FORMAT_VERSION, ScanSource
from pointlight.errors import InputError
from pointlight.geometry.value_ranges import Range
from pointlight.io.points.arrays import load_array
from pointlight.io.points.options import ReadOptions
from pointlight.structures import InputSpec
from pointlight.structures.input_spec import parse_range

MAX_CLASS_COUNT = 1000


def _check_roots(roots: Sequence[Any], weights: Sequence[float] | None) -> None:
    names = [Path(str(root)).name for root in roots]
    if not names or len(set(names)) < len(names):
        raise InputError(f"data.root must list directories with different names, not {list(roots)}")
    if weights is not None and not (
        isinstance(weights, Sequence)
        and len(weights) == len(roots) > 1
        and all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in weights)
    ):
        raise InputError(
            "data.root_weights needs several directories in data.root and a positive number for each, "
            f"not {weights}"
        )


class ScanDirectoryDataModule(PreprocessedScanDataModule):
    """Scans with z up, under `train/`, `val/` and `test/`, or all directly in `root`.

    About a fifth of the scans directly in `root` form the split `test`, and the others `train`.

    Args:
        root: A directory, or a list of them whose classes are merged by name.
        root_weights: The relative frequency of each root in training. Defaults to their sizes.
        val_split: `auto` is `val`, unless that is missing or is part of the test split.
        test_split: `auto` is `test`, or `val` if only that exists.
        classes: The names of labels 0, 1, ..., or a mapping from label to name. Defaults to the lines of
            `classes.txt` or, without that file, to the labels that occur. A list of such values
            has one for each root.
        ignore: The labels that mean "unlabeled". So does LAS class 0, unless `classes` names it.
        features: `auto` is the normals, preceded by color and intensity if the training scans have them.
        columns, label_field: See `read_points`.
        scale: Meters per unit. Defaults to what each file declares, and then to 1.
        raw_color_range, raw_intensity_range: The files' values that map to 0 and 1. `auto` fits them to the
            training scans.
    """

    default_val_split = "auto"
    default_class_names: Mapping[int, str] = MappingProxyType({})
    scan_format_version = SCAN_FORMAT_VERSION

    def __init__(
        self,
        root: str | Path | Sequence[str | Path] | None = None,
        *,
        root_weights: Sequence[float] | None = None,
        val_split: SplitNames | None = "auto",
        test_split: SplitNames = "auto",
        classes: Sequence[Any] | Mapping[Any, str] | None = None,
        ignore: Sequence[int] = (-1,),
        features: Sequence[str] | str = "auto",
        columns: Sequence[str] | None = None,
        label_field: str | None = None,
        scale: float | None = None,
        raw_color_range: Any = "auto",
        raw_intensity_range: Any = "auto",
        **options: Any,
    ) -> None:
        if isinstance(classes, str):
            raise InputError(f"data.classes must be a list, or a mapping from label to name, not {classes!r}")
        self._has_auto_features = features == "auto"
        self._roots: list[Any] = [root] if root is None or isinstance(root, str | os.PathLike) else list(root)
        _check_roots(self._roots, root_weights)
        super().__init__(
            self._roots[0],
            val_split=val_split,
            test_split=test_split,
            features=["normal"] if self._has_auto_features else features,
            **options,
        )
        self.root_weights = root_weights
        has_root_classes = isinstance(classes, Sequence) and any(
            isinstance(names, Mapping | Sequence) and not isinstance(names, str) for names in classes
        )
        root_classes: Any = classes if has_root_classes else [classes] * len(self._roots)
        self._class_names = list(root_classes)
        if len(self._class_names) != len(self._roots):
            raise InputError(
                f"data.classes has {len(self._class_names)} maps, but data.root {len(self._roots)}"
            )
        self._ignored_ids = list(ignore)
        self._restored_label_ids: list[int] = []
        self._conversion = ScanConversion(
            ReadOptions(columns=columns, label_field=label_field), scale, labeled=self.labeled
        )
        self._requested_ranges = {
            field: parse_range(f"data.raw_{field}_range", value)
            for field, value in (("color", raw_color_range), ("intensity", raw_intensity_range))
            if value not in ("auto", None)
        }

    @staticmethod
    def find_raw_sources(root: Path) -> list[ScanSource]:
        return find_scan_sources(root)

    @cached_property
    def roots(self) -> list[Path]:
        return [self.root, *(require_directory(root, "It is in data.root") for root in self._roots[1:])]

    def _find_sources(self, root: Path) -> list[ScanSource]:
        conversion = replace(self._conversion, format_version=self.scan_format_version)
        split_names = [name for value in self.splits.values() for name in to_split_list(value)]
        return find_scan_sources(root, conversion, [name for name in split_names if name != "auto"])

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "scan_format_version": self.scan_format_version}

    def restore_description(self, info: Mapping[str, Any], overridden_keys: Set[str]) -> None:
        """Also reads the scans as the run did, so that a checkpoint of release 0.1 keeps its results."""
        super().restore_description(info, overridden_keys)
        if not self._conversion.get_settings():
            self.scan_format_version = info.get("scan_format_version", 1)
        # Classes that were named after their ids stay the same on scans that lack some of them.
        label_ids = list(info.get("label_ids", ()))
        if len(self._roots) == 1 and list(self._name_label_ids(label_ids).values()) == info.get("classes"):
            self._restored_label_ids = label_ids

    def _name_label_ids(self, label_ids: Sequence[int]) -> dict[int, str]:
        return {
            label_id: self.default_class_names.get(label_id, f"class {label_id}")
            for label_id in map(int, label_ids)
        }

    def prepare_data(self) -> None:
        """Converts the scans, and resolves the `auto` splits and features from their contents."""
        existing_splits = {location.split for location in self.scene_locations.values()}
        has_val_directory = "val" in existing_splits
        if self.splits["test"] == "auto":
            self.splits["test"] = "val" if has_val_directory and "test" not in existing_splits else "test"
        if self.splits["val"] == "auto":
            # The test split must not select the checkpoint.
            is_val_tested = "val" in to_split_list(self.splits["test"])
            self.splits["val"] = "val" if has_val_directory and not is_val_tested else None
        super().prepare_data()

    def _derive_spec(self) -> InputSpec:
        spec = super()._derive_spec()
        directories = self._get_split_directories("train", "val", "test")
        if self._has_auto_features and self._stored_input is not None:
            spec = replace(spec, features=self._stored_input["features"])
        elif self._has_auto_features:
            spec = replace(spec, features=select_features(self._get_split_directories("train")))
            check_features_are_present(spec.features, directories)
        is_converted = all(location.is_converted for location in self.scene_locations.values())
        if directories and is_converted and self.scan_format_version > 1:
            check_common_units(directories)
        return replace(
            spec,
            raw_color_range=self._resolve_raw_range("color", spec, directories),
            raw_intensity_range=self._resolve_raw_range("intensity", spec, directories),
        )

    def _resolve_raw_range(self, field: str, spec: InputSpec, directories: list[Path]) -> Range | None:
        """Returns the requested range of `field`, else the restored run's, else the training scans'."""
        if field in self._requested_ranges:
            if field not in spec.features or not summarize_raw_values(directories, field):
                raise InputError(
                    f"data.raw_{field}_range has no effect: the model does not read {field}, or its values "
                    "are stored with a fixed range"
                )
            return self._requested_ranges[field]
        if field not in spec.features:
            return None
        if self._stored_input is not None:
            value_range = self._stored_input.get(f"raw_{field}_range")
        else:
            value_range = fit_raw_range(self._get_split_directories("train"), field)
        if value_range is not None:
            check_raw_range(directories, field, value_range)
        return value_range

    @property
    def has_val_split(self) -> bool:  # type: ignore[override]
        if self.splits["val"] == "auto":
            self.prepare_data()
        return super().has_val_split

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            _ = self.val_set  # Rejects a missing `val_split` before the first epoch, not after it.

    def load_split(self, split: str) -> Clouds:
        self.prepare_data()  # Lightning calls it on one rank only, and every rank must resolve `auto`.
        return super().load_split(split)

    @cached_property
    def _declared_class_names(self) -> list[Any]:
        """For each root: its entry of `classes`, else the lines of its class list, else None."""
        names_by_root = list(self._class_names)
        for root_index, names in enumerate(names_by_root):
            if names is None and (file := self.roots[root_index] / CLASS_LIST_FILE).exists():
                names_by_root[root_index] = read_name_list(file)
        return names_by_root

    def _find_ids_by_class(self, root_index: int) -> dict[str, list[int]]:
        """Reads the root's scans only if its classes are not declared."""
        names = self._declared_class_names[root_index]
        if names is None:
            names = self._name_label_ids(
                self._restored_label_ids or self._find_label_ids(self.roots[root_index])
            )
        ids_by_class: dict[str, list[int]] = {}
        for label_id, name in names.items() if isinstance(names, Mapping) else enumerate(names):
            if int(label_id) not in self._ignored_ids:
                ids_by_class.setdefault(name, []).append(int(label_id))
        return ids_by_class

    @cached_property
    def _label_maps(self) -> list[LabelMap]:
        """For each root, the map from its ids to the classes of all roots, which are merged by name."""
        ids_by_root = [self._find_ids_by_class(root_index) for root_index in range(len(self._roots))]
        names = dict.fromkeys(name for ids_by_class in ids_by_root for name in ids_by_class)
        if not 2 <= len(names) <= MAX_CLASS_COUNT:
            raise InputError(
                f"{self._roots[0] or 'data.classes'}: expected 2 to {MAX_CLASS_COUNT} classes, but the "
                f"labels define {len(names)}"
            )
        return [
            LabelMap({name: ids_by_class.get(name, []) for name in names}, self._ignored_ids)
            for ids_by_class in ids_by_root
        ]

    @cached_property
    def labels(self) -> LabelMap:  # type: ignore[override]
        """The first root's map if it has every class, and otherwise the identity map."""
        if not self.labeled:
            return LabelMap({})
        label_map = self._label_maps[0]
        is_complete = len(label_map.first_ids) == len(label_map.names)
        return label_map if is_complete else LabelMap.from_names(label_map.names)

    def _describe_label_ids(self) -> object:
        if len(self.roots) == 1 or not self.classes:
            return super()._describe_label_ids()
        return [label_map.class_by_id for label_map in self._label_maps]

    def get_dataset_names(self, split: str) -> list[str] | None:
        if len(self.roots) == 1:
            return None
        return [name.partition("/")[0] for name in getattr(self, f"{split}_set").names]

    def _get_scan_weights(self, sizes: Sequence[int]) -> list[float] | None:
        if self.root_weights is None:
            return None
        dataset_names = np.array(self.get_dataset_names("train"))
        weights = np.array(sizes, np.float64)
        for root, root_weight in zip(self.roots, self.root_weights, strict=True):
            if not (is_member := dataset_names == root.name).any():
                raise InputError(f"data.root_weights cannot be applied: {root} has no training scans")
            weights[is_member] *= root_weight / weights[is_member].sum()
        return (weights / weights.sum()).tolist()

    def _read_unlabeled_ids(self, directory: Path) -> list[int]:
        """Returns the label ids that the scan's file format defines as "no label"."""
        file = directory / "unlabeled_id.npy"
        return load_array(file).tolist() if self.scan_format_version > 1 and file.exists() else []

    def _map_labels(self, label_ids: Tensor, directory: Path) -> Tensor:
        root_index = self.roots.index(self.scene_locations[directory].root)
        label_map = self._label_maps[root_index]
        file = directory / self.label_file
        unlabeled_ids = self._read_unlabeled_ids(directory)
        if self._declared_class_names[root_index] is not None:
            unlabeled_ids = [label_id for label_id in unlabeled_ids if label_id not in label_map.class_by_id]
        try:
            if not unlabeled_ids:
                return label_map(label_ids, file)
            is_unlabeled = label_ids == unlabeled_ids[0]
            label = label_map(label_ids.masked_fill(is_unlabeled, next(iter(label_map.class_by_id))), file)
        except UnknownLabelError as error:
            root = self.roots[root_index]
            unknown_ids = sorted(set(self._find_label_ids(root)) - set(label_map.class_by_id))
            raise InputError(
                f"{error}. Name the labels {unknown_ids} of {root} in data.classes, choose another "
                "data.label_field, or leave them unlabeled: "
                f"data.ignore=[{','.join(map(str, [*self._ignored_ids, *unknown_ids]))}]"
            ) from error
        return label.masked_fill_(is_unlabeled, -1)

    def _find_label_ids(self, root: Path) -> list[int]:
        """Returns the sorted label ids that occur in any split of `root`."""
        label_ids: set[int] = set()
        for directory, location in self.scene_locations.items():
            if location.root == root and (file := directory / self.label_file).exists():
                label_ids |= set(np.unique(load_array(file)).tolist()) - set(
                    self._read_unlabeled_ids(directory)
                )
        return sorted(label_ids)
