"""Maps a data set's label ids to class indices."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pointlight.errors import InputError

_UNKNOWN_LABEL = -2
MAX_LABEL_ID = (1 << 24) - 1


class UnknownLabelError(InputError):
    """A file has label ids that are neither a class nor ignored."""


class LabelMap:
    """A lookup table from label ids to class indices.

    Args:
        classes: The label ids of each class name, in class order.
        ignored_ids: Ids that map to -1 unless `classes` lists them. Any other id is an error.
    """

    def __init__(self, classes: Mapping[str, Sequence[int]], ignored_ids: Iterable[int] = (-1,)) -> None:
        self.names = list(classes)
        self.first_ids = [label_ids[0] for label_ids in classes.values() if label_ids]
        class_by_id = dict.fromkeys(ignored_ids, -1)
        for class_index, label_ids in enumerate(classes.values()):
            class_by_id |= dict.fromkeys(label_ids, class_index)
        if not all(isinstance(label_id, int) and abs(label_id) <= MAX_LABEL_ID for label_id in class_by_id):
            raise InputError(f"label ids must be integers within +-{MAX_LABEL_ID:,}, not {list(class_by_id)}")
        self.class_by_id = class_by_id
        # The first and last entries catch the ids outside the table's range.
        self._id_offset = min(class_by_id) - 1
        self._table = torch.full((max(class_by_id) - self._id_offset + 2,), _UNKNOWN_LABEL)
        table_indices = torch.tensor(list(class_by_id)) - self._id_offset
        self._table[table_indices] = torch.tensor(list(class_by_id.values()))

    @classmethod
    def from_names(cls, names: Iterable[str]) -> Self:
        """Returns the identity map, for labels that are already class indices."""
        return cls({name: [class_index] for class_index, name in enumerate(names)})

    def __call__(self, label_ids: Tensor, file: Path) -> Tensor:
        """Returns the (N,) class indices of `label_ids`. An error message names `file`."""
        label = self._table.index_select(0, (label_ids - self._id_offset).clamp_(0, len(self._table) - 1))
        if label.min() == _UNKNOWN_LABEL:
            unknown_ids = label_ids[label == _UNKNOWN_LABEL].unique()
            raise UnknownLabelError(f"{file}: unknown labels {unknown_ids[:10].tolist()}")
        return label


def read_label_ids(file: Path, dtype: str, point_count: int) -> Tensor:
    """Returns the (point_count,) int64 ids in a headerless binary file of `dtype` values."""
    byte_count = file.stat().st_size
    item_size = np.dtype(dtype).itemsize
    if byte_count != point_count * item_size:
        raise InputError(
            f"{file}: contains {byte_count // item_size:,} labels, but its scan has {point_count:,} points"
        )
    return torch.from_numpy(np.fromfile(file, dtype).astype(np.int64))
