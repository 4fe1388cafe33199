"""Rewrites a traced ONNX graph: expands the sparse operators' placeholder nodes into standard operators.

There are two expansions. The default one suits a CPU: a convolution multiplies only the pairs of voxels that
exist, one block of rows at a time, and attention processes one patch at a time. The static one suits
TensorRT: it has no loop and no shape that depends on a tensor's values.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from cuda_ops.plan import PlanSettings
from cuda_ops.tracing.onnx_builder import GraphBuilder
from cuda_ops.tracing.onnx_plan import PlanGraph
from cuda_ops.tracing.operators import PLACEHOLDER_DOMAIN
from cuda_ops.tracing.tables import parse_table_name

_FLOAT = onnx.TensorProto.FLOAT
_BLOCK_ROWS = 4096  # a convolution processes this many output rows at a time, so that they stay in the cache
_PRODUCTS = ("MatMul", "Gemm", "Conv", "SparseConv", "PatchAttention")


class _Pairs(NamedTuple):
    """The names of a convolution's pairs of voxels, which are ordered by block of output rows, then by tap.

    Attributes:
        input_rows: (P,).
        output_rows: (P, 1), within the block.
        counts: (blocks, taps).
        block_rows: (1,), the number of rows in a block.
    """

    input_rows: str
    output_rows: str
    counts: str
    block_rows: str


class _Expander:
    def __init__(self, is_static: bool) -> None:
        self.builder = GraphBuilder()
        self.is_static = is_static

    def expand_pool(self, x: str, parent: str, starts: str, *, reduce: bytes, channels: int) -> str:
        builder = self.builder
        if not starts.startswith("starts_"):
            raise ValueError(
                "pool can be exported only for the members of a plan's level, or for a whole cloud"
            )
        first = builder.Slice(starts, [0], [-1])
        counts = builder.Unsqueeze(builder.Sub(builder.Slice(starts, [1], [1 << 30]), first), [1])
        if parse_table_name(starts)[1]:  # a voxel has at most 8 children, which are consecutive rows
            slots = np.arange(8, dtype=np.int32)
            offsets = builder.Min(slots, builder.Sub(counts, np.int32(1)))
            members = builder.Gather(x, builder.Add(builder.Unsqueeze(first, [1]), offsets))
            if reduce == b"max":
                return builder.ReduceMax(members, [1], keepdims=0)
            is_member = builder.Unsqueeze(builder.Less(slots, counts), [2])
            out = builder.ReduceSum(builder.Where(is_member, members, 0.0), [1], keepdims=0)
        elif self.is_static:  # the reshape fails unless each voxel has one point
            shape = builder.Concat(builder.get_size(first), [channels], axis=0)
            return builder.Reshape(builder.Gather(x, "rows"), shape)
        else:
            initial_value = np.float32(-np.inf if reduce == b"max" else 0)
            out = builder.ScatterElements(
                builder.make_filled([builder.get_size(first), [channels]], initial_value),
                builder.Expand(builder.Unsqueeze(parent, [1]), [1, channels]),
                x,
                reduction="max" if reduce == b"max" else "add",
            )
        return builder.Div(out, builder.to_float32(counts)) if reduce == b"mean" else out

    def expand_static_conv(self, x: str, weight: str, table: str, out_channels: int) -> str:
        builder = self.builder
        rows = builder.Add(builder.Transpose(table), np.int32(1))
        gathered = builder.Flatten(builder.Gather(builder.Pad(x, [1, 0, 0, 0]), rows))
        return builder.MatMul(gathered, builder.Transpose(builder.Reshape(weight, [out_channels, -1])))

    def _list_pairs(self, table: str, taps: int) -> _Pairs:
        """Splits a table's rows into blocks of equal size. The padding reads row 0 through every tap."""
        builder = self.builder
        row_count = builder.get_size(table, 1)
        block_count = builder.Div(builder.Add(row_count, _BLOCK_ROWS - 1), _BLOCK_ROWS)
        block_rows = builder.Div(builder.Add(row_count, builder.Sub(block_count, 1)), block_count)
        padding = builder.Sub(builder.Mul(block_count, block_rows), row_count)
        blocks = builder.Pad(table, builder.Concat([0, 0, 0], padding, axis=0))
        blocks = builder.Reshape(blocks, builder.Concat([taps], block_count, block_rows, axis=0))
        blocks = builder.Transpose(blocks, perm=[1, 0, 2])
        has_input = builder.GreaterOrEqual(blocks, np.int32(0))
        positions = builder.Squeeze(builder.NonZero(builder.Reshape(has_input, [-1])), [0])
        return _Pairs(
            builder.Gather(builder.Reshape(blocks, [-1]), positions),
            builder.Unsqueeze(builder.Mod(positions, block_rows), [1]),
            builder.to_int64(builder.ReduceSum(builder.to_int32(has_input), [2], keepdims=0)),
            block_rows,
        )

    def expand_sparse_conv(
        self, x: str, weight: str, table: str, *, taps: int, in_channels: int, out_channels: int
    ) -> str:
        builder = self.builder
        if self.is_static:
            return self.expand_static_conv(x, weight, table, out_channels)
        pairs = self._list_pairs(table, taps)
        weight = builder.Reshape(weight, [out_channels, taps, in_channels])
        first_pairs = builder.CumSum(builder.ReduceSum(pairs.counts, [1]), 0, exclusive=1)
        matrices = [builder.Gather(weight, tap, axis=1) for tap in range(taps)]

        def convolve_block(body: GraphBuilder, first_pair: str, counts: str) -> str:
            end = body.Add(first_pair, body.ReduceSum(counts))
            input_rows, output_rows = (
                body.Split(body.Slice(rows, first_pair, end), counts, output_count=taps) for rows in pairs[:2]
            )
            terms = [
                (outputs, body.Gemm(body.Gather(x, inputs), matrix, transB=1))
                for inputs, outputs, matrix in zip(input_rows, output_rows, matrices, strict=True)
            ]
            if table.startswith(("stem", "neighbors_")):  # every row has a center tap
                out = terms.pop(taps // 2)[1]
            else:
                out = body.make_filled([pairs.block_rows, [out_channels]], np.float32(0))
            shape = body.make_name("rows"), out_channels
            for rows, product in terms:
                # With the accumulator's shape known, ONNX Runtime updates it in place.
                body.value_info.append(helper.make_tensor_value_info(out, _FLOAT, shape))
                out = body.ScatterND(out, rows, product, reduction="add")
            return out

        out = builder.add_scan(
            convolve_block, dict.fromkeys((first_pairs, pairs.counts), onnx.TensorProto.INT64)
        )
        return builder.Slice(builder.Reshape(out, [-1, out_channels]), [0], builder.get_size(table, 1))

    def expand_attention(
        self, qkv: str, order: str, grid: str = "", bias_table: str = "", *, size: int, heads: int,
        head_dim: int, radius: int = 0,
    ) -> str:  # fmt: skip
        builder = self.builder
        row_count = builder.get_size(order)
        length = builder.Min(row_count, [size])
        patch_count = builder.Div(builder.Add(row_count, size - 1), size)
        # The last patch is the cloud's last `length` voxels, so it overlaps the one before it.
        starts = builder.Mul(builder.make_range(patch_count), size)
        starts = builder.Min(starts, builder.Sub(row_count, length))
        rows = builder.Gather(order, builder.Add(builder.Unsqueeze(starts, [1]), builder.make_range(length)))
        attend = partial(
            _attend_in_patches, grid=grid, bias_table=bias_table, head_dim=head_dim, radius=radius
        )

        def attend_in_one_patch(body: GraphBuilder, patch_rows: str) -> str:
            patch_rows = body.Unsqueeze(patch_rows, [0])
            members = body.Gather(qkv, patch_rows)
            operands = [body.Gather(members, index, axis=2) for index in range(3)]
            return attend(body, patch_rows, *operands, scans_heads=True)

        if self.is_static:
            operands = [builder.Gather(builder.Gather(qkv, index, axis=1), rows) for index in range(3)]
            out = attend(builder, rows, *operands, scans_heads=False)
        else:
            out = builder.add_scan(attend_in_one_patch, {rows: onnx.TensorProto.INT32})
        out = builder.Reshape(out, [-1, heads, head_dim])

        positions = builder.make_range(row_count)
        is_in_last_patch = builder.GreaterOrEqual(positions, builder.Mul(builder.Sub(patch_count, 1), size))
        overlap = builder.Sub(builder.Mul(patch_count, length), row_count)
        sources = builder.to_int32(
            builder.Where(is_in_last_patch, builder.Add(positions, overlap), positions)
        )
        return builder.Gather(out, builder.ScatterElements(sources, order, sources))

    def expand_node(self, node: onnx.NodeProto, is_half: bool) -> None:
        builder = self.builder
        if node.domain != PLACEHOLDER_DOMAIN and not is_half:
            builder.nodes.append(node)
            return
        attributes: Any = {item.name: helper.get_attribute_value(item) for item in node.attribute}
        inputs = list(node.input)
        if is_half:
            float_indices = {"SparseConv": (0, 1), "PatchAttention": (0, 3)}.get(node.op_type, (0, 1, 2))
            inputs = [
                builder.to_float16(name) if name and index in float_indices else name
                for index, name in enumerate(inputs)
            ]
        match node.op_type:
            case "Pool":
                out = self.expand_pool(*inputs, **attributes)
            case "SparseConv":
                out = self.expand_sparse_conv(*inputs, **attributes)
            case "PatchAttention":
                out = self.expand_attention(*inputs, **attributes)
            case _:
                out = builder.add_node(node.op_type, *inputs, **attributes)
        builder.rename_value(builder.to_float32(out) if is_half else out, node.output[0])


def _attend_in_patches(
    builder: GraphBuilder, rows: str, query: str, key: str, value: str, *, grid: str, bias_table: str,
    head_dim: int, radius: int, scans_heads: bool,
) -> str:  # fmt: skip
    """Maps the (P, L, heads, D) queries, keys and values of the (P, L) `rows` to (P, L, heads, D)."""
    query = builder.Transpose(builder.Mul(query, builder.CastLike(head_dim**-0.5, query)), perm=[0, 2, 1, 3])
    key = builder.Transpose(key, perm=[0, 2, 3, 1])
    value = builder.Transpose(value, perm=[0, 2, 1, 3])
    if bias_table:  # the heads share the bias's indices, so they are not scanned
        out = _add_attention(builder, query, key, value, bias_table, radius, builder.Gather(grid, rows))
    elif scans_heads:  # P is 1
        operands = {builder.Squeeze(operand, [0]): _FLOAT for operand in (query, key, value)}
        out = builder.Unsqueeze(builder.add_scan(_add_attention, operands), [0])
    else:
        out = _add_attention(builder, query, key, value)
    return builder.Transpose(out, perm=[0, 2, 1, 3])


def _add_attention(
    builder: GraphBuilder, query: str, key: str, value: str, bias_table: str = "", radius: int = 0,
    cells: str = "",
) -> str:  # fmt: skip
    """Takes (P, heads, L, D) scaled queries and values, (P, heads, D, L) keys and (P, L, 3) cells."""
    scores = builder.MatMul(query, key)
    for axis in range(3 if bias_table else 0):
        coordinates = builder.Gather(cells, axis, axis=2)
        offsets = builder.Sub(builder.Unsqueeze(coordinates, [2]), builder.Unsqueeze(coordinates, [1]))
        indices = builder.Add(offsets, np.int32(radius))
        indices = builder.Min(builder.Max(indices, np.int32(0)), np.int32(2 * radius))
        bias = builder.Gather(builder.Gather(bias_table, axis), indices)
        scores = builder.Add(scores, builder.Transpose(bias, perm=[0, 3, 1, 2]))
    return builder.MatMul(builder.Softmax(scores, axis=-1), value)


def _replace_items(field: Any, items: Iterable[Any]) -> None:
    """Replaces the contents of a repeated protobuf field."""
    items = list(items)
    del field[:]
    field.extend(items)


def _list_inputs(node: onnx.NodeProto) -> list[str]:
    """Returns the names that a node and its subgraphs read."""
    inner_nodes = [inner_node for attribute in node.attribute for inner_node in attribute.g.node]
    return [*node.input, *(name for inner_node in inner_nodes for name in _list_inputs(inner_node))]


def _set_used_nodes(graph: onnx.GraphProto, nodes: list[onnx.NodeProto]) -> None:
    """Sets the graph's nodes to those of `nodes` that its outputs need, and removes unused inputs."""
    used_names = {value.name for value in graph.output}
    used_nodes = []
    for node in reversed(nodes):
        if used_names.intersection(node.output):
            used_nodes.append(node)
            used_names.update(_list_inputs(node))
    _replace_items(graph.node, reversed(used_nodes))
    _replace_items(graph.input, (value for value in graph.input if value.name in used_names))
    value_info = {value.name: value for value in graph.value_info if value.name in used_names}
    _replace_items(graph.value_info, value_info.values())


def expand_placeholders(model: onnx.ModelProto, *, is_static: bool, half: bool = False) -> None:
    """Replaces the nodes that were traced within `emit_placeholders`.

    Args:
        is_static: use the static expansion, which needs one point in each voxel.
        half: compute matrix products in float16, except those that read the graph's inputs with no other
            product in between, since float16 would round their coordinates. Needs `is_static`.
    """
    if half and not is_static:
        raise ValueError("half=True needs is_static=True")
    expander = _Expander(is_static)
    activations: set[str] = set()
    for node in model.graph.node:
        is_product = node.op_type in _PRODUCTS
        reads_activation = node.op_type != "Shape" and not activations.isdisjoint(node.input)
        if is_product or reads_activation:
            activations.update(node.output)
        expander.expand_node(node, half and is_product and reads_activation)
    _set_used_nodes(model.graph, expander.builder.nodes)
    _replace_items(
        model.opset_import, (item for item in model.opset_import if item.domain != PLACEHOLDER_DOMAIN)
    )


def embed_plan(model: onnx.ModelProto, table_names: Iterable[str], settings: PlanSettings) -> None:
    """Replaces the graph's inputs among `table_names` with nodes that compute them from `grid`."""
    graph = model.graph
    builder = GraphBuilder(prefix="plan.")
    plan = PlanGraph(builder, "grid", settings)
    table_names = set(table_names)
    inputs = [helper.make_tensor_value_info("grid", onnx.TensorProto.INT32, ["points", 3])]
    for value in graph.input:
        if value.name in table_names:
            builder.rename_value(plan.build_table(value.name), value.name)
            graph.value_info.append(value)
        elif value.name != "grid":
            inputs.append(value)
    _replace_items(graph.input, inputs)
    _set_used_nodes(graph, [*builder.nodes, *graph.node])
