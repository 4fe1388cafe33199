"""Activation recomputation that a CUDA graph can capture, and that updates BatchNorm's statistics once.

`torch.utils.checkpoint` allocates host tensors, which `cuda_ops.replay` refuses, and repeats buffer updates.
"""

from typing import Any

import torch
from torch import Tensor, nn

from cuda_ops.runtime.autograd import refuse_second_derivative


class _RecomputedCall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, module: nn.Module, arguments: tuple, names: list[str], x: Tensor, *parameters: Tensor
    ) -> Tensor:
        device_type = x.device.type
        ctx.autocast = torch.autocast(
            device_type,
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
            cache_enabled=False,
        )
        ctx.call = module, arguments, names
        ctx.save_for_backward(x, *parameters)
        return module(x, *arguments)

    @staticmethod
    @refuse_second_derivative("call_with_recomputation")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        module, arguments, names = ctx.call
        needs_grads = ctx.needs_input_grad[3:]
        inputs = [
            tensor.detach().requires_grad_(needs_grad)
            for tensor, needs_grad in zip(ctx.saved_tensors, needs_grads, strict=True)
        ]
        state = dict(zip(names, inputs[1:], strict=True))
        state |= {name: buffer.clone() for name, buffer in module.named_buffers()}
        with torch.enable_grad(), ctx.autocast:
            out = torch.func.functional_call(module, state, (inputs[0], *arguments))
        grads = iter(torch.autograd.grad(out, [tensor for tensor in inputs if tensor.requires_grad], grad))
        return None, None, None, *(next(grads) if needs_grad else None for needs_grad in needs_grads)


def call_with_recomputation(module: nn.Module, x: Tensor, *arguments: Any) -> Tensor:
    """Returns `module(x, *arguments)`. Saves only `x`, and calls `module` again in the backward pass.

    `module` must draw no random numbers, and its result must not depend on a buffer that it updates. The
    second call updates copies of the buffers. `arguments` get no gradient.
    """
    parameters = dict(module.named_parameters())
    return _RecomputedCall.apply(module, arguments, list(parameters), x, *parameters.values())
