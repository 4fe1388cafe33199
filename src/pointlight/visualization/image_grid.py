"""Arranges images in a grid, with titles and a legend."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from pointlight.io.palette import get_label_colors

# In pixels.
_PADDING = 4
_LINE_HEIGHT = 22
_FONT_SIZE = 14


def _draw_legend(label_names: dict[int, str], width: int, font: Any) -> Image.Image:
    """Returns an image of each label's color and name, wrapped to `width` pixels."""
    legend = Image.new("RGB", (width, _LINE_HEIGHT * len(label_names)), "white")
    draw = ImageDraw.Draw(legend)
    colors = get_label_colors(torch.tensor(list(label_names)))
    left = _PADDING
    top = 0
    for name, color in zip(label_names.values(), colors, strict=True):
        entry_width = round(font.getlength(name)) + 2 * _LINE_HEIGHT
        if left > _PADDING and left + entry_width > width:
            left = _PADDING
            top += _LINE_HEIGHT
        center_y = top + _LINE_HEIGHT / 2
        fill = tuple((color * 255).round().int().tolist())
        draw.circle((left + _LINE_HEIGHT / 2, center_y), _LINE_HEIGHT / 4, fill)
        draw.text((left + _LINE_HEIGHT, center_y), name, "black", font, "lm")
        left += entry_width
    return legend.crop((0, 0, width, top + _LINE_HEIGHT))


def make_image_grid(
    panels: list[np.ndarray], titles: Sequence[str], columns: int, label_names: dict[int, str]
) -> np.ndarray:
    """Returns one (H, W, 3) uint8 image of all `panels`.

    Args:
        panels: (H, W, 3) uint8 images, which may differ in size.
        titles: one above each panel, or empty.
        columns: the most panels in a row.
        label_names: the entries of a legend below the panels, or empty.
    """
    font = ImageFont.load_default(_FONT_SIZE)
    title_height = _LINE_HEIGHT if titles else 0
    cell_height = title_height + max(panel.shape[0] for panel in panels) + _PADDING
    cell_width = max(panel.shape[1] for panel in panels) + _PADDING
    columns = min(columns, len(panels))
    width = columns * cell_width - _PADDING
    height = math.ceil(len(panels) / columns) * cell_height - _PADDING
    legend = _draw_legend(label_names, width, font) if label_names else Image.new("RGB", (0, 0))
    grid = Image.new("RGB", (width, height + legend.height), "white")
    grid.paste(legend, (0, height))
    for index, panel in enumerate(panels):
        row, column = divmod(index, columns)
        left = column * cell_width
        top = row * cell_height
        grid.paste(Image.fromarray(panel), (left, top + title_height))
        if titles:
            title_center = (left + panel.shape[1] / 2, top + title_height / 2)
            ImageDraw.Draw(grid).text(title_center, str(titles[index]), "black", font, "mm")
    return np.array(grid)
