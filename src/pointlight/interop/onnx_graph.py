"""Traces a module to an ONNX graph."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Sample(NamedTuple):
    """A graph's inputs by name, and the logits that PyTorch computes for them."""

    inputs: dict[str, Tensor]
    logits: Tensor


class TracedGraph(NamedTuple):
    """An `onnx.ModelProto`, its entries of the JSON metadata, and the samples that validate it."""

    model: Any
    metadata: dict[str, Any]
    samples: list[Sample]


def trace_module(module: nn.Module, inputs: Mapping[str, Tensor], dynamic_shapes: tuple) -> Any:
    """Returns the `onnx.ModelProto` of `module(*inputs.values())`, whose output is named `logits`."""
    # This logger warns that torchvision is not installed.
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["logits"],
            dynamic_shapes=dynamic_shapes,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # holds stack traces with local file paths
    return program.model_proto
