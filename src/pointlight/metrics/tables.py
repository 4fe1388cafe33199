"""Text tables of per-class metrics."""

import math
from collections.abc import Sequence

from tabulate import tabulate


def format_percentage(fraction: float) -> str:
    return "-" if math.isnan(fraction) else f"{100 * fraction:.1f}"


def format_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns a text table of left-aligned class names and right-aligned values, all printed as given."""
    alignment = ["left", *["right"] * (len(headers) - 1)]
    return tabulate(rows, headers, "plain", disable_numparse=True, colalign=alignment if rows else None)
