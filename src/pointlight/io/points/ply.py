"""Point clouds and meshes in PLY."""

from pathlib import Path

import numpy as np

from pointlight.io.ply import read_ply
from pointlight.io.points.columns import COLOR_NAMES, columns_to_cloud, triangulate_polygons
from pointlight.io.points.options import ReadOptions
from pointlight.structures import PointCloud

# `predict` colors its PLY by class, and stores the colors of its input in these properties.
SOURCE_COLOR_NAMES = tuple(f"scalar_source_{name}" for name in COLOR_NAMES)


def read_ply_points(path: Path, options: ReadOptions) -> PointCloud:
    ply = read_ply(path)
    vertex = ply["vertex"]
    face_lists = ply["face"].lists if "face" in ply.elements else {}
    polygons = face_lists.get("vertex_indices") or face_lists.get("vertex_index")
    faces = triangulate_polygons(*polygons) if polygons else None
    columns = {name: vertex.rows[name] for name in vertex.names}
    if options.use_source_color and set(SOURCE_COLOR_NAMES) <= set(columns):
        columns = {name: values for name, values in columns.items() if name not in COLOR_NAMES}
        color = np.stack([columns[name] for name in SOURCE_COLOR_NAMES], axis=1).astype(np.uint8)
        if color.any():
            columns["color"] = color
    columns = {name: values for name, values in columns.items() if name not in SOURCE_COLOR_NAMES}
    return columns_to_cloud(columns, faces, options, drop_holes=True)
