"""Adding and removing Gaussians during training."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from cuda_ops import encode_curve
from pointlight.errors import TrainingDiverged
from pointlight.models.splatting.model import GaussianModel
from pointlight.models.splatting.schedule import DEFAULT_MAX_STEPS

type PixelMapFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps the (3, H, W) rendered color and its target, float or uint8, to an (H, W) map."""


@dataclass
class Population:
    """The interface of a strategy to the model. It keeps the parameters and the optimizer state consistent.

    Attributes:
        grant: maps the requested number of new Gaussians to the number that may be added.
        white_background: whether the scene is trained on a white background.
        max_steps: the run's length.
        count_pixels: returns the mean number of pixels in a training image.
        request_pixel_statistics: passes `track_pixel_statistics` on to the task.
        initial_count: the number of Gaussians at the run's first step.
    """

    model: GaussianModel
    optimizer: Optimizer
    grant: Callable[[int], int] = lambda requested_count: requested_count
    white_background: bool = False
    max_steps: int = DEFAULT_MAX_STEPS
    count_pixels: Callable[[], int] = lambda: 1_000_000
    request_pixel_statistics: Callable[[PixelMapFunction | None], None] = lambda compute_map: None
    initial_count: int = 0

    def track_pixel_statistics(self, compute_map: PixelMapFunction | None = None) -> None:
        """Adds the next step's view to `model.pixel_statistics`, with the map that `compute_map` returns."""
        if self.model.pixel_statistics is None:
            self.model.pixel_statistics = torch.zeros_like(self.model.statistics)
        self.request_pixel_statistics(compute_map)

    def get_parameter_group(self, name: str) -> dict:
        """Returns the optimizer's group of the model parameter `name`."""
        return next(group for group in self.optimizer.param_groups if group["name"] == name)

    def forget(self, name: str) -> None:
        """Zeroes the optimizer moments of the model parameter `name`."""
        for moment in self._get_moments(getattr(self.model, name)).values():
            moment.zero_()

    def limit_opacity(self, max_opacity: float) -> None:
        """Lowers every opacity to at most `max_opacity`, and zeroes its moments."""
        self.model.opacity_logits.data.clamp_(max=math.log(max_opacity / (1 - max_opacity)))
        self.forget("opacity_logits")

    @torch.no_grad()
    def rebuild(self, rows: Tensor, fresh: Tensor, **values: Tensor) -> None:
        """Replaces the Gaussians by copies of `rows`, and resets the model's statistics.

        The result is sorted along a Z-order curve, for memory locality of the Gaussians in one view.

        Args:
            rows: (M,) the index of each new Gaussian's parent.
            fresh: (M,) bool, True where the optimizer moments are reset to zero.
            values: (M, ...) parameter values by name, which replace the parents' values.
        """
        if unknown_names := values.keys() - self.model.gaussian_parameter_names:
            raise ValueError(f"rebuild: {min(unknown_names)} is not a per-Gaussian parameter of the model")
        if len(rows) == 0:
            raise TrainingDiverged("every Gaussian has been pruned; check that the poses fit the images")
        order = self._compute_spatial_order(values["means"] if "means" in values else self.model.means[rows])
        rows = rows[order]
        reset_rows = fresh[order].nonzero()[:, 0]
        for name in self.model.gaussian_parameter_names:
            old_parameter = getattr(self.model, name)
            new_parameter = self.model.replace_parameter(
                name, values[name][order] if name in values else old_parameter.index_select(0, rows)
            )
            self.get_parameter_group(name)["params"] = [new_parameter]
            state = self.optimizer.state.pop(old_parameter, {})
            self.optimizer.state[new_parameter] = state
            del old_parameter  # limits peak memory to one duplicated tensor
            for key in list(self._get_moments(new_parameter)):
                state[key] = state[key].index_select(0, rows).index_fill_(0, reset_rows, 0)

    def _get_moments(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.optimizer.state[parameter]
        return {key: value for key, value in state.items() if torch.is_tensor(value) and value.ndim}

    def _compute_spatial_order(self, means: Tensor) -> Tensor:
        center = means[:: 1 + len(means) // 1024].nanmedian(0).values
        unit_coord = ((means - center) / self.model.extent).atan().nan_to_num() / torch.pi + 0.5
        return encode_curve((unit_coord * 4095).int(), 12, "z").argsort(stable=True)
