"""A camera with its image."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from pointlight.structures.camera import Camera


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class View:
    """One item of a `SceneDataModule`'s data loaders.

    Attributes:
        camera: a pinhole camera of the image's size.
        image: (3, H, W) uint8, or (4, H, W) with straight alpha, composited over the render's background.
        mask: (H, W) bool, False at pixels to ignore; None if all pixels are valid.
        index: the view's index in its split.
        name: the image's path within the scene, unique in its split.
        extra_maps: per-pixel tensors by name, each (H, W) or (C, H, W), such as `depth`, `normal` or `label`.
        time: when the image was taken, in the scene's unit; 0 in a scene without times.
    """

    camera: Camera
    image: Tensor
    mask: Tensor | None = None
    index: int = 0
    name: str = ""
    extra_maps: Mapping[str, Tensor] = field(default_factory=dict)
    time: float = 0.0

    @classmethod
    def from_camera(cls, camera: Camera, time: float = 0.0) -> Self:
        """Returns a view without a photograph: its image is black, and its index is -1."""
        pixel = torch.zeros((), dtype=torch.uint8, device=camera.world_to_camera.device)
        return cls(camera=camera, image=pixel.expand(3, camera.height, camera.width), index=-1, time=time)

    @property
    def nbytes(self) -> int:
        """The size of the image, the mask and the extra maps."""
        tensors = (self.image, self.mask, *self.extra_maps.values())
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def composite_over(self, background: Tensor) -> Tensor:
        """Returns the image composited over a (3,) `background`, as (3, H, W) float32 in [0, 1]."""
        image = self.image / 255
        return image if len(image) == 3 else torch.lerp(background[:, None, None], image[:3], image[3:])

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        view = self._map_pixel_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))
        return replace(view, camera=self.camera.to(device, non_blocking))

    def pin_memory(self) -> Self:
        return self._map_pixel_tensors(Tensor.pin_memory)

    def _map_pixel_tensors(self, function: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self,
            image=function(self.image),
            mask=None if self.mask is None else function(self.mask),
            extra_maps={name: function(values) for name, values in self.extra_maps.items()},
        )

    def __repr__(self) -> str:
        suffix = ", alpha" * (len(self.image) == 4) + ", mask" * (self.mask is not None)
        suffix += "".join(f", {name}" for name in self.extra_maps)
        return f"View({self.index}, {self.name!r} on {self.image.device}{suffix}, {self.camera})"
