"""Adam in one pass over memory."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from cuda_ops.native import kernels
from cuda_ops.runtime.overhead import skip_unused_step_hooks

GradientSink = tuple[Tensor | None, Tensor | None, Tensor | None, float, float, float, float, float, bool]
"""The destination of one tensor's gradient in a kernel: the fields of `GradientSink` in adam.h."""


def make_store_sink(grad: Tensor | None) -> GradientSink:
    """Returns a sink that writes the gradient to `grad`, or discards it if `grad` is None."""
    return (grad, None, None, 0.0, 0.0, 0.0, 0.0, 0.0, False)


class Adam(torch.optim.Optimizer):
    """`torch.optim.Adam` without weight decay, for contiguous float32 tensors.

    Args:
        sparse: an element whose gradient is zero keeps its value and its moments, as in
            `torch.optim.SparseAdam`. That saves the memory traffic of the Gaussians outside a view.

    Attributes:
        deferred_backward: the last stage of a backward pass, set by `rasterize` with
            `Training(optimizer=self)`. The next `step` runs it in the same kernel as the update, so that
            those gradients are never written to global memory. It returns the parameters that it updated.
    """

    deferred_backward: Callable[[], Iterable[Tensor | None]] | None = None

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        sparse: bool = False,
    ) -> None:
        if lr < 0 or eps < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(
                f"Adam requires lr >= 0, eps >= 0 and betas in [0, 1), not {lr}, {eps} and {betas}"
            )
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "eps": eps, "sparse": sparse})

    def get_groups_by_parameter_id(self) -> dict[int, dict[str, Any]]:
        """Returns a mapping from each parameter's `id` to its parameter group."""
        return {id(parameter): group for group in self.param_groups for parameter in group["params"]}

    def prepare_update(self, parameter: Tensor, group: dict[str, Any]) -> GradientSink:
        """Increments the step count of `parameter`, and returns the sink that applies its update."""
        state = self.state[parameter]
        shape = parameter.shape
        grad = parameter.grad
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
        exp_avg = state["exp_avg"]
        exp_avg_sq = state["exp_avg_sq"]
        grad = None if grad is None else grad.contiguous()
        if not shape == exp_avg.shape == exp_avg_sq.shape or (grad is not None and grad.shape != shape):
            raise ValueError(
                f"the moments and the gradient must have the parameter's shape {tuple(shape)}, but "
                f"exp_avg has {tuple(exp_avg.shape)}, exp_avg_sq has {tuple(exp_avg_sq.shape)} "
                f"and the gradient has {None if grad is None else tuple(grad.shape)}"
            )
        step = state["step"] = int(state["step"]) + 1
        beta1, beta2 = group["betas"]
        step_size = group["lr"] / (1 - beta1**step)
        bias_correction = 1 / math.sqrt(1 - beta2**step)
        settings = (1 - beta1, 1 - beta2, group["eps"], group.get("sparse", False))
        return (grad, exp_avg, exp_avg_sq, step_size, bias_correction, *settings)

    @skip_unused_step_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        deferred_backward = self.deferred_backward
        self.deferred_backward = None
        updated_ids = set(map(id, deferred_backward())) if deferred_backward else ()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and id(parameter) not in updated_ids:
                    kernels.adam_step(parameter.numel(), parameter, *self.prepare_update(parameter, group))
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.deferred_backward = None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    return super().zero_grad(set_to_none)
