"""The HTML of the legends and color bars in the side panel."""

import html
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from pointlight.io.palette import get_label_colors
from pointlight.visualization.colormaps import TURBO, apply_colormap

_MAX_LEGEND_ROWS = 40


def format_label_legend(labels_by_name: Mapping[str, int], label_counts: Mapping[int, int]) -> str:
    rows = []
    for name, label in list(labels_by_name.items())[:_MAX_LEGEND_ROWS]:
        (color,) = _format_colors(get_label_colors(torch.tensor([label])))
        rows.append(
            f'<span style="color: {color}">&#9632;</span> {html.escape(name)}: {label_counts[label]:,}'
        )
    if len(label_counts) > len(rows):
        rows.append(f"and {len(label_counts) - len(rows):,} more")
    return "<br>".join(rows)


def format_color_bar(name: str, first_value: float, last_value: float) -> str:
    """Returns a bar from blue at `first_value` to red at `last_value`."""
    gradient = ", ".join(_format_colors(apply_colormap(torch.linspace(0, 1, 12), 0, 1, TURBO)))
    cells = "".join(
        f"<span>{text}</span>" for text in (f"{first_value:.4g}", html.escape(name), f"{last_value:.4g}")
    )
    return (
        f'<div role="img" aria-label="color bar" style="height: 12px; background: linear-gradient(90deg, '
        f'{gradient})"></div><div style="display: flex; justify-content: space-between">{cells}</div>'
    )


def _format_colors(colors: Tensor) -> Iterable[str]:
    return [f"#{bytes(color).hex()}" for color in (255 * colors).round().int().tolist()]
