"""The guard of backward passes that autograd cannot differentiate."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def refuse_second_derivative[F: Callable[..., Any]](op_name: str) -> Callable[[F], F]:
    """Decorates a `Function.backward`, so that it raises a RuntimeError under `create_graph=True`.

    `once_differentiable` defers its error to a graph node that is not connected to the operator's inputs.
    The second derivative is then dropped silently if the incoming gradient does not require grad, or if
    `torch.autograd.grad` prunes that node.
    """

    def decorate_backward(backward: F) -> Any:
        @wraps(backward)
        def run_backward(ctx: Any, *grads: Any) -> Any:
            if torch.is_grad_enabled():  # the engine sets grad mode to `create_graph`
                raise RuntimeError(
                    f"{op_name} has no second derivative, so its backward pass needs create_graph=False"
                )
            return backward(ctx, *grads)

        return run_backward

    return decorate_backward
