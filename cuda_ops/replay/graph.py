"""One network's forward and backward pass, captured as CUDA graphs at one capacity."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from cuda_ops.replay.checks import PaddingCheckMode, UnreplayableError, get_host_rng_state
from cuda_ops.replay.copies import TensorCloner
from cuda_ops.replay.padding import AnyPlan, PaddedPlan, Sizes
from cuda_ops.runtime.autograd import refuse_second_derivative
from cuda_ops.runtime.row_limits import limit_rows


def call_method(network: nn.Module, method: str, x: Tensor, plan: AnyPlan) -> Tensor:
    return getattr(network, method)(x) if plan is None else getattr(network, method)(x, plan)


class _FeaturesModule(nn.Module):
    """Exposes a method of `network` as `forward`, the method that `functional_call` calls."""

    def __init__(self, network: Any, method: str) -> None:
        super().__init__()
        self.network = network
        self.method = method

    def forward(self, x: Tensor, plan: AnyPlan) -> Tensor:
        return call_method(self.network, self.method, x, plan)


def _get_rows(tensor: Tensor, row_count: int) -> Tensor:
    return tensor if tensor.shape[0] == row_count else tensor[:row_count]


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """Makes a stream current on which a graph can be captured, and pauses the garbage collector."""
    was_gc_enabled = gc.isenabled()
    torch.cuda.synchronize(device)
    gc.disable()  # freeing another graph would break the capture
    try:
        with torch.cuda.stream(_get_capture_stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)
        if was_gc_enabled:
            gc.enable()


class Graph:
    """Padded inputs for a network and, after `capture`, the graphs that read them."""

    def __init__(
        self,
        network: nn.Module,
        x: Tensor,
        plan: AnyPlan,
        capacity: Sizes,
        method: str = "features",
    ) -> None:
        self._method = method
        self.capacity = capacity
        self._padded_plan = PaddedPlan(plan, capacity, x.device)
        self._x = x.new_zeros(len(x) if plan is None else capacity.rows[0], *x.shape[1:])
        self._needs_input_grad = x.requires_grad and torch.is_grad_enabled()
        named_parameters = (
            _FeaturesModule(network, method).named_parameters() if torch.is_grad_enabled() else ()
        )
        self._parameters = {
            name: parameter for name, parameter in named_parameters if parameter.requires_grad
        }
        self._pending_context_ref: Callable[[], Any] = lambda: None
        self._parameter_link: Tensor | None = None

    def load_batch(self, x: Tensor, plan: AnyPlan, sizes: Sizes) -> None:
        self._padded_plan.load_plan(plan, sizes)
        _get_rows(self._x, x.shape[0]).copy_(x.detach())
        self._valid_row_counts = {
            count: sizes.rows[row_set] * factor
            for count, (row_set, factor) in self._padded_plan.row_sets.items()
        }

    def _run_forward(self, network: nn.Module, **buffers: Tensor) -> tuple[Tensor, list[Tensor]]:
        # Detached aliases exclude the parameters' AccumulateGrad nodes, which DDP hooks, from the capture.
        leaves = {name: parameter.detach().requires_grad_() for name, parameter in self._parameters.items()}
        x = self._x.detach().requires_grad_(self._needs_input_grad)
        device_type = x.device.type
        autocast = torch.autocast(
            device_type,
            torch.get_autocast_dtype(device_type),
            torch.is_autocast_enabled(device_type),
            cache_enabled=False,
        )
        with limit_rows(self._padded_plan.limits), autocast:
            out = torch.func.functional_call(
                _FeaturesModule(network, self._method), leaves | buffers, (x, self._padded_plan.plan)
            )
        return out, [*leaves.values(), x] if self._needs_input_grad else [*leaves.values()]

    def _run_backward(self, out: Tensor, leaves: list[Tensor], grad: Tensor) -> Sequence[Tensor]:
        with (
            limit_rows(self._padded_plan.limits),
            torch.autocast(out.device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            return torch.autograd.grad(out, leaves, grad)

    def _get_valid_rows(self, out: Tensor) -> Tensor:
        return out[: self._valid_row_counts[out.shape[0]]] if self._valid_row_counts else out

    def validate_capture(self, network: nn.Module) -> None:
        """Runs the loaded batch eagerly without changing buffers or torch's RNG. This compiles the kernels.

        Raises:
            UnreplayableError: if a graph would not reproduce the network's result.
        """
        buffers = {
            name: buffer.clone() for name, buffer in _FeaturesModule(network, self._method).named_buffers()
        }
        device = self._x.device
        row_sets = {count: row_set for count, (row_set, _) in self._padded_plan.row_sets.items()}
        try:
            with (
                torch.random.fork_rng([device] if self._x.is_cuda else []),
                PaddingCheckMode(row_sets, device),
            ):
                out, leaves = self._run_forward(network, **buffers)
                grads = self._run_backward(out, leaves, torch.ones_like(out)) if leaves else []
                host_rng_state = get_host_rng_state()  # after the first call, which may import and compile
                self._run_forward(network, **buffers)
            results = self._get_valid_rows(out), *grads
        except Exception as error:  # a bug in the network is raised again by the eager call
            raise UnreplayableError(str(error)) from error
        if not torch.stack([result.isfinite().all() for result in results]).all():
            raise UnreplayableError("its outputs or gradients depend on padded rows")
        if get_host_rng_state() != host_rng_state:
            raise UnreplayableError("it draws random numbers on the host")

    def capture(self, network: nn.Module) -> None:
        torch.cuda.empty_cache()  # the graphs' private pool cannot reuse cached blocks
        self._forward_graph = torch.cuda.CUDAGraph()
        self._backward_graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle()

        @contextmanager
        def capture_into(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                graph.capture_end()

        with capture_into(self._forward_graph):
            out, leaves = self._run_forward(network)
        self._out = out.detach()
        if leaves:
            with capture_into(self._backward_graph):
                self._grad_out = torch.empty_like(out)
                grads = [grad.contiguous() for grad in self._run_backward(out, leaves, self._grad_out)]
            self._grad_x = grads.pop() if self._needs_input_grad else None
            self._grad_cloner = TensorCloner(grads)

    @property
    def is_backward_pending(self) -> bool:
        """Whether the graph's memory holds activations that a backward pass may still need."""
        return self._pending_context_ref() is not None

    def __call__(self, x: Tensor) -> Tensor:
        """Returns the network's output for the loaded batch, whose input is `x`."""
        if self._parameters and self._parameter_link is None:
            self._parameter_link = _LinkParameters.apply(self, *self._parameters.values())
        if self._parameters or self._needs_input_grad:
            return _ReplayFunction.apply(self, self._parameter_link, x)
        return self._replay_forward()

    def _replay_forward(self) -> Tensor:
        self._forward_graph.replay()
        return self._get_valid_rows(self._out).clone()

    def _release_memory(self) -> None:
        self._pending_context_ref = lambda: None


