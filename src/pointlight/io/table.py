"""CSV output."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pointlight.io.atomic import atomic_path

_FORMULA_PATTERN = re.compile(r"(?!-\d[\d.]*(e[+-]?\d+)?$)[-=+@\t\r]")


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    """Writes `rows`, prefixing a quote to text that a spreadsheet would evaluate as a formula."""
    with atomic_path(path) as temporary_path, temporary_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [f"'{cell}" if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) else cell for cell in row]
            for row in rows
        )
