"""The tables of `cuda_ops.tracing.tables`, computed from one cloud's `grid` with standard ONNX operators."""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from cuda_ops.curves import MAX_DEPTH
from cuda_ops.plan import PlanSettings
from cuda_ops.tracing.onnx_builder import GraphBuilder
from cuda_ops.tracing.tables import parse_table_name

_OCTANT_BITS = np.array(list(product((0, 1), repeat=3)))  # (8, 3): the x, y and z bit of each octant


class _Level(NamedTuple):
    """The names of one resolution's int64 values.

    Attributes:
        codes: the voxels' Z-order codes, ascending.
        first_member: the index of each voxel's first member.
        parent: each member's voxel.
        member_counts: each voxel's number of members.
    """

    codes: str
    first_member: str
    parent: str
    member_counts: str


@cache
def _build_hilbert_automaton() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns Skilling's algorithm as a state machine that reads a cell's octants, coarsest first.

    A state is the permutation and the reflections of the remaining bits, and the Gray code's parity.

    Returns:
        The output digit and 8 times the next state, both indexed by `8 * state + octant`. Then, for each
        depth, 8 times the state that `MAX_DEPTH - depth` leading zero octants turn into the initial state.
    """
    states = [((0, 1, 2), (0, 0, 0), 0)]
    digits = []
    next_states = []
    for axes, reflections, parity in states:  # grows while it is iterated
        for octant_bits in _OCTANT_BITS.tolist():
            bits = [octant_bits[axis] ^ flip for axis, flip in zip(axes, reflections, strict=True)]
            new_axes = list(axes)
            new_reflections = list(reflections)
            digit = 0
            new_parity = parity
            for index, bit in enumerate(bits):
                new_parity ^= bit
                digit = 2 * digit + new_parity
                if bit:
                    new_reflections[0] ^= 1
                else:
                    for values in (new_axes, new_reflections):
                        values[0], values[index] = values[index], values[0]
            state = tuple(new_axes), tuple(new_reflections), new_parity
            if state not in states:
                states.append(state)  # type: ignore[arg-type]
            digits.append(digit)
            next_states.append(8 * states.index(state))  # type: ignore[arg-type]
    # Zero octants output zero digits, and cycle through three states.
    cycle = [0, next_states[0], next_states[next_states[0]]]
    initial_states = [cycle[(depth - MAX_DEPTH) % 3] for depth in range(MAX_DEPTH + 1)]
    return np.array(digits), np.array(next_states), np.array(initial_states)


class PlanGraph:
    """Adds to `builder` the nodes that compute the requested tables from the (N, 3) int32 value `grid`."""

    def __init__(self, builder: GraphBuilder, grid: str, settings: PlanSettings) -> None:
        if settings.stem_size > 5:
            raise ValueError(f"a plan in ONNX needs a stem_size of at most 5, not {settings.stem_size}")
        self.builder = builder
        self.settings = settings
        self.point_grid = builder.to_int64(grid)
        self.levels: list[_Level] = []
        codes = self._encode_z_order(self.point_grid, [4, 2, 1])
        for _ in range(max(MAX_DEPTH, settings.stages) + 1):  # the last level is one voxel
            self.levels.append(_Level(*builder.Unique(codes, sorted=1, output_count=4)))
            codes = builder.Div(self.levels[-1].codes, 8)
        center_only = np.where(np.arange(27)[:, None] == 13, 0, -1).astype(np.int32)
        self._neighbors: dict[int, str] = {len(self.levels) - 1: builder.Identity(center_only)}

    def build_table(self, name: str) -> str:
        """Returns the value that holds the table `name`."""
        builder = self.builder
        kind, stage, curve = parse_table_name(name)
        level = self.levels[stage]
        match kind:
            case "rows":
                table = self._argsort(level.parent)
            case "stem":
                return self._derive_neighbors(0, self.settings.stem_size)
            case "grid":
                table = self._build_grid(stage)
            case "parent":
                table = level.parent
            case "starts":
                table = builder.Pad(builder.CumSum(level.member_counts, 0), [1, 0])
            case "neighbors":
                return self._build_neighbors(stage)
            case "children":
                return builder.Transpose(builder.Reshape(self._build_children(stage), [-1, 8]))
            case "reverse":
                is_own_tap = builder.Equal(self._build_octants(stage - 1), np.arange(8)[:, None])
                table = builder.Where(is_own_tap, level.parent, -1)
            case "order":
                table = self._build_order(stage, curve)
            case _:
                raise ValueError(f"a plan has no table named {name}")
        return builder.to_int32(table)

    def _encode_z_order(self, grid: str, axis_weights: list[int]) -> str:
        """Spreads each byte's bits by a lookup, which fails for a coordinate outside [0, 65536)."""
        builder = self.builder
        spread_bytes = np.array([int(f"{byte:b}", 8) for byte in range(256)])
        grid = builder.Where(builder.Less(grid, 0), 1 << MAX_DEPTH, grid)
        high = builder.Gather(spread_bytes, builder.Div(grid, 256))
        low = builder.Gather(spread_bytes, builder.Mod(grid, 256))
        spread = builder.Mul(builder.Add(builder.Mul(high, 8**8), low), axis_weights)
        # ReduceSum may round int64 values.
        x, y, z = (builder.Gather(spread, axis, axis=1) for axis in range(3))
        return builder.Add(builder.Add(x, y), z)

    def _argsort(self, keys: str) -> str:
        """A stable sort: TopK gives ties to the lower index."""
        return self.builder.TopK(keys, self.builder.get_size(keys), largest=0, output_count=2)[1]

    def _build_grid(self, stage: int) -> str:
        member_cells = self.builder.Div(self._build_grid(stage - 1), 2) if stage else self.point_grid
        return self.builder.Gather(member_cells, self.levels[stage].first_member)

    def _build_octants(self, stage: int) -> str:
        return self.builder.Mod(self.levels[stage].codes, 8)

    def _build_children(self, stage: int) -> str:
        """Returns (8 * voxels,) int32: the row of each voxel's child in each octant, or -1."""
        builder = self.builder
        level = self.levels[stage]
        empty = builder.make_filled([builder.Mul(builder.get_size(level.codes), 8)], np.int32(-1))
        slots = builder.Add(builder.Mul(level.parent, 8), self._build_octants(stage - 1))
        rows = builder.to_int32(builder.make_range(builder.get_size(level.parent)))
        return builder.ScatterElements(empty, slots, rows)

    def _build_neighbors(self, stage: int) -> str:
        if stage not in self._neighbors:
            self._neighbors[stage] = self._derive_neighbors(stage, 3)
        return self._neighbors[stage]

    def _derive_neighbors(self, stage: int, size: int) -> str:
        """A voxel at most two steps away is a child of one of the parent's 27 neighbors."""
        builder = self.builder
        taps = np.array(list(product(range(size), repeat=3))) - size // 2
        targets = taps[:, None] + _OCTANT_BITS  # (taps, 8, 3), from the parent's first child
        octants = self._build_octants(stage)
        parent_taps = builder.Gather(np.int32(((targets >> 1) + 1) @ [9, 3, 1]), octants, axis=1)
        child_octants = builder.Gather(np.int32((targets & 1) @ [4, 2, 1]), octants, axis=1)
        # A missing parent, -1, selects the last 8 entries, which are padding.
        children = builder.Pad(self._build_children(stage + 1), [0, 8], np.int32(-1))
        first_slots = builder.Mul(self._build_neighbors(stage + 1), np.int32(8))
        first_slots = builder.Gather(first_slots, self.levels[stage + 1].parent, axis=1)
        return builder.Gather(
            children, builder.Add(builder.GatherElements(first_slots, parent_taps), child_octants)
        )

    def _build_order(self, stage: int, curve: str) -> str:
        builder = self.builder
        codes = self.levels[stage].codes
        if curve == "z":
            return builder.make_range(builder.get_size(codes))
        if curve.endswith("-trans"):
            codes = self._encode_z_order(self._build_grid(stage), [2, 4, 1])
        if curve.startswith("hilbert"):
            codes = self._encode_hilbert(codes, self._compute_depth(stage))
        return self._argsort(codes)

    def _compute_depth(self, stage: int) -> str:
        """Returns the scalar curve depth that `build_patches` describes."""
        builder = self.builder
        margin = self.settings.depth_margin << (stage if self.settings.depth_per_level else 0)
        extent = builder.Add(builder.ReduceMax(self.point_grid, keepdims=0), margin)
        powers = np.append(1 << np.arange(stage, MAX_DEPTH), 1 << 62)
        return builder.ReduceSum(builder.to_int64(builder.GreaterOrEqual(extent, powers)), keepdims=0)

    def _encode_hilbert(self, z_codes: str, depth: str) -> str:
        builder = self.builder
        digits, next_states, initial_states = _build_hilbert_automaton()
        state = builder.Gather(initial_states, depth)
        codes = builder.Identity(0)
        for bit in reversed(range(MAX_DEPTH)):
            transition = builder.Add(state, builder.Mod(builder.Div(z_codes, 8**bit), 8))
            codes = builder.Add(builder.Mul(codes, 8), builder.Gather(digits, transition))
            state = builder.Gather(next_states, transition)
        return codes
