"""Checks that replaying a network gives the same result as calling it."""

import random
import sys
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cuda_ops.runtime.hooks import get_hook_dicts, has_global_hooks

_ALLOCATION_OPS = {"new_empty", "empty_like", "empty", "empty_strided"}
_FILL_OPS = {"new_zeros", "zeros_like", "new_ones", "ones_like", "rand_like", "randn_like"}
_ROW_WISE_OPS = {
    *("_to_copy", "copy_", "clone", "detach", "alias", "view", "_unsafe_view", "unsqueeze", "squeeze"),
    *("cat", "slice", "slice_backward", "split", "constant_pad_nd"),
    *("stack", "unbind", "select", "select_backward", "split_with_sizes"),
    *("fill_", "zero_", "bernoulli_", "uniform_", "normal_", "native_dropout", "native_dropout_backward"),
    "expand",
}
_VIEW_OPS = {"view", "_unsafe_view"}
# Operators that are row-wise unless the argument at this index is a padded dimension.
_DIMENSION_ARGUMENTS = {"sum": 1, "mean": 1, "_softmax": 1, "_softmax_backward_data": 2}
# A padded plan's indices are -1 in the padded rows, which drops those edges.
_EDGE_OPS = {"edge_sum", "edge_dot"}


class UnreplayableError(Exception):
    """A CUDA graph over padded rows would not reproduce the network's result."""


class Snapshot:
    """The state that a captured graph depends on: attributes, submodules, hooks and tensor addresses."""

    def __init__(self, module: nn.Module) -> None:
        states = [vars(submodule) for submodule in module.modules()]
        attributes = (value for state in states for name, value in state.items() if "hook" not in name)
        self._containers = [*states, *(value for value in attributes if isinstance(value, dict | list))]
        self._copies = [container.copy() for container in self._containers]
        self._hook_dicts = [hooks for submodule in module.modules() for hooks in get_hook_dicts(submodule)]
        self._tensors = [*module.parameters(), *module.buffers()]
        self._aliases = [tensor.detach() for tensor in self._tensors]  # prevents reuse of their addresses
        self._tensor_states = self._get_tensor_states()

    def _get_tensor_states(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._tensors), *map(attrgetter("requires_grad"), self._tensors)]

    def has_hooks(self) -> bool:
        """Returns whether calling the module now would run a hook, including one added after the snapshot."""
        return any(self._hook_dicts) or has_global_hooks()

    def has_changed_tensors(self) -> bool:
        """Returns whether the address or `requires_grad` of a parameter or buffer has changed."""
        return self._get_tensor_states() != self._tensor_states

    def restore_attributes(self) -> None:
        for container, saved in zip(self._containers, self._copies, strict=True):
            container.clear()
            if isinstance(container, dict):
                container.update(saved)
            else:
                container.extend(saved)

    def has_changed_attributes(self) -> bool:
        try:
            return self._containers != self._copies
        except (RuntimeError, ValueError):  # an array was replaced, and arrays do not compare to a bool
            return True


def get_host_rng_state() -> tuple:
    numpy_random = sys.modules.get("numpy.random")
    return random.getstate(), numpy_random and repr(numpy_random.get_bit_generator().state)


class PaddingCheckMode(TorchDispatchMode):
    """Rejects PyTorch operators that mix padded rows with valid rows, or that involve the host.

    It also fills uninitialized memory with NaN, which exposes any other kernel that reads a padded row.

    Args:
        row_sets: the row set of each padded length. A view may change between the lengths of one set.
    """

    def __init__(self, row_sets: Mapping[int, int], device: torch.device) -> None:
        super().__init__()
        self.row_sets = row_sets
        self.device = device

    def _is_row_wise(self, op: Any, args: Any) -> bool:
        name = op.overloadpacket.__name__
        if name not in _DIMENSION_ARGUMENTS:
            return name in _ROW_WISE_OPS or torch.Tag.pointwise in op.tags
        index = _DIMENSION_ARGUMENTS[name]
        dimensions = tree_leaves(args[index : index + 1])
        return bool(dimensions) and all(
            dim is not None and args[0].shape[dim] not in self.row_sets for dim in dimensions
        )

    def _keeps_rows(self, name: str, x: Tensor, out: Tensor) -> bool:
        if out.shape == x.shape:
            return True
        if len(x) not in self.row_sets or out.ndim == 0:
            return False
        return len(out) == len(x) or (
            name in _VIEW_OPS and self.row_sets.get(len(out)) == self.row_sets[len(x)]
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # a composite operator is not decomposed if its inputs were created in inference mode
            if (result := op.decompose(*args, **(kwargs or {}))) is not NotImplemented:
                return result
        name = op.overloadpacket.__name__
        tags = op.tags
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        # The deterministic implementation of the edge operators is composed of PyTorch's scatter operators.
        skips_padding = name in _EDGE_OPS and not torch.are_deterministic_algorithms_enabled()
        reads_padding = not skips_padding and name not in _ALLOCATION_OPS | _FILL_OPS
        padded_inputs = [x for x in inputs if reads_padding and self.row_sets.keys() & {*x.shape}]
        if "c10d" in op.namespace:  # the other ranks may not be validating
            raise UnreplayableError(f"its operator {name} communicates with other processes")
        if torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags:
            raise UnreplayableError(f"its operator {name} synchronizes with the device")
        if padded_inputs and not self._is_row_wise(op, args):
            raise UnreplayableError(f"its operator {name} mixes rows")
        result = op(*args, **(kwargs or {}))
        for out in (x for x in tree_leaves(result) if isinstance(x, Tensor)):
            if out.device != self.device:
                raise UnreplayableError(f"its operator {name} runs on {out.device}")
            if not all(self._keeps_rows(name, x, out) for x in padded_inputs):
                raise UnreplayableError(f"its operator {name} changes the row dimension")
            if name in _ALLOCATION_OPS and out.is_floating_point():
                out.fill_(torch.nan)
        return result
