"""Runs a sparse network as a CUDA graph, which reduces a step from thousands of launches to a few.

The graph's tensors have a fixed capacity, and its kernels read the valid row count from device memory, so the
padding costs no time. A batch that exceeds the capacity triggers a larger capture. A network whose results a
graph could change runs eagerly.
"""

import logging
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from cuda_ops.plan import MAX_REPLAYED_POINTS
from cuda_ops.replay.checks import Snapshot, UnreplayableError
from cuda_ops.replay.dry_run import compile_kernels
from cuda_ops.replay.graph import Graph, call_method, is_replayed, use_capture_stream
from cuda_ops.replay.padding import AnyPlan, Sizes, get_plan_layout, requires_grad
from cuda_ops.runtime.precision import get_compute_dtype, get_dot_precision

log = logging.getLogger(__name__)

_OVERSIZE_COOLDOWN_CALLS = 100  # eager calls after a batch of over MAX_REPLAYED_POINTS

# A token bucket limits the rate of recaptures: each call adds one token, and each invalidated graph costs 20.
_MAX_TOKENS = 60
_MIN_TOKENS = 5
_INVALIDATION_COST = 20


class _GraphCache:
    """Holds one network's graph for one mode, training or evaluation, and recaptures it when necessary."""

    def __init__(self, training: bool, method: str) -> None:
        self.method = method
        self.margin = 0.05 if training else 0.25
        self.warmup_calls = 0 if training else 2  # eager calls first, so a single prediction captures nothing
        self.needs_compilation = training
        self.graph: Graph | None = None
        self.snapshot: Snapshot | None = None
        self.input_signature: tuple = ()
        self.tokens = _MAX_TOKENS

    def prepare_graph(self, network: nn.Module, x: Tensor, plan: AnyPlan) -> Graph | None:
        """Returns a graph with this batch loaded, or None if the network must run eagerly."""
        sizes = Sizes.from_plan(plan)
        if self.needs_compilation:
            self.needs_compilation = False
            compile_kernels(network, self.method, x, plan, sizes.rows)
        self.warmup_calls -= 1
        if len(x) > MAX_REPLAYED_POINTS:
            self._clear()
            self.warmup_calls = _OVERSIZE_COOLDOWN_CALLS
        if self.tokens <= 0 or self.warmup_calls >= 0 or min(sizes.rows, default=2) < 2:
            return None
        if (self.graph and self.graph.is_backward_pending) or requires_grad(plan):
            return None
        try:
            precision = (
                get_compute_dtype(x),
                get_dot_precision(x),
                torch.are_deterministic_algorithms_enabled(),
            )
            shape = x.shape if plan is None else x.shape[1:]
            input_signature = shape, x.requires_grad, x.dtype, x.device, precision, get_plan_layout(plan)
            snapshot = self._refresh_snapshot(network, input_signature)
            if snapshot.has_hooks():
                return None
            if self.graph and self.graph.capacity.can_hold(sizes):
                self.graph.load_batch(x, plan, sizes)
            else:
                self._capture_graph(network, snapshot, x, plan, sizes)
        except UnreplayableError as error:
            log.info("%s runs without a CUDA graph, because %s", type(network).__name__, error)
            self._clear()
            self.tokens = 0
        return self.graph

    def _clear(self) -> None:
        self.graph = None
        self.snapshot = None

    def _refresh_snapshot(self, network: nn.Module, input_signature: tuple) -> Snapshot:
        """Returns a current snapshot. Discards the graph if the network or `input_signature` has changed."""
        self.tokens = min(self.tokens + 1, _MAX_TOKENS)
        if (
            not self.snapshot
            or self.snapshot.has_changed_attributes()
            or self.snapshot.has_changed_tensors()
            or input_signature != self.input_signature
        ):
            if self.graph:
                self.tokens -= _INVALIDATION_COST
            self.graph = None
            self.snapshot = Snapshot(network)
            self.input_signature = input_signature
        if self.tokens <= _MIN_TOKENS:
            raise UnreplayableError("its attributes or its input signature change too often")
        return self.snapshot

    def _capture_graph(
        self, network: nn.Module, snapshot: Snapshot, x: Tensor, plan: AnyPlan, sizes: Sizes
    ) -> None:
        previous_capacity = self.graph.capacity if self.graph else None
        self.graph = None
        # Inference-mode tensors cannot be written outside that mode, and torch's generator retains some.
        is_grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            graph = Graph(
                network, x, plan, sizes.compute_capacity(self.margin, previous_capacity), self.method
            )
            graph.load_batch(x, plan, sizes)
            with use_capture_stream(x.device):
                if previous_capacity is None:
                    graph.validate_capture(network)
                if snapshot.has_changed_attributes():
                    raise UnreplayableError("it modifies its attributes during the forward pass")
                graph.capture(network)
        self.graph = graph


# Keyed by network, then by (training, grad enabled, method). CUDA graphs cannot be copied or pickled, so they
# are stored outside the module; a `copy.deepcopy` of a network captures separate graphs.
_graph_caches: WeakKeyDictionary[nn.Module, dict[tuple[bool, bool, str], _GraphCache]] = WeakKeyDictionary()


def replay(network: Any, x: Tensor, plan: AnyPlan, method: str = "features") -> Tensor:
    """Returns `network.features(x, plan)`, replayed from a CUDA graph where that gives the same result.

    Args:
        network: a module. Its `features` returns a row for each point, or for each voxel of one stage.
        x: (N, C), a row for each point.
        plan: from `build_plan`, or the network's own geometry; see `CustomPlan`.
        method: the name of the method to run instead of `features`.
    """
    if x.requires_grad:
        return call_method(network, method, x, plan)
    return _run_method(network, method, x, plan)


def replay_head(head: nn.Module, x: Tensor, features: Tensor) -> Tensor:
    """Returns `head(x)`, for an `x` of the same shape in every step that was computed from `features`.

    It is replayed only if `features` was, so that it adds no restriction to the backward pass.
    """
    return (
        _run_method(head, "__call__", x, None)
        if not torch.compiler.is_compiling() and is_replayed(features)
        else head(x)
    )


def _run_method(network: nn.Module, method: str, x: Tensor, plan: AnyPlan) -> Tensor:
    if not x.is_cuda or torch.compiler.is_compiling() or _is_tracing():
        return call_method(network, method, x, plan)
    graph = _get_graph_cache(network, method).prepare_graph(network, x, plan)
    return graph(x) if graph else call_method(network, method, x, plan)


def release_graphs(model: nn.Module) -> None:
    """Frees the memory of the graphs of `model` and its submodules."""
    for module in model.modules():
        _graph_caches.pop(module, None)


def _get_graph_cache(network: nn.Module, method: str = "features") -> _GraphCache:
    """Returns the cache for the network's current mode."""
    caches = _graph_caches.setdefault(network, {})
    mode = network.training, torch.is_grad_enabled(), method
    if mode not in caches:
        caches[mode] = _GraphCache(training=all(mode[:2]), method=method)
    return caches[mode]


def _is_tracing() -> bool:
    """Returns whether a dispatch mode, anomaly detection or another capture must observe each operator."""
    is_observed = torch._C._len_torch_dispatch_stack() or torch.is_anomaly_enabled()
    return bool(is_observed) or torch.cuda.is_current_stream_capturing()
