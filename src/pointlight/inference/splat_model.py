"""Trained Gaussians, from a checkpoint or from a plain file. This module does not import Lightning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cuda_ops import Rendering
from pointlight.structures import Camera, Gaussians
from pointlight.visualization.splat_rendering import make_render_function
from pointlight.visualization.up_axes import DEFAULT_GAUSSIANS_UP, make_up_vector

if TYPE_CHECKING:
    from pointlight.tasks.splatting import Splatting


@dataclass(frozen=True)
class SplatModel:
    """Gaussians, and the information that their source holds about the scene.

    Attributes:
        path: the file or directory that they were loaded from.
        cameras: for a plain file, those of an adjacent `cameras.json`.
        task: for a checkpoint, its task.
        data_config: for a checkpoint, the config of its DataModule.
        up: for a PLY that names its vertical axis, that (3,) unit vector.
    """

    path: Path
    gaussians: Gaussians
    cameras: list[Camera] = field(default_factory=list)
    task: "Splatting | None" = None
    data_config: dict[str, Any] | None = None
    up: Tensor | None = None

    def get_up_vector(self, axis: str | None) -> Tensor:
        """Returns the (3,) unit vector of the named `axis`. None selects the file's, or -y."""
        return (
            self.up if axis is None and self.up is not None else make_up_vector(axis or DEFAULT_GAUSSIANS_UP)
        )

    @property
    def near(self) -> float | None:
        """The distance of the run's near plane; None for a plain file."""
        return None if self.task is None else self.task.near

    def make_render_function(
        self, cameras: Sequence[Camera], background: Tensor, device: str
    ) -> Callable[..., Rendering]:
        """Returns the task's `render`, or for a plain file one with `choose_near_plane`'s for `cameras`."""
        if self.task is not None:
            return partial(self.task.to(device).render, background=background.to(device))
        return make_render_function(self.gaussians, cameras, background=background, near=None, device=device)

    def get_background(self, name: str | None) -> Tensor:
        """Returns the (3,) color `black` or `white`. None selects the run's, or black for a plain file."""
        if name is None and self.task is not None:
            return self.task.background
        return torch.full((3,), float(name == "white"))
