"""The Gaussians as trainable parameters."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cuda_ops import Splats, knn
from pointlight.errors import InputError
from pointlight.io.splats.extra_fields import check_extra_field_name
from pointlight.models.splatting.rendering import choose_training_near_plane
from pointlight.models.validation import check_opacity, check_positive
from pointlight.structures import Gaussians

PARAMETER_NAMES = ("means", "log_scales", "quats", "opacity_logits", "sh_dc", "sh_rest")


class GaussianModel(nn.Module):
    """Starts empty, and is resized by `initialize`, `assign` or `load_state_dict`.

    Args:
        extent: the scene's size. Every length in the recipe is a multiple of it.
        sh_degree: the maximum degree of the colors' spherical harmonics.
        antialiased: train and render with antialiasing.
        initial_opacity: the opacity that `initialize` sets.
        initial_scale: the scale that `initialize` sets, relative to the distance to the nearest points.
        near_plane: sets `near`, in scene units. None keeps that of loaded Gaussians, and for new ones is
            `choose_training_near_plane`'s.

    Attributes:
        initialization_settings: the arguments that only `initialize` reads. They have no effect on a model
            that is loaded from a state dict.
        statistics: (N, 3), accumulated since the Gaussians were last rebuilt: the sum of the screen-space
            gradient norms, the number of views, and the maximum radius in pixels.
        pixel_statistics: (N, 3) over the same views, or None unless a strategy tracks them: the sums of the
            absolute screen-space gradient's norm, of the blending weight, and of the weighted pixel map.
        active_degree: the degree of the spherical harmonics that training has reached.
    """

    initialization_settings: ClassVar[tuple[str, ...]] = ("initial_opacity", "initial_scale")

    means: nn.Parameter
    log_scales: nn.Parameter
    quats: nn.Parameter
    opacity_logits: nn.Parameter
    sh_dc: nn.Parameter
    sh_rest: nn.Parameter
    statistics: Tensor
    pixel_statistics: Tensor | None

    def __init__(
        self,
        *,
        extent: float,
        sh_degree: int = 3,
        antialiased: bool = False,
        initial_opacity: float = 0.1,
        initial_scale: float = 1.0,
        near_plane: float | None = None,
    ) -> None:
        super().__init__()
        if sh_degree not in range(4):
            raise InputError(f"sh_degree must be 0, 1, 2 or 3, not {sh_degree!r}")
        check_opacity(initial_opacity=initial_opacity)
        check_positive(initial_scale=initial_scale)
        if near_plane is not None:
            check_positive(near_plane=near_plane)
        self.extent = extent
        self.sh_degree = sh_degree
        self.antialiased = antialiased
        self.initial_opacity = initial_opacity
        self.initial_scale = initial_scale
        self.near_plane = near_plane
        self.active_degree = 0
        self._near = 0.0
        self._initial_values: dict[str, Tensor] = {}
        shapes = [(3,), (3,), (4,), (), (1, 3), ((sh_degree + 1) ** 2 - 1, 3)]
        for name, shape in zip(PARAMETER_NAMES, shapes, strict=True):
            self.register_parameter(name, nn.Parameter(torch.zeros(0, *shape)))
        self.register_buffer("statistics", torch.zeros(0, 3))
        self.register_buffer("pixel_statistics", None)
        self.register_load_state_dict_pre_hook(GaussianModel._resize_to_state_dict)

    @property
    def count(self) -> int:
        """The number of Gaussians."""
        return self.means.shape[0]

    @property
    def near(self) -> float:
        """The distance of the near plane. If `near_plane` is set, it replaces every assigned value."""
        return self._near

    @near.setter
    def near(self, distance: float) -> None:
        self._near = self.near_plane or distance

    @property
    def gaussian_parameter_names(self) -> tuple[str, ...]:
        """The names of the parameters with one row for each Gaussian, the registered ones included."""
        return (*PARAMETER_NAMES, *self._initial_values)

    def register_gaussian_parameter(self, name: str, initial_value: Tensor | float) -> None:
        """Adds the float32 parameter `name` of shape (N, *initial_value.shape).

        It is optimized at `task.rates.<name>`, follows its Gaussians through densification, and is stored in
        checkpoints and PLY files. Call this in a constructor, so that loading a checkpoint also does.

        Args:
            initial_value: the value of one Gaussian, which every Gaussian starts with.
        """
        check_extra_field_name(name)
        if hasattr(self, name):
            raise InputError(f"register_gaussian_parameter: the model already has an attribute {name!r}")
        value = torch.as_tensor(initial_value).detach().to("cpu", torch.float32, copy=True)
        if value.shape[:1] == (self.count,) or value.numel() == 0:
            raise InputError(
                f"register_gaussian_parameter: the initial_value of {name} must be the value of one "
                f"Gaussian, without a dimension for the count, but has shape {tuple(value.shape)}"
            )
        self._initial_values[name] = value
        self.register_parameter(name, nn.Parameter(self._repeat_initial_value(name)))

    def _repeat_initial_value(self, name: str) -> Tensor:
        value = self._initial_values[name].to(self.means.device)
        return value.expand(self.count, *value.shape).clone(memory_format=torch.contiguous_format)

    def initialize(self, points: Tensor, colors: Tensor, camera_positions: Tensor) -> None:
        """Creates an isotropic Gaussian at each of the (N, 3) `points`, for N >= 4.

        Its scale is `initial_scale` times the RMS distance to the three nearest points.
        """
        _, distances = knn(points, points.new_tensor([len(points)], dtype=torch.int64), 4)
        spacing = distances[:, 1:].square().mean(1, keepdim=True).sqrt().clamp_min(6e-5 * self.extent)
        gaussians = Gaussians.from_colors(
            means=points,
            scales=self.initial_scale * spacing.expand(-1, 3),
            colors=colors,
            opacities=torch.full_like(points[:, 0], self.initial_opacity),
        )
        self.assign(gaussians)
        self.active_degree = 0
        self.near = choose_training_near_plane(points, camera_positions.to(points))

    def assign(self, gaussians: Gaussians) -> None:
        """Copies `gaussians` into the model, with their harmonics truncated or padded to `sh_degree`.

        A registered parameter gets the extra field of its name, or its initial value if there is none.
        """
        for name, initial_value in self._initial_values.items():
            field = gaussians.extra_fields.get(name)
            if field is not None and field.shape[1:].numel() != initial_value.numel():
                raise InputError(
                    f"the Gaussians have {field.shape[1:].numel()} values of {name} each, but the model's "
                    f"parameter has {initial_value.numel()}"
                )
        sh = nn.functional.pad(gaussians.sh, (0, 0, 0, (self.sh_degree + 1) ** 2 - gaussians.sh.shape[1]))
        tensors = gaussians.get_tensors() | {"sh_dc": sh[:, :1], "sh_rest": sh[:, 1:]}
        for name in PARAMETER_NAMES:
            self.replace_parameter(name, tensors[name].detach().clone(memory_format=torch.contiguous_format))
        for name in self._initial_values:
            value = self._repeat_initial_value(name)
            if name in gaussians.extra_fields:
                value.copy_(gaussians.extra_fields[name].detach().reshape(value.shape))
            self.replace_parameter(name, value)
        self.active_degree = min(gaussians.sh_degree, self.sh_degree)

    def replace_parameter(self, name: str, value: Tensor) -> nn.Parameter:
        """Registers and returns `value` as the parameter `name`. Replacing `means` resets the statistics."""
        parameter = nn.Parameter(value, requires_grad=getattr(self, name).requires_grad)
        setattr(self, name, parameter)
        if name == "means":
            self.reset_statistics()
        return parameter

    def reset_statistics(self) -> None:
        self.statistics = torch.zeros_like(self.means)
        if self.pixel_statistics is not None:
            self.pixel_statistics = torch.zeros_like(self.means)

    def to_splats(self) -> Splats:
        """Returns the rasterizer's input, which references the parameters without copying them."""
        tensors = (self.means, self.log_scales, self.quats, self.opacity_logits, self.sh_dc, self.sh_rest)
        return Splats(*tensors, sh_degree=self.active_degree, raw=True, antialiased=self.antialiased)

    def to_gaussians(self) -> Gaussians:
        """Returns a detached copy of the Gaussians."""
        tensors = {name: getattr(self, name).detach().clone() for name in PARAMETER_NAMES[:4]}
        sh = torch.cat([self.sh_dc.detach(), self.sh_rest.detach()], 1)
        extra_fields = {name: getattr(self, name).detach().clone() for name in self._initial_values}
        return Gaussians(
            **tensors, sh=sh, antialiased=self.antialiased, extra_fields=extra_fields, near=self.near or None
        )

    def get_extra_state(self) -> dict[str, Any]:
        return {"active_degree": self.active_degree, "near": self.near}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.active_degree = state["active_degree"]
        self.near = state["near"]

    def _resize_to_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        count = len(state_dict.get(prefix + "means", self.means))
        if count != self.count:
            for name in PARAMETER_NAMES:
                parameter = getattr(self, name)
                self.replace_parameter(name, parameter.new_zeros(count, *parameter.shape[1:]))
            for name in self._initial_values:
                self.replace_parameter(name, self._repeat_initial_value(name))
        has_pixel_statistics = prefix + "pixel_statistics" in state_dict
        self.pixel_statistics = torch.zeros_like(self.statistics) if has_pixel_statistics else None
