"""The rasterizer's input and output types, and their validation."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from cuda_ops.runtime.precision import has_float64

MAX_GAUSSIANS = 2**28
MAX_IMAGE_SIDE = 2**15

Depth = Literal["z", "inverse", "expected", "median"] | None
DEPTH_MODES = (None, "z", "inverse", "expected", "median")


class Splats(NamedTuple):
    """N Gaussians. Pass `scales` and `rotations`, or `covariances`; and `sh`, or `colors`.

    Attributes:
        means: (N, 3).
        scales: (N, 3) standard deviations.
        rotations: (N, 4) unit quaternions w, x, y, z.
        opacities: (N,) or (N, 1).
        sh_dc: (N, 1, 3) the degree-0 coefficient, if separate from `sh` to have a different learning rate.
        sh: (N, K, 3) spherical harmonic coefficients of the color; at most 16, including `sh_dc`.
        covariances: (N, 6) xx, xy, xz, yy, yz, zz.
        colors: (N, C) for any C; they are blended without an activation.
        sh_degree: the highest degree to use; by default, all that are given.
        raw: scales are logarithms, opacities are logits, and rotations are unnormalized.
        scale_modifier: multiplies every standard deviation.
        antialiased: scales the opacity to compensate for the screen-space dilation.
        features: (N, F) further channels, blended in the same pass as the color and without an activation.
    """

    means: Tensor
    scales: Tensor | None = None
    rotations: Tensor | None = None
    opacities: Tensor | None = None
    sh_dc: Tensor | None = None
    sh: Tensor | None = None
    covariances: Tensor | None = None
    colors: Tensor | None = None
    sh_degree: int | None = None
    raw: bool = False
    scale_modifier: float = 1.0
    antialiased: bool = False
    features: Tensor | None = None

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self[:TENSOR_FIELD_COUNT]

    @property
    def sh_coefficient_count(self) -> int:
        return (self.sh_dc is not None) + (0 if self.sh is None else self.sh.shape[1])

    @property
    def degree(self) -> int:
        """The highest degree in use, or -1 with `colors`."""
        if self.colors is not None:
            return -1
        return math.isqrt(self.sh_coefficient_count) - 1 if self.sh_degree is None else self.sh_degree

    @property
    def channel_count(self) -> int:
        return 3 if self.colors is None else self.colors.shape[1]


TENSOR_FIELD_COUNT = Splats._fields.index("sh_degree")
"""`splats[:TENSOR_FIELD_COUNT]` are the tensor fields, apart from `features`."""
FUSED_ADAM_FIELD_COUNT = Splats._fields.index("covariances")
"""The backward kernel can apply an Adam step to `splats[:FUSED_ADAM_FIELD_COUNT]`."""


class Conventions(NamedTuple):
    """The constants in which other rasterizers differ, for `compat`. The defaults are the original paper's.

    Attributes:
        dilation: added to the screen-space variances, in squared pixels.
        extent: the radius of the bounding square, in standard deviations.
        min_coverage: the lower limit of the ratio of determinants by whose root antialiasing scales opacity.
        far: Gaussians whose center has z > far are culled.
        min_radius: if positive, Gaussians are culled whose alpha reaches 1 / 255 at most this many pixels
            from the center along both image axes.
        normalize_rotations: normalizes the quaternions even if the Gaussians are not `raw`.
        exact_clamp_gradient: where the Jacobian is clamped, its gradient holds x / z constant, not x.
        max_alpha: the upper limit of a Gaussian's alpha.
    """

    dilation: float = 0.3
    extent: float = 3.0
    min_coverage: float = 2.5e-5
    far: float = math.inf
    min_radius: float = 0.0
    normalize_rotations: bool = False
    exact_clamp_gradient: bool = False
    max_alpha: float = 0.99


class Viewpoint(NamedTuple):
    """A pinhole camera: x right, y down, z forward, pixel centers at +0.5.

    Attributes:
        world_to_camera: (4, 4) a rigid transform of column vectors. Differentiable.
        fx, fy, cx, cy: focal lengths and principal point, in pixels.
        near: Gaussians whose center has z <= near are culled. It is in scene units, so it has no default.
        world_to_clip: (4, 4) if given, it projects the centers. For `compat`; not differentiable.
        position: (3,) if given, the origin of the view directions. For `compat`; not differentiable.
        conventions: for `compat`.
        intrinsic_matrix: (3, 3) if given, it replaces fx, fy, cx and cy, without a copy to the host. For
            `compat`; not differentiable.
    """

    world_to_camera: Tensor
    fx: float
    fy: float
    cx: float
    cy: float
    near: float
    width: int
    height: int
    world_to_clip: Tensor | None = None
    position: Tensor | None = None
    conventions: Conventions = Conventions()
    intrinsic_matrix: Tensor | None = None


class Rendering(NamedTuple):
    """The result of `rasterize`. For a list of B views, every tensor has a leading dimension of size B.

    Attributes:
        color: (C, H, W) over the background, not clamped.
        alpha: (H, W).
        depth: (H, W) as the `depth` argument defines it; None unless requested.
        radii: (N,) int32 three standard deviations in pixels; 0 for a Gaussian outside the view.
        features: (F, H, W) the blended `Splats.features`, not divided by alpha; None without them.
        normals: (3, H, W) the blended normals in the camera frame, not normalized; None unless requested.
    """

    color: Tensor
    alpha: Tensor
    depth: Tensor | None
    radii: Tensor
    features: Tensor | None = None
    normals: Tensor | None = None


def check_shape(name: str, tensor: Tensor | None, *shapes: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape not in shapes:
        raise ValueError(f"{name} must have shape {shapes[0]}, not {tuple(tensor.shape)}")


def check_channels(name: str, tensor: Tensor | None, count: int) -> None:
    if tensor is not None and not (tensor.ndim == 2 and tensor.shape[0] == count and tensor.shape[1] > 0):
        raise ValueError(f"{name} must have shape ({count}, C) with C > 0, not {tuple(tensor.shape)}")


def check_splats(splats: Splats) -> None:
    count = splats.means.shape[0]
    if count > MAX_GAUSSIANS:
        raise ValueError(f"the rasterizer takes at most {MAX_GAUSSIANS:,} Gaussians, not {count:,}")
    if not (splats.scales is None) == (splats.rotations is None) != (splats.covariances is None):
        raise ValueError("pass either scales and rotations, or covariances")
    if splats.opacities is None:
        raise ValueError("opacities must not be None")
    if has_float64(*splats.tensors, splats.features):
        name = next(name for name, x in splats._asdict().items() if isinstance(x, Tensor) and has_float64(x))
        raise ValueError(
            f"the rasterizer computes in float32, but {name} is float64. Call .float(), after subtracting "
            "the center of a scene that is far from the origin."
        )
    check_shape("means", splats.means, (count, 3))
    check_shape("scales", splats.scales, (count, 3))
    check_shape("rotations", splats.rotations, (count, 4))
    check_shape("opacities", splats.opacities, (count,), (count, 1))
    check_shape("covariances", splats.covariances, (count, 6))
    if (splats.sh_coefficient_count == 0) == (splats.colors is None):
        raise ValueError("pass either spherical harmonics or colors")
    check_channels("colors", splats.colors, count)
    check_channels("features", splats.features, count)
    check_shape("sh_dc", splats.sh_dc, (count, 1, 3))
    check_shape(
        "sh", splats.sh, (count, min(splats.sh_coefficient_count, 16) - (splats.sh_dc is not None), 3)
    )
    if splats.colors is None and not 0 <= splats.degree < math.isqrt(splats.sh_coefficient_count):
        raise ValueError(
            f"sh_degree {splats.degree} is out of range for {splats.sh_coefficient_count} spherical harmonics"
        )


def check_view(view: Viewpoint) -> None:
    if not (0 < view.width <= MAX_IMAGE_SIDE and 0 < view.height <= MAX_IMAGE_SIDE):
        raise ValueError(
            f"width and height must be 1 to {MAX_IMAGE_SIDE} pixels, not {view.width} x {view.height}"
        )
    if not (view.fx > 0 and view.fy > 0 and view.near >= 0):
        raise ValueError(f"expected fx > 0, fy > 0 and near >= 0, not {view.fx}, {view.fy} and {view.near}")
    check_shape("world_to_camera", view.world_to_camera, (4, 4))
    check_shape("world_to_clip", view.world_to_clip, (4, 4))
    check_shape("position", view.position, (3,))
    check_shape("intrinsic_matrix", view.intrinsic_matrix, (3, 3))


def to_contiguous_float(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (tensor.dtype is torch.float32 and tensor.is_contiguous()):  # skips two dispatches
        return tensor
    return tensor.float().contiguous()


def prepare_splats(splats: Splats) -> Splats:
    """Validates `splats`, and returns them with contiguous float32 tensors."""
    check_splats(splats)
    tensors = map(to_contiguous_float, splats.tensors)
    return Splats._make((*tensors, *splats[TENSOR_FIELD_COUNT:-1], to_contiguous_float(splats.features)))


def prepare_view(view: Viewpoint) -> Viewpoint:
    """Validates `view`, and returns it with contiguous float32 tensors."""
    check_view(view)
    return Viewpoint._make(
        (
            to_contiguous_float(view.world_to_camera),
            *view[1:8],
            to_contiguous_float(view.world_to_clip),
            to_contiguous_float(view.position),
            view.conventions,
            to_contiguous_float(view.intrinsic_matrix),
        )
    )
