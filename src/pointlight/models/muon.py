"""Muon with batched orthogonalization. torch's implementation launches about 25 kernels for each matrix."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.optim import Muon
from torch.optim._muon import _adjust_lr

from cuda_ops.replay.graph import use_capture_stream


def orthogonalize_in_place(
    matrices: Sequence[Tensor], coefficients: Sequence[float], step_count: int, eps: float
) -> None:
    """Replaces each of `matrices` by the result of Muon's Newton-Schulz iteration, which is in bfloat16.

    Matrices with the same shorter side form one batch. Zeros pad the longer side, and remain zero.
    """
    a, b, c = coefficients
    batches: dict[tuple[int, torch.device], list[Tensor]] = {}
    for matrix in matrices:
        batches.setdefault((min(matrix.shape), matrix.device), []).append(matrix)

    def get_view(stack: Tensor, position: int, shape: torch.Size) -> Tensor:
        view = stack[position, :, : max(shape)]
        return view.T if shape[0] > shape[1] else view

    for (height, device), batch in batches.items():
        width = max(max(matrix.shape) for matrix in batch)
        x = torch.zeros(len(batch), height, width, dtype=torch.bfloat16, device=device)
        for position, matrix in enumerate(batch):
            get_view(x, position, matrix.shape).copy_(matrix)
        x /= x.norm(dim=(1, 2), keepdim=True).clamp(min=eps)
        dtype = torch.float32 if x.is_cpu else x.dtype  # a CPU with AVX2 emulates bfloat16 products slowly
        for _ in range(step_count):
            x = x.to(dtype)
            gram = (x @ x.mT).bfloat16().to(dtype)
            factor = gram.baddbmm(gram, gram, beta=b, alpha=c).bfloat16().to(dtype)
            x = x.baddbmm(factor, x, beta=a).bfloat16()
        for position, matrix in enumerate(batch):
            matrix.copy_(get_view(x, position, matrix.shape))


class _OrthogonalizationGraph:
    """Replays `orthogonalize_in_place` for one list of shapes. Its host time exceeds its device time."""

    def __init__(self, matrices: Sequence[Tensor], *settings: Any) -> None:
        self._matrices = [matrix.clone() for matrix in matrices]
        self._graph = torch.cuda.CUDAGraph()
        with use_capture_stream(matrices[0].device):
            orthogonalize_in_place(self._matrices, *settings)  # initializes cuBLAS, which a capture cannot
            stream = torch.cuda.current_stream()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                orthogonalize_in_place(self._matrices, *settings)

    def __call__(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        torch._foreach_copy_(self._matrices, list(matrices))
        self._graph.replay()
        return self._matrices


class BatchedMuon(Muon):
    """`torch.optim.Muon` with the same arguments and state, and a few launches for each group."""

    @cached_property
    def _graphs(self) -> dict[int, tuple[tuple, _OrthogonalizationGraph]]:
        return {}

    def _orthogonalize(self, group_index: int, updates: Sequence[Tensor]) -> list[Tensor]:
        group = self.param_groups[group_index]
        settings = tuple(group["ns_coefficients"]), group["ns_steps"], group["eps"]
        key = settings, [(update.shape, update.dtype, update.device) for update in updates]
        if group_index not in self._graphs and all(
            update.is_cuda and update.get_device() == torch.cuda.current_device() for update in updates
        ):
            self._graphs[group_index] = key, _OrthogonalizationGraph(updates, *settings)
        graph_key, graph = self._graphs.get(group_index, (None, None))
        if graph and graph_key == key:
            return graph(updates)
        results = [update.clone() for update in updates]  # without `nesterov`, they are the momenta
        orthogonalize_in_place(results, *settings)
        return results

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group_index, group in enumerate(self.param_groups):
            parameters: list[Tensor] = []
            grads: list[Tensor] = []
            momenta: list[Tensor] = []
            self._init_group(group, parameters, grads, momenta)
            if not parameters:
                continue
            lr = float(group["lr"])
            torch._foreach_lerp_(momenta, grads, 1 - group["momentum"])
            updates = torch._foreach_lerp(grads, momenta, group["momentum"]) if group["nesterov"] else momenta
            updates = self._orthogonalize(group_index, updates)
            torch._foreach_mul_(parameters, 1 - lr * group["weight_decay"])
            pairs_by_lr = defaultdict(list)
            for parameter, update in zip(parameters, updates, strict=True):
                adjusted_lr = _adjust_lr(lr, group["adjust_lr_fn"], parameter.shape)
                pairs_by_lr[adjusted_lr].append((parameter, update))
            for adjusted_lr, pairs in pairs_by_lr.items():
                targets, directions = zip(*pairs, strict=True)
                torch._foreach_add_(targets, directions, alpha=-adjusted_lr)
        return loss


class RMSMatchedMuon(BatchedMuon):
    """Muon whose `adjust_lr_fn` defaults to `match_rms_adamw`, so that AdamW's learning rates suit it."""

    __init__ = partialmethod(Muon.__init__, adjust_lr_fn="match_rms_adamw")