def is_replayed(out: Tensor) -> bool:
    """Returns whether `out` is the result of a graph that has a backward pass."""
    return getattr(out.grad_fn, "_forward_cls", None) is _ReplayFunction


class _LinkParameters(torch.autograd.Function):
    """The autograd node between a graph and its parameters.

    All steps share it, because connecting hundreds of parameters takes half a millisecond.
    """

    @staticmethod
    def forward(ctx: Any, graph: Graph, *parameters: Tensor) -> Tensor:
        ctx.graph_ref = weakref.ref(graph)  # the graph owns this node
        ctx.grad_cloner = graph._grad_cloner
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        if graph := ctx.graph_ref():
            graph._release_memory()
        return None, *ctx.grad_cloner.clone_tensors()  # the next replay overwrites the originals


class _ReplayFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, parameter_link: Tensor | None, x: Tensor) -> Tensor:
        ctx.graph = graph
        graph._pending_context_ref = weakref.ref(ctx)
        return graph._replay_forward()

    @staticmethod
    @refuse_second_derivative("a CUDA graph (model.replay=true)")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        graph = ctx.graph
        ctx.graph = None
        if graph is None:
            raise RuntimeError("a second backward pass through one forward pass needs model.replay=false")
        _get_rows(graph._grad_out, grad.shape[0]).copy_(grad)
        graph._backward_graph.replay()
        grad_x = None if graph._grad_x is None else graph._grad_x.clone()
        if graph._parameter_link is None:
            graph._release_memory()
        # Passing a tensor makes autograd synchronize the two nodes' streams.
        return None, graph._parameter_link, grad_x
