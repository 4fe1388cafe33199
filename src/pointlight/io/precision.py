"""The floating-point precision of coordinates that are parsed from text."""

import numpy as np

_MAX_FLOAT32_COORD = 1 << 14  # above it, the spacing of float32 values exceeds 0.001


def select_text_dtype(values: np.ndarray, declared_dtype: np.dtype) -> np.dtype:
    """Returns the dtype for text `values`: float64 for map coordinates, which a declared float32 rounds."""
    needs_float64 = declared_dtype.kind == "f" and (abs(values) > _MAX_FLOAT32_COORD).any()
    return np.dtype("f8") if needs_float64 else declared_dtype
