"""AdamW that updates all parameter groups in two launches, for a fraction of torch's host time."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, compress, repeat
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from cuda_ops.native import kernels
from cuda_ops.runtime.uploads import upload_array

_CHUNK_SIZE = 4  # kChunkSize in step.hd.cpp
_UPDATE_SIZE = 8  # the floats in its `Update`
_UNSUPPORTED_FLAGS = ("amsgrad", "maximize", "capturable", "differentiable")

# A step visits hundreds of tensors, so its loops are calls of `map`.
_get_state_tensors = itemgetter("exp_avg", "exp_avg_sq", "step")
_get_grad = attrgetter("grad")
_get_byte_count = attrgetter("nbytes")


def _get_addresses(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


class _SlotTable:
    """The addresses and sizes of the parameters that have a gradient and of their state, on the device."""

    def __init__(self, groups: Sequence[Sequence[Tensor]], states: Sequence[dict[str, Tensor]]) -> None:
        parameters = list(chain(*groups))
        group_indices = [index for index, group in enumerate(groups) for _ in group]
        slots: list[int] = []  # the fields of `Slot` in step.hd.cpp
        for parameter, state, group_index in zip(parameters, states, group_indices, strict=True):
            slots += *_get_addresses([parameter, *_get_state_tensors(state)]), parameter.numel(), group_index
        chunk_ends = list(accumulate(-(-parameter.numel() // _CHUNK_SIZE) for parameter in parameters))
        self._device = parameters[0].device
        self._table = upload_array(array("q", chunk_ends + slots), self._device)
        self._counts = len(parameters), chunk_ends[-1]
        self._workspace = parameters[0].new_empty(len(parameters), _UPDATE_SIZE)

    def launch_step(self, grads: Sequence[Tensor], settings: list[float]) -> None:
        step_table = array("q", _get_addresses(grads))
        step_table.frombytes(array("d", settings).tobytes())
        kernels.adamw_step(
            self._table, upload_array(step_table, self._device), *self._counts, self._workspace
        )


def _is_supported(parameter: Any, state: dict[str, Tensor], device: torch.device) -> bool:
    return state["exp_avg"].shape == state["exp_avg_sq"].shape == parameter.shape and all(
        type(tensor) in (Tensor, nn.Parameter)
        and (tensor.dtype, tensor.device) == (torch.float32, device)
        and tensor.is_contiguous()
        for tensor in (parameter, parameter.grad, *_get_state_tensors(state))
    )


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` with the same arguments, state and hooks.

    The kernel needs `fused=True`, and contiguous float32 tensors on one device. torch's implementation runs
    for anything else, for `amsgrad`, `maximize`, tensor settings and loss scaling, and to create the state.
    """

    _slots: _SlotTable | None = None
    _slots_key: tuple = ()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if not self._try_kernel_step():
            step: Any = torch.optim.AdamW.step
            # This call already runs the step hooks. torch adds them to a class at its first instance.
            (step.__wrapped__ if getattr(step, "hooked", False) else step)(self)
        return loss

    def _collect_settings(self) -> list[float] | None:
        """Returns the fields of `Settings` in step.hd.cpp for each group, or None if one is unsupported."""
        if getattr(self, "grad_scale", None) is not None or getattr(self, "found_inf", None) is not None:
            return None
        settings: list[Any] = []
        for group in self.param_groups:
            if not (group["fused"] and group["decoupled_weight_decay"]) or any(
                map(group.get, _UNSUPPORTED_FLAGS)
            ):
                return None
            settings += group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        return settings if all(isinstance(value, int | float) for value in settings) else None

    def _try_kernel_step(self) -> bool:
        """Returns whether the kernel supports every parameter with a gradient. If so, it updates them."""
        settings = self._collect_settings()
        if settings is None or torch.compiler.is_compiling():
            return False
        groups = []
        grads: list[Tensor] = []
        for group in self.param_groups:
            group_grads = list(map(_get_grad, group["params"]))
            has_grad = [grad is not None for grad in group_grads]
            groups.append(list(compress(group["params"], has_grad)))
            grads += compress(group_grads, has_grad)
        parameters = list(chain(*groups))
        states: list[Any] = list(map(self.state.get, parameters))
        if not (parameters and all(states) and all(map(Tensor.is_contiguous, grads))):
            return False
        addresses = _get_addresses(chain(parameters, *map(_get_state_tensors, states)))
        key = addresses, list(map(len, groups)), list(map(_get_byte_count, grads))
        if self._slots is None or key != self._slots_key:
            if not all(map(_is_supported, parameters, states, repeat(parameters[0].device))):
                return False
            self._slots = _SlotTable(groups, states)
            self._slots_key = key
        self._slots.launch_step(grads, settings)
        torch.autograd.graph.increment_version(parameters)
        return True
