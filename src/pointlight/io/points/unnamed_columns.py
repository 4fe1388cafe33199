"""Names the columns of a table without a header, where their values allow only one reading."""

from collections.abc import Sequence

import numpy as np

from pointlight.errors import InputError
from pointlight.io.points.columns import COLUMNS_HINT, Columns, is_integral, sample_norms

MAX_LABEL_COUNT = 64  # An integer column with more distinct values is not taken for labels.
MAX_RING_INDEX = 127


def _may_be_labels(values: np.ndarray) -> bool:
    return is_integral(values) and len(np.unique(values)) <= min(MAX_LABEL_COUNT, len(values) / 2)


def _may_be_ids(table: np.ndarray) -> bool:
    """Returns whether the first column may number or label the points, instead of being x."""
    first = table[:, 0]
    if len(table) < 3 or not is_integral(first) or first.min() == first.max():
        return False
    return bool((first[1:] > first[:-1]).all()) or not (is_integral(table[:, 1]) or is_integral(table[:, 2]))


def _classify_triple(values: np.ndarray) -> str | None:
    """Returns `normal` or `color` for three columns, or None if they fit neither."""
    sampled_norms = sample_norms(values)
    if (abs(sampled_norms - 1) < 0.02).sum() > 0.9 * (sampled_norms > 0).sum():
        return "normal"
    minima = values.min(0)
    maxima = values.max(0).astype(np.float64)
    if minima.min() < 0 or (maxima.max() > 1 and not (maxima.max() <= 65535 and is_integral(values))):
        return None
    # A label or a return number has a far smaller range than the color channel beside it.
    return None if ((maxima > minima) & (8 * maxima < maxima.max())).any() else "color"


def _name_triples(table: np.ndarray) -> Columns | None:
    """Returns colors, normals or both, if that is what all columns of `table` are."""
    if table.shape[1] not in (3, 6):
        return None
    triples = {_classify_triple(triple) or "": triple for triple in np.hsplit(table, table.shape[1] // 3)}
    return triples if "" not in triples and 3 * len(triples) == table.shape[1] else None


def _name_extra_columns(extra: np.ndarray) -> Columns | None:
    """Names the columns after x, y and z. Returns None if they have no reading, or several."""
    width = extra.shape[1]
    first = extra[:, 0]
    last = extra[:, -1]
    if width % 3 == 0:
        return _name_triples(extra)
    is_first_intensity = first.min() == first.max() or not _may_be_labels(first)
    if width <= 2:
        is_ring = is_integral(last) and last.min() >= 0 and last.max() <= MAX_RING_INDEX
        return {"intensity": first} if is_first_intensity and (width == 1 or is_ring) else None
    layouts = {
        index: triples
        for index in range(0, width, 3)
        if (triples := _name_triples(np.delete(extra, index, axis=1)))
    }
    # Labels have far fewer distinct values than a color channel or a normal's component.
    if (
        width - 1 in layouts
        and _may_be_labels(last)
        and (len(layouts) == 1 or 2 * len(np.unique(last)) < len(np.unique(extra[:, -2])))
    ):
        return {**layouts[width - 1], "label": last}
    if list(layouts) == [width - 1] and not is_integral(last):
        return {**layouts[width - 1], "intensity": last}
    if list(layouts) == [0] and is_first_intensity:
        return {**layouts[0], "intensity": first}
    return None


def check_column_count(names: Sequence[str], width: int) -> None:
    if len(names) != width:
        raise InputError(f"columns names {len(names)} columns ({', '.join(names)}), but a row has {width}")


def name_columns(table: np.ndarray, names: Sequence[str] | None = None) -> Columns:
    """Returns the columns of `table` by `names` or, without those, by what their values can be."""
    if table.ndim != 2 or table.shape[1] < 3 or table.dtype.kind not in "fiu":
        raise InputError(f"expected a table with x, y and z in each row, not {table.dtype} {table.shape}")
    if names is not None:
        check_column_count(names, table.shape[1])
        return dict(zip(names, table.T, strict=True))
    coord = {"coord": table[:, :3]}
    if not table[:, 3:].size:
        return coord
    if _may_be_ids(table):
        raise InputError(f"the first column is a row index, an id or a label, or else x; {COLUMNS_HINT}")
    if (extra_columns := _name_extra_columns(table[:, 3:])) is None:
        raise InputError(f"cannot identify the {table.shape[1] - 3} columns after x, y and z; {COLUMNS_HINT}")
    return coord | extra_columns
