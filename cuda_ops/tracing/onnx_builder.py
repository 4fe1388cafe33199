"""Writes ONNX nodes with function calls. Needs the `onnx` package."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class GraphBuilder:
    """`builder.Gather(a, b, axis=1)` appends that node, and returns the name of its output.

    An input is a value's name, or a constant: a Python integer becomes int64 and a float float32, and a NumPy
    value keeps its dtype. A call that repeats an earlier one returns the earlier output.

    Args:
        prefix: starts every generated name. Builders that write to one model need different prefixes.
    """

    def __init__(self, prefix: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.value_info: list[onnx.ValueInfoProto] = []
        self._prefix = prefix
        self._counter = count()
        self._outputs_by_call: dict[tuple, list[str]] = {}

    def __getattr__(self, op_type: str) -> Any:
        return partial(self.add_node, op_type)

    def make_name(self, stem: str) -> str:
        return f"{self._prefix}{stem}.{next(self._counter)}"

    def add_node(self, op_type: str, *inputs: Any, output_count: int | None = None, **attributes: Any) -> Any:
        """Returns the output's name, or a list of names if `output_count` is given."""
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        node = helper.make_node(op_type, input_names, [], **attributes)
        call = node.SerializeToString(), output_count
        if call not in self._outputs_by_call:
            self._outputs_by_call[call] = [self.make_name(op_type) for _ in range(output_count or 1)]
            node.output.extend(self._outputs_by_call[call])
            self.nodes.append(node)
        outputs = self._outputs_by_call[call]
        return outputs[0] if output_count is None else outputs

    def _add_constant(self, value: Any) -> str:
        array = np.asarray(value, dtype=np.float32 if type(value) is float else None)
        return self.add_node("Constant", value=numpy_helper.from_array(array))

    def add_scan(self, add_body: Callable[..., str], inputs: Mapping[str, int]) -> str:
        """Returns the stacked float32 results of `add_body(body_builder, *rows)` for each row of the inputs.

        `inputs` maps each value to its element type. The body may also read this builder's values.
        """
        body = GraphBuilder(prefix=self.make_name("body") + ".")
        rows = [helper.make_tensor_value_info(body.make_name("row"), kind, None) for kind in inputs.values()]
        result = add_body(body, *(row.name for row in rows))
        output = helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, None)
        graph = helper.make_graph(body.nodes, "body", rows, [output], value_info=body.value_info)
        return self.Scan(*inputs, body=graph, num_scan_inputs=len(inputs))

    def rename_value(self, value: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def get_size(self, value: str, axis: int = 0) -> str:
        """Returns the (1,) int64 size of one axis."""
        return self.Shape(value, start=axis, end=axis + 1)

    def make_range(self, size: str) -> str:
        """Returns the int64 values from 0 to the (1,) `size`, exclusive."""
        return self.Range(0, self.Squeeze(size, [0]), 1)

    def make_filled(self, sizes: Sequence[Any], value: np.generic) -> str:
        """Returns a tensor of `value`, whose shape is the concatenation of `sizes`."""
        fill_value = numpy_helper.from_array(np.asarray(value)[None])
        return self.ConstantOfShape(self.Concat(*sizes, axis=0), value=fill_value)

    def to_int32(self, value: str) -> str:
        return self.Cast(value, to=onnx.TensorProto.INT32)

    def to_int64(self, value: str) -> str:
        return self.Cast(value, to=onnx.TensorProto.INT64)

    def to_float32(self, value: str) -> str:
        return self.Cast(value, to=onnx.TensorProto.FLOAT)

    def to_float16(self, value: str) -> str:
        return self.Cast(value, to=onnx.TensorProto.FLOAT16)
