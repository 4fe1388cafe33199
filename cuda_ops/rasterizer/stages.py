"""Launches the rasterizer's kernels in order, and allocates their buffers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from cuda_ops.adam import GradientSink, make_store_sink
from cuda_ops.rasterizer.inputs import FUSED_ADAM_FIELD_COUNT, Depth, Splats, Viewpoint, to_contiguous_float
from cuda_ops.runtime.streams import get_side_stream

BLENDED_DEPTHS = {None: 0, "z": 1, "inverse": 2, "expected": 1, "median": 0}  # DepthMode in project.hd.cpp
PASS_WIDTHS = (4, 8, 12, 20)  # the channel counts of the blending kernels, as in blend.hd.cpp
TILE_SIZE = 16  # as in ellipse.h
PATCHES_PER_TILE = 4  # as in ellipse.h
MAX_ENTRIES = 2**31 - 1024
# A GPU processes about this many tiles concurrently. A tile with more than entry_count /
# CONCURRENT_TILE_COUNT entries, and more than MIN_LONG_LIST_SIZE, is split across more warps.
CONCURRENT_TILE_COUNT = 1024
MIN_LONG_LIST_SIZE = 256
# Color evaluation is memory-bound and sorting is not, so in a large scene they run concurrently. Color
# evaluation gets SIDE_WARPS_PER_SM warps on each multiprocessor.
SIDE_STREAM_MIN_GAUSSIANS = 1_000_000
SIDE_WARPS_PER_SM = 8


class BlendState(NamedTuple):
    """The buffers that the backward pass reads: the arrays of `BlendParams` in blend.h."""

    ellipses: Tensor
    features: Tensor
    background: Tensor | None
    starts: Tensor
    transmittance: Tensor | None
    hits: Tensor | None
    hit_counts: Tensor | None
    pixel_hit_counts: Tensor | None
    schedule: Tensor


class BlendGradients(NamedTuple):
    """The result of the backward pass of blending.

    Attributes:
        ellipses: (N, 8) `EllipseGradient` in ellipse.h.
        features: (N, feature_width).
        pixel_sums: (N, 4) `PixelSums` in blend.h, if requested.
    """

    ellipses: Tensor
    features: Tensor
    pixel_sums: Tensor | None = None


class ProjectedGaussians(NamedTuple):
    """The Gaussians in an image. The rows of those whose alpha reaches 1 / 255 nowhere in it are zeros.

    Attributes:
        centers: (N, 2) in pixels, with pixel centers at +0.5.
        depths: (N,) z.
        conics: (N, 3) xx, xy and yy of the inverse of the dilated covariance.
        opacities: (N,) activated, and scaled for antialiasing.
        half_extents: (N, 2) int32 of the region in which alpha is at least 1 / 255, in pixels along x and y.
    """

    centers: Tensor
    depths: Tensor
    conics: Tensor
    opacities: Tensor
    half_extents: Tensor


@cache
def compute_feature_width(channel_count: int) -> int:
    """Returns the floats in a row of `channel_count` features, padded to the width of its last pass."""
    last_count = (channel_count - 1) % PASS_WIDTHS[-1] + 1
    return channel_count - last_count + next(width for width in PASS_WIDTHS if width >= last_count)


def compute_background_gradient(state: BlendState, grad_planes: Tensor | None) -> Tensor | None:
    if grad_planes is None or state.transmittance is None:
        return None
    return (grad_planes * state.transmittance).sum((1, 2))


class RasterizerPipeline:
    """The kernel launches for one image. All tensors must be contiguous float32 with validated shapes.

    Attributes:
        plane_counts: the numbers of blended channels for the color, depth, normals and features, in order.
        median_ids: (H, W) int32 the row of each pixel's median Gaussian, or -1. Set by `forward` if `depth`
            is "median".
    """

    median_ids: Tensor

    def __init__(
        self, splats: Splats, view: Viewpoint, depth: Depth, kernels: Any, normals: bool = False
    ) -> None:
        self.splats = splats
        self.view = view
        self.depth = depth
        self.kernels = kernels
        self.gaussian_count = splats.means.shape[0]
        self.device = splats.means.device
        color_count = splats.channel_count
        depth_count = int(BLENDED_DEPTHS[depth] > 0)
        feature_count = 0 if splats.features is None else splats.features.shape[1]
        self.plane_counts = (color_count, depth_count, 3 * normals, feature_count)
        self.channel_count = sum(self.plane_counts)
        self.feature_width = compute_feature_width(self.channel_count)
        self.tile_count = -(-view.width // TILE_SIZE) * -(-view.height // TILE_SIZE)
        self.image_size = (view.width, view.height)
        *projection_conventions, max_alpha = view.conventions
        self.blend_arguments = (*self.image_size, self.channel_count, self.feature_width, max_alpha)
        self.scene_arguments = (
            self.gaussian_count,
            *(*splats[:FUSED_ADAM_FIELD_COUNT], splats.covariances, splats.raw, splats.antialiased),
            *(splats.scale_modifier, 0 if splats.sh is None else 3 * splats.sh.shape[1], splats.degree),
            *(view.world_to_camera, view.world_to_clip, view.position, view.intrinsic_matrix),
            *(*view[1:8], *projection_conventions),
            *(BLENDED_DEPTHS[depth], color_count, color_count + depth_count if normals else -1),
            *(self.channel_count, self.feature_width),
        )

    def forward(
        self, background: Tensor | None, record: bool, front_pixel_counts: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, BlendState]:
        """Returns the (channel_count, H, W) planes, alpha, the radii and the blend state.

        The state includes the hits for the backward pass only if `record` is set. If `depth` is "median",
        the (N,) int32 `front_pixel_counts` accumulates the pixels in which a Gaussian precedes the median.
        """
        kernels = self.kernels
        gaussian_count = self.gaussian_count
        image_shape = (self.view.height, self.view.width)
        ellipses = self._allocate_floats(gaussian_count, 8)
        features = self._allocate_features()
        radii = self._allocate_ints(gaussian_count)
        lists = self._allocate_ints(5 * gaussian_count + 2 * self.tile_count + 3)  # as in lists.h

        # Buffers whose size is independent of the entry count are allocated first, because `splat_project`
        # synchronizes to read that count.
        starts = self._allocate_ints(self.tile_count + 1)
        schedule = self._allocate_ints(PATCHES_PER_TILE * self.tile_count)
        planes = self._allocate_floats(self.channel_count, *image_shape)
        alpha = self._allocate_floats(*image_shape)
        transmittance = hit_counts = pixel_hit_counts = None
        if record:
            transmittance = self._allocate_floats(*image_shape)
            pixel_hit_counts = self._allocate_ints(*image_shape)
            hit_counts = torch.empty_like(schedule)
        with self._use_side_stream() as side_arguments:
            entry_count = kernels.splat_project(
                *self.scene_arguments, features, radii, ellipses, lists, starts, *side_arguments
            )
            entries, scratch = self._build_tile_lists(lists, radii, ellipses, starts, entry_count)
        hits = scratch if record else None
        state = BlendState(
            ellipses,
            features,
            background,
            starts,
            transmittance,
            hits,
            hit_counts,
            pixel_hit_counts,
            schedule,
        )
        long_list_threshold = max(entry_count // CONCURRENT_TILE_COUNT, MIN_LONG_LIST_SIZE)
        kernels.splat_blend(*self.blend_arguments, *state, entries, planes, alpha, long_list_threshold)
        if self.depth == "median":
            self.median_ids = self._allocate_ints(*image_shape)
            kernels.splat_find_medians(
                *self.image_size, ellipses, starts, entries, self.median_ids, front_pixel_counts
            )
        return planes, alpha, radii, state

    @contextmanager
    def _use_side_stream(self) -> Iterator[tuple[int, int]]:
        """Yields the stream and warp count for concurrent color evaluation, or (0, 0) to disable it."""
        if self.device.type != "cuda" or self.gaussian_count < SIDE_STREAM_MIN_GAUSSIANS:
            yield 0, 0
            return
        stream = get_side_stream(self.device)
        sm_count = torch.cuda.get_device_properties(self.device).multi_processor_count
        try:
            yield stream.cuda_stream, SIDE_WARPS_PER_SM * sm_count
        finally:
            torch.cuda.current_stream(self.device).wait_stream(stream)

    def _build_tile_lists(
        self, lists: Tensor, radii: Tensor, ellipses: Tensor, starts: Tensor, entry_count: int
    ) -> tuple[Tensor, Tensor]:
        """Returns the sorted entries and the sort's scratch buffer, which is large enough for the hits."""
        if entry_count > MAX_ENTRIES:
            raise ValueError(
                f"the Gaussians cover {entry_count:,} tiles in total, but the limit is {MAX_ENTRIES:,}. "
                "Use a smaller image, or fewer or smaller Gaussians."
            )
        entries = self._allocate_ints(entry_count)
        # An empty tensor would be passed as a null pointer, which disables the recording of hits.
        scratch = self._allocate_ints(
            max(self.kernels.splat_get_scratch_size(radii, entry_count), PATCHES_PER_TILE * entry_count, 1)
        )
        self.kernels.splat_build_tile_lists(
            lists,
            self.gaussian_count,
            *self.image_size,
            radii,
            ellipses,
            starts,
            entry_count,
            scratch,
            entries,
        )
        return entries, scratch

    def pad_background(self, background: Tensor | None) -> Tensor | None:
        """Returns the contiguous float32 background of all planes, given that of the color."""
        background = to_contiguous_float(background)
        padding = self.channel_count - self.plane_counts[0]
        return background if background is None or padding == 0 else pad(background, (0, padding))

    def describe_ellipses(
        self, ellipses: Tensor, radii: Tensor, leading_shape: Sequence[int] = ()
    ) -> ProjectedGaussians:
        """`leading_shape` holds dimensions of size 1, which every result starts with."""
        count = self.gaussian_count
        floats = [self._allocate_floats(*leading_shape, count, *shape) for shape in ((2,), (), (3,), ())]
        result = ProjectedGaussians._make((*floats, self._allocate_ints(*leading_shape, count, 2)))
        self.kernels.splat_describe_ellipses(count, *self.image_size, ellipses, radii, *result)
        return result

    def blend_backward(
        self,
        state: BlendState,
        grad_planes: Tensor | None,
        grad_alpha: Tensor | None,
        with_pixel_sums: bool = False,
        pixel_map: Tensor | None = None,
    ) -> BlendGradients:
        count = self.gaussian_count
        features_end = count * (8 + self.feature_width)
        buffer = self._allocate_floats(features_end + 4 * count * with_pixel_sums).zero_()
        gradients = BlendGradients(
            buffer.as_strided((count, 8), (8, 1)),
            buffer.as_strided((count, self.feature_width), (self.feature_width, 1), 8 * count),
            buffer.as_strided((count, 4), (4, 1), features_end) if with_pixel_sums else None,
        )
        image_grads = (to_contiguous_float(grad_planes), to_contiguous_float(grad_alpha))
        self.kernels.splat_blend_backward(*self.blend_arguments, *state, *image_grads, *gradients, pixel_map)
        return gradients

    def project_backward(
        self,
        features: Tensor,
        radii: Tensor,
        gradients: BlendGradients,
        statistics: Tensor | None,
        sinks: list[GradientSink],
        grad_covariances: Tensor | None = None,
        grad_views: Tensor | None = None,
    ) -> None:
        """Passes the gradients of `splats[:FUSED_ADAM_FIELD_COUNT]` to `sinks`."""
        self.kernels.splat_project_backward(
            *self.scene_arguments,
            *(features, radii, gradients.ellipses, gradients.features),
            *(grad_covariances, grad_views, statistics),
            *chain.from_iterable(sinks),
        )

    def compute_geometry_gradients(
        self,
        features: Tensor,
        radii: Tensor,
        gradients: BlendGradients,
        statistics: Tensor | None,
        needs_grad: Sequence[bool],
        needs_view: bool,
    ) -> tuple[list[Tensor | None], Tensor | None]:
        """Returns the gradients of the splats' fields up to `covariances`, and that of the pose."""
        grads = [
            torch.empty_like(tensor) if is_needed else None
            for tensor, is_needed in zip(self.splats.tensors, needs_grad, strict=False)
        ]
        grad_views = self._allocate_floats(self.gaussian_count, 3, 4) if needs_view else None
        sinks = [make_store_sink(grad) for grad in grads[:FUSED_ADAM_FIELD_COUNT]]
        self.project_backward(
            features, radii, gradients, statistics, sinks, grads[FUSED_ADAM_FIELD_COUNT], grad_views
        )
        return grads, None if grad_views is None else pad(grad_views.sum(0), (0, 0, 0, 1))

    def get_color_columns(self, rows: Tensor) -> Tensor:
        return rows[:, : self.plane_counts[0]]

    def get_feature_columns(self, rows: Tensor) -> Tensor:
        """Returns the columns of `Splats.features` in the (N, feature_width) `rows`."""
        return rows[:, self.channel_count - self.plane_counts[-1] : self.channel_count]

    def _allocate_features(self) -> Tensor:
        """Returns the rows of blended channels, with those filled in that the kernels do not compute."""
        rows = self._allocate_floats(self.gaussian_count, self.feature_width)
        if self.splats.colors is not None or self.feature_width > 4:
            rows.zero_()  # the padding must be finite
        if self.splats.colors is not None:
            self.get_color_columns(rows).copy_(self.splats.colors)
        if self.splats.features is not None:
            self.get_feature_columns(rows).copy_(self.splats.features)
        return rows

    def _allocate_floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _allocate_ints(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self.device)
