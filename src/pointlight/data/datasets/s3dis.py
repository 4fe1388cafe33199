"""S3DIS, the Stanford 3D Indoor Spaces data set."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pointlight.data.clouds import Clouds
from pointlight.data.file_search import glob_visible
from pointlight.data.scans.labels import LabelMap
from pointlight.data.scans.module import to_split_list
from pointlight.data.scans.preprocessed import PreprocessedScanDataModule
from pointlight.data.scans.store import ScanSource, to_stored_arrays
from pointlight.data.validation import reject_options
from pointlight.errors import InputError, add_error_context
from pointlight.io.points.columns import Columns, columns_to_cloud
from pointlight.io.points.text import read_table

log = logging.getLogger(__name__)

AREAS = [f"Area_{number}" for number in range(1, 7)]
CLASSES = [
    *("ceiling", "floor", "wall", "beam", "column", "window", "door"),
    *("table", "chair", "sofa", "bookcase", "board", "clutter"),
]


def _read_object(file: Path) -> tuple[np.ndarray, int]:
    """Returns the (N, 6) float32 positions and colors in an annotation file, and its class index."""
    class_name = file.stem.rpartition("_")[0].replace("stairs", "clutter")
    with add_error_context(file):
        if class_name not in CLASSES:
            raise InputError(f"unknown label {class_name!r}; expected <class>_<number>.txt")
        table, _ = read_table(file)
        if table.shape[1] != 6:
            raise InputError(f"expected x y z r g b, not {table.shape[1]} columns")
    return table.astype(np.float32), CLASSES.index(class_name)


def _read_room(directory: Path, files: list[Path]) -> Columns:
    if not files:
        raise InputError(f"{directory}: no Annotations/*.txt")
    tables, class_indices = zip(*map(_read_object, files), strict=True)
    point_counts = list(map(len, tables))
    table = np.concatenate(tables)
    with add_error_context(directory):
        arrays = to_stored_arrays(columns_to_cloud({"coord": table[:, :3], "color": table[:, 3:]}))
    arrays["segment"] = np.array(class_indices, np.int16).repeat(point_counts)[:, None]
    arrays["instance"] = np.arange(len(files), dtype=np.int16).repeat(point_counts)[:, None]
    return arrays


class S3DISDataModule(PreprocessedScanDataModule):
    """Tests on `test_area` and trains on the other areas. Only `val_fraction` creates a validation split."""

    labels = LabelMap.from_names(CLASSES)

    def __init__(self, root: str | Path | None = None, *, test_area: int = 5, **options: Any) -> None:
        reject_options(
            options,
            ("train_split", "val_split", "test_split"),
            "the splits of S3DIS are defined by data.test_area and data.val_fraction",
        )
        test_split = f"Area_{test_area}"
        if test_split not in AREAS:
            raise InputError(f"data.test_area must be 1 to 6, not {test_area}")
        train_split = [area for area in AREAS if area != test_split]
        super().__init__(root, train_split=train_split, val_split=None, test_split=test_split, **options)

    @staticmethod
    def find_raw_sources(root: Path) -> list[ScanSource]:
        extracted_directories = glob_visible(root, "Stanford3dDataset*/")
        if len(extracted_directories) == 1 and not glob_visible(root, "Area_?/"):
            root = extracted_directories[0]
        if not glob_visible(root, "Area_?/*/Annotations/"):
            return []
        sources = []
        for room in glob_visible(root, "Area_?/*/"):
            files = glob_visible(room, "Annotations/*.[tT][xX][tT]")
            sources.append(ScanSource(str(room.relative_to(root)), files, partial(_read_room, room, files)))
        return sources

    def load_split(self, split: str) -> Clouds:
        if split == "train":
            requested_areas = set(to_split_list(self.splits["train"]))
            available_areas = requested_areas & {path.parent.name for path in self.scene_directories}
            if available_areas and (missing_areas := sorted(requested_areas - available_areas)):
                log.warning(f"{self.root} lacks {', '.join(missing_areas)}: training on the other areas only")
                self.splits["train"] = sorted(available_areas)
        return super().load_split(split)
