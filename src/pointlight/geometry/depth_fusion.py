"""Fusion of depth images into a truncated signed distance field (TSDF), stored in sparse blocks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import psutil
import torch
from torch import Tensor

from pointlight.errors import InputError
from pointlight.structures import Camera

BLOCK_SIDE = 8
TRUNCATION_VOXELS = 4
_KEY_BITS = 21
_KEY_OFFSET = 1 << (_KEY_BITS - 1)
_BYTES_PER_BLOCK = 8 * BLOCK_SIDE**3
_BLOCKS_PER_BATCH = {"cpu": 256, "cuda": 32_768}  # The temporaries of a CPU batch stay in its cache.


@dataclass(frozen=True, eq=False)
class DepthImage:
    """What a camera sees.

    Attributes:
        depth: (H, W) z of the surface in the camera frame; 0 where the ray meets none.
        color: (3, H, W) in [0, 1].
    """

    camera: Camera
    depth: Tensor
    color: Tensor

    def compute_projection(self) -> tuple[Tensor, Tensor]:
        """Returns the (3, 3) matrix and (3, 1) translation from world points to homogeneous pixels."""
        camera = self.camera
        right, down, forward, _ = camera.world_to_camera
        rows = [camera.fx * right + camera.cx * forward, camera.fy * down + camera.cy * forward, forward]
        projection = torch.stack(rows)
        return projection[:, :3], projection[:, 3:]

    def measure_surface_distances(self, homogeneous_pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the flat index of (3, ...) `homogeneous_pixels`, and how far in z the surface lies beyond.

        That distance is infinity at a pixel without a surface, and minus infinity outside the view.
        """
        camera = self.camera
        z = homogeneous_pixels[2]
        x, y = homogeneous_pixels[:2] / z
        is_in_view = (z > 0) & (x >= 0) & (x < camera.width) & (y >= 0) & (y < camera.height)
        pixel_index = x.int().add_(y.int(), alpha=camera.width).mul_(is_in_view)
        depth = self.depth.where(self.depth > 0, math.inf).flatten().index_select(0, pixel_index.flatten())
        return pixel_index, depth.view_as(z).sub_(z).masked_fill_(~is_in_view, -math.inf)

    def unproject_pixels(self, max_depth: float) -> tuple[Tensor, Tensor]:
        """Returns the (N, 3) world rays, scaled to z = 1, and (N,) depths of the pixels up to `max_depth`."""
        camera = self.camera
        rows, columns = ((self.depth > 0) & (self.depth <= max_depth)).nonzero().unbind(1)
        x = (columns + 0.5 - camera.cx) / camera.fx
        y = (rows + 0.5 - camera.cy) / camera.fy
        return torch.stack([x, y], 1) @ camera.rotation[:2] + camera.rotation[2], self.depth[rows, columns]


def encode_blocks(blocks: Tensor) -> Tensor:
    """Packs (..., 3) int64 block coordinates into (...) keys that sort in lexicographic order."""
    x, y, z = (blocks + _KEY_OFFSET).unbind(-1)
    return (x << 2 * _KEY_BITS) | (y << _KEY_BITS) | z


def decode_blocks(keys: Tensor) -> Tensor:
    """The inverse of `encode_blocks`."""
    fields = torch.stack([keys >> 2 * _KEY_BITS, keys >> _KEY_BITS, keys], -1)
    return (fields & ((1 << _KEY_BITS) - 1)) - _KEY_OFFSET


def make_cube_grid(side: int, device: torch.device) -> Tensor:
    """Returns the (side ** 3, 3) integer coordinates of a cube, in lexicographic order."""
    steps = torch.arange(side, device=device)
    return torch.cartesian_prod(steps, steps, steps)


def find_surface_blocks(images: Iterable[DepthImage], voxel_size: float, max_depth: float) -> Tensor:
    """Returns the sorted keys of the blocks near the pixels of `images` that lie within `max_depth`."""
    keys = None
    for image in images:
        rays, depths = image.unproject_pixels(max_depth)
        offsets = depths.new_tensor([-1, 0, 1])[:, None] * TRUNCATION_VOXELS * voxel_size
        points = image.camera.position + rays * (depths + offsets)[..., None]
        blocks = (points / (BLOCK_SIDE * voxel_size)).floor().long()
        if (blocks.abs() >= _KEY_OFFSET - BLOCK_SIDE**2).any():
            raise InputError(f"voxel_size={voxel_size:g} is too small for the scene's coordinates")
        image_keys = encode_blocks(blocks).flatten().unique_consecutive()
        keys = (image_keys if keys is None else torch.cat([keys, image_keys])).unique()
    if keys is None or len(keys) == 0:
        raise InputError(f"no camera sees a surface within max_depth={max_depth:g}")
    return keys


