"""Procedural rooms, for tests."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from pointlight.data.datasets.synthetic_shapes import make_solid, revolve_outline
from pointlight.data.scans.labels import LabelMap
from pointlight.data.scans.module import ScanDataModule, ScanReaders
from pointlight.data.validation import reject_options
from pointlight.geometry.surface import sample_surface
from pointlight.seeding import seeded_generator
from pointlight.structures import PointCloud

CLASS_COLORS = {
    "floor": (0.5, 0.4, 0.3),
    "wall": (0.8, 0.8, 0.7),
    "box": (0.3, 0.4, 0.7),
    "sphere": (0.7, 0.3, 0.3),
}


def generate_room(name: str, point_count: int) -> PointCloud:
    """Returns a floor, four walls, a box and a sphere, seeded by `name`.

    The cloud has about `point_count` points, of which 5% are unlabeled.
    """
    generator = seeded_generator("room", name)
    radius, shift = 1.2 + 0.6 * torch.rand(2, generator=generator)
    objects = [  # Mesh, fraction of the points, scale and translation.
        (revolve_outline([(1, 0), (0, 0)], 4), 0.3, radius, (0, 0, 0)),
        (revolve_outline([(1, 0.6), (1, 0)], 4), 0.4, radius, (0, 0, 0)),
        (make_solid("box"), 0.15, 0.35, (shift / 3, 0, 0.3)),
        (make_solid("sphere"), 0.15, 0.3, (-shift / 3, 0, 0.3)),
    ]
    coords = []
    normals: list[Any] = []
    for mesh, fraction, scale, translation in objects:
        sample = sample_surface(mesh, int(point_count * fraction * radius / 1.5), generator)
        coords.append(sample.coord * scale + torch.tensor(translation))
        normals.append(sample.normal)
    label = torch.arange(len(objects)).repeat_interleave(torch.tensor(list(map(len, coords))))
    noise = torch.rand(len(label), 4, generator=generator)
    return PointCloud(
        coord=torch.cat(coords).float(),
        normal=torch.cat(normals),
        color=torch.tensor(list(CLASS_COLORS.values()))[label] + 0.4 * (noise[:, :3] - 0.5),
        label=label.where(noise[:, 3] > 0.05, -1),
        instance=label,
    )


class SyntheticRoomsDataModule(ScanDataModule):
    """Small rooms with four classes. They do not depend on `seed`."""

    labels = LabelMap.from_names(CLASS_COLORS)

    def __init__(
        self,
        *,
        train_size: int = 16,
        val_size: int = 4,
        test_size: int = 4,
        num_points: int = 2000,
        **options: Any,
    ) -> None:
        reject_options(options, ["root"], "the rooms of data=rooms are generated, not read")
        super().__init__(".", **{"test_split": "test", "grid_size": 0.1, **options})
        self.split_sizes = {"train": train_size, "val": val_size, "test": test_size}
        self.num_points = num_points

    def find_scans(self, split: str) -> ScanReaders:
        names = [f"{split}_{index:02d}" for index in range(self.split_sizes.get(split, 0))]
        return {name: partial(self._generate_scan, name) for name in names}

    def _generate_scan(self, name: str) -> PointCloud:
        room = generate_room(name, self.num_points)
        return room if self.instances else replace(room, instance=None)
