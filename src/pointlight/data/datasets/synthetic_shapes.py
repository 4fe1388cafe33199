"""Procedural shapes, for the demo and tests."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from pointlight.data.clouds import Clouds, InMemoryShapes
from pointlight.data.module import PointDataModule
from pointlight.data.transforms.geometry import make_axis_rotations
from pointlight.geometry.coordinate_frames import normalize_coordinates
from pointlight.geometry.surface import sample_surface
from pointlight.seeding import seeded_generator
from pointlight.structures import InputSpec, PointCloud

_UNIT_CIRCLE = [(math.sin(math.pi * i / 12), -math.cos(math.pi * i / 12)) for i in range(25)]
# The arguments of `revolve_outline` for each solid. Outlines run from the bottom up.
SOLIDS: dict[str, tuple[list[tuple[float, float]], int]] = {
    "bowl": (_UNIT_CIRCLE[:7], 24),
    "box": ([(0, -0.7), (1, -0.7), (1, 0.7), (0, 0.7)], 4),
    "cone": ([(0, -1), (1, -1), (0, 1)], 24),
    "cylinder": ([(0, -1), (0.6, -1), (0.6, 1), (0, 1)], 24),
    "hourglass": ([(0, -1), (0.8, -1), (0.1, 0), (0.8, 1), (0, 1)], 24),
    "octahedron": ([(0, -1), (1, 0), (0, 1)], 4),
    "sphere": (_UNIT_CIRCLE[:13], 24),
    "torus": ([(1 + 0.3 * radius, 0.3 * height) for radius, height in _UNIT_CIRCLE], 24),
}


def make_solid(name: str) -> PointCloud:
    """Returns the mesh of `SOLIDS[name]`."""
    return revolve_outline(*SOLIDS[name])


def revolve_outline(outline: list[tuple[float, float]], segment_count: int) -> PointCloud:
    """Returns the mesh of a (radius, height) `outline` revolved about z in `segment_count` steps.

    Face normals point to the right of the outline's direction.
    """
    points = torch.tensor([(radius, 0.0, height) for radius, height in outline])
    coord = points @ make_axis_rotations(2, torch.linspace(0, 360, segment_count + 1)).mT
    indices = torch.arange(coord.numel() // 3).view(segment_count + 1, -1)
    quads = torch.stack([indices[:-1, :-1], indices[1:, :-1], indices[1:, 1:], indices[:-1, 1:]], dim=2)
    return PointCloud(coord=coord.view(-1, 3), faces=quads[..., [0, 1, 2, 0, 2, 3]].reshape(-1, 3))


class SyntheticShapesDataModule(PointDataModule):
    """Eight classes of solids, each randomly scaled and rotated. They do not depend on `seed`."""

    def __init__(
        self,
        *,
        train_size: int = 512,
        test_size: int = 128,
        num_points: int = 256,
        grid_size: float | None = 0.1,
        features: tuple[str, ...] = ("coord", "normal"),
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.split_sizes = {"train": train_size, "test": test_size}
        self.num_points = num_points
        self.classes = list(SOLIDS)
        self.spec = InputSpec(
            grid_size=grid_size, features=features, units="unit_ball", num_points=num_points
        )

    def load_split(self, split: str) -> Clouds:
        shape_count = self.split_sizes[split]
        generator = seeded_generator("shapes", split)
        category = torch.arange(shape_count) % len(SOLIDS)
        meshes = [make_solid(name) for name in SOLIDS]
        samples: list[Any] = [sample_surface(meshes[label], self.num_points, generator) for label in category]
        scale = torch.empty(shape_count, 1, 3).uniform_(0.8, 1.2, generator=generator)
        rotation = make_axis_rotations(2, 360 * torch.rand(shape_count, generator=generator)).mT
        coord = (torch.stack([sample.coord.float() for sample in samples]) * scale) @ rotation
        normal = F.normalize(torch.stack([sample.normal for sample in samples]) / scale, dim=2) @ rotation
        names = [f"{self.classes[label]}_{split}_{index:04d}" for index, label in enumerate(category)]
        return InMemoryShapes(names, normalize_coordinates(coord, self.spec), normal, category)