class DistanceField:
    """The mean truncated distance to the surface in the blocks `keys`, positive in front of it.

    The voxel with integer coordinates `v` samples the point `v * voxel_size`.

    Attributes:
        distance_sums: (B, BLOCK_SIDE ** 3) sums over the images, in units of the truncation distance.
        image_counts: (B, BLOCK_SIDE ** 3) the number of images in each sum.
    """

    def __init__(self, keys: Tensor, voxel_size: float) -> None:
        device = keys.device
        total_bytes = torch.cuda.mem_get_info(device)[1] if keys.is_cuda else psutil.virtual_memory().total
        if (byte_count := len(keys) * _BYTES_PER_BLOCK) > total_bytes / 2:
            raise InputError(
                f"voxel_size={voxel_size:g} needs {byte_count / 2**30:.1f} GiB, over half of the memory of "
                f"{device}. Raise voxel_size or lower max_depth"
            )
        self.keys = keys
        self.voxel_size = voxel_size
        self.distance_sums = torch.zeros(len(keys), BLOCK_SIDE**3, device=device)
        self.image_counts = torch.zeros_like(self.distance_sums)
        self._block_centers = (decode_blocks(keys) * BLOCK_SIDE + (BLOCK_SIDE - 1) / 2) * voxel_size
        self._voxel_offsets = (make_cube_grid(BLOCK_SIDE, device) - (BLOCK_SIDE - 1) / 2) * voxel_size

    def integrate_image(self, image: DepthImage, max_depth: float) -> None:
        """Adds the voxels in front of the surface in `image`, and those just behind it, up to `max_depth`."""
        truncation = TRUNCATION_VOXELS * self.voxel_size
        visible_rows = self._find_visible_blocks(image.camera, max_depth + truncation)
        matrix, translation = image.compute_projection()
        projected_offsets = (matrix @ self._voxel_offsets.T)[:, None]
        for rows in visible_rows.split(_BLOCKS_PER_BATCH[self.keys.device.type]):
            projected_centers = matrix @ self._block_centers[rows].T + translation
            _, distances = image.measure_surface_distances(projected_centers[..., None] + projected_offsets)
            is_observed = distances > -truncation
            distances.div_(truncation).clamp_(-1, 1).mul_(is_observed)
            self.distance_sums.index_add_(0, rows, distances)
            self.image_counts.index_add_(0, rows, is_observed.float())

    def find_block_rows(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a (...) valid row for each of (..., 3) `blocks`, and whether that row stores the block."""
        keys = encode_blocks(blocks)
        rows = torch.searchsorted(self.keys, keys).clamp_max(len(self.keys) - 1)
        return rows, self.keys[rows] == keys

    def _find_visible_blocks(self, camera: Camera, max_depth: float) -> Tensor:
        """Returns the rows of the blocks whose bounding boxes in the camera frame meet the view frustum."""
        radius = math.sqrt(3) / 2 * BLOCK_SIDE * self.voxel_size
        x, y, z = ((self._block_centers - camera.position) @ camera.rotation.T).unbind(1)
        max_x = max(camera.cx, camera.width - camera.cx) / camera.fx * (z + radius)
        max_y = max(camera.cy, camera.height - camera.cy) / camera.fy * (z + radius)
        is_in_range = (z > -radius) & (z < max_depth + radius)
        return (is_in_range & (x.abs() < max_x + radius) & (y.abs() < max_y + radius)).nonzero()[:, 0]


def average_point_colors(points: Tensor, images: Iterable[DepthImage], tolerance: float) -> Tensor:
    """Returns the (N, 3) mean color of (N, 3) `points` in the `images` whose depth they match.

    An image's weight falls with the fourth power of the depth difference beyond `tolerance`, so a point that
    matches no image takes the color of the closest match.
    """
    color_sums = torch.zeros_like(points)
    weight_sums = torch.zeros_like(points[:, :1])
    for image in images:
        matrix, translation = image.compute_projection()
        pixel_index, distances = image.measure_surface_distances(matrix @ points.T + translation)
        weights = 1 / (1 + (distances[:, None] / tolerance) ** 4)
        color_sums += weights * image.color.flatten(1).T[pixel_index]
        weight_sums += weights
    return (color_sums / weight_sums).nan_to_num(0.5).clamp(0, 1)
