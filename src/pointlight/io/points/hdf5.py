"""PointNet's HDF5 files of labeled shapes."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointlight.errors import InputError, add_error_context
from pointlight.io.archives import check_compression_ratio


def _read_array(file: Any, name: str) -> np.ndarray:
    """Reads the dataset `name`. Rejects unwritten data, which HDF5 reads as zeros, and external links."""
    import h5py

    if (
        isinstance(file.get(name, getlink=True), h5py.ExternalLink)
        or file[name].external
        or file[name].is_virtual
    ):
        raise InputError(f"its {name} is stored outside the file")
    array = file[name]
    if array.dtype.kind not in "fiu" or not array.size:
        raise InputError(f"its {name} contains no numbers")
    if array.chunks:
        chunk_count = math.prod(
            math.ceil(size / chunk_size) for size, chunk_size in zip(array.shape, array.chunks, strict=True)
        )
        is_complete = array.id.get_num_chunks() == chunk_count
    else:
        is_complete = array.id.get_storage_size() == array.nbytes
    if not is_complete:
        raise InputError(f"truncated: its {name} of {array.shape} was not written in full")
    check_compression_ratio(file.id.get_filesize(), array.nbytes)
    return array[()].astype(np.float32) * np.float32(array.attrs.get("scale", 1))


def read_hdf5_shapes(path: Path, num_classes: int) -> tuple[Tensor, Tensor]:
    """Returns (n, P, 3) float32 positions, or (n, P, 6) with normals, and (n,) int64 classes."""
    import h5py

    with add_error_context(path, OSError, KeyError, RuntimeError), h5py.File(path, "r") as file:
        data = _read_array(file, "data")
        labels = _read_array(file, "label").reshape(-1)
        arrays = [data, _read_array(file, "normal")] if "normal" in file else [data]
        if data.shape[2:] != (3,) or arrays[-1].shape != data.shape or len(labels) != len(data):
            raise InputError(
                f"expected data of (n, points, 3) and n labels, not {data.shape} and {len(labels)}"
            )
        points = np.concatenate(arrays, axis=2)
        if not (is_finite := np.isfinite(points).all((1, 2))).all():
            raise InputError(f"shape {is_finite.argmin()} has a NaN or infinite coordinate")
        if (unknown_labels := labels[~np.isin(labels, range(num_classes))]).size:
            raise InputError(f"label {unknown_labels[0]:g} is not one of the {num_classes} classes")
    return torch.from_numpy(points), torch.from_numpy(labels).long()
