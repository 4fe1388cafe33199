"""Makes a plan a valid input of `torch.export`. Importing this module registers its classes as pytrees."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from cuda_ops.attention import Patches
from cuda_ops.convolution import KernelMap
from cuda_ops.plan import Plan, Stage
from cuda_ops.voxels import Groups, Level

# Host copies of one batch's sizes, and a layout that only the GPU kernels read. None while exporting.
_OMITTED_FIELDS = ("ends", "max_length", "sorted")


def _register_dataclass(cls: Any) -> None:
    omitted = {field.name: None for field in fields(cls) if field.name in _OMITTED_FIELDS}
    names = [field.name for field in fields(cls) if field.name not in omitted]
    pytree.register_pytree_node(
        cls,
        lambda value: ([getattr(value, name) for name in names], None),
        lambda children, _: cls(**dict(zip(names, children, strict=True)), **omitted),
        serialized_type_name=f"cuda_ops.{cls.__name__}",
        flatten_with_keys_fn=lambda value: (
            [(pytree.GetAttrKey(name), getattr(value, name)) for name in names],
            None,
        ),
    )


for _cls in (Plan, Stage, Level, Groups, KernelMap, Patches):
    _register_dataclass(_cls)
    torch.serialization.add_safe_globals([_cls])  # a saved program contains its example inputs


class _Features(nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, plan: Plan) -> Tensor:
        return self.network.features(x, plan)


def export_features(network: nn.Module, x: Tensor, plan: Plan) -> torch.export.ExportedProgram:
    """Exports `network.features(x, plan)` for any number of clouds, points and voxels.

    `torch.export` fixes every size that is 0 or 1 in the example, so `plan` should have at least two clouds.
    """
    # Distinct tensors, since the exporter merges inputs that are one object in the example.
    example = pytree.tree_map_only(Tensor, torch.clone, (x, plan))
    shapes = torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves(example):
        if isinstance(leaf, Tensor):
            shapes[leaf] = dict.fromkeys(range(leaf.ndim), torch.export.Dim.AUTO)
    return torch.export.export(_Features(network), example, dynamic_shapes=shapes)
