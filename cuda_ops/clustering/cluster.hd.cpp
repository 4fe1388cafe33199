// Points are sorted by group (cloud and label) and then by cell. A cell's diagonal is shorter than the radius, so its
// points are connected without a distance test, and one pair within the radius connects two cells. The cost is
// therefore independent of the neighbor count, which reaches thousands where a network has shifted points together.
#include "cuda_ops/native/kernel.h"

namespace cuda_ops::BACKEND {
namespace {

constexpr double kCellEdge = 0.577;     // in radii, just under 1 / sqrt(3); a neighbor is at most 2 cells away
constexpr double kMaxCoordinate = 6e5;  // in radii; cell coordinates and their neighbors then fit in 21 bits
constexpr int kColumnCount = 13;        // of the 5 x 5 columns around a cell: the central one and those after it

HD int64_t make_cell_key(int64_t x, int64_t y, int64_t z) { return (x * (1 << 21) + y) * (1 << 21) + z; }

// Returns the key offset from a cell to the center cell of `column`.
HD int64_t get_column_offset(int column) { return make_cell_key((column + 2) / 5, (column + 2) % 5 - 2, 0); }

struct SortedPoints {
  const int64_t *group, *cell;
  int64_t count;

  HD bool is_before(int64_t i, int64_t group_key, int64_t key) const {
    return i < count && group[i] == group_key && cell[i] < key;
  }

  // Returns the first index from `low` whose group differs from `group_key` or whose cell is at least `key`. The search
  // is exponential, because the result is usually near `low`.
  HD int64_t find_lower_bound(int64_t low, int64_t group_key, int64_t key) const {
    int64_t high = low;
    for (int64_t step = 1; is_before(high, group_key, key); step *= 2) {
      low = high + 1;
      high += step;
    }
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (is_before(middle, group_key, key)) low = middle + 1;
      else high = middle;
    }
    return low;
  }
};

// A concurrent union-find forest. A parent's row never exceeds its child's, so a tree's root is its lowest row,
// regardless of thread order.
struct UnionFind {
  int32_t* parent;

#ifdef __CUDA_ARCH__
  HD int32_t load_parent(int32_t row) const { return *static_cast<volatile int32_t*>(parent + row); }
  HD void store_parent(int32_t row, int32_t value) const { *static_cast<volatile int32_t*>(parent + row) = value; }
  HD bool try_link(int32_t root, int32_t new_parent) const {
    return atomicCAS(parent + root, root, new_parent) == root;
  }
#else
  HD int32_t load_parent(int32_t row) const { return __atomic_load_n(parent + row, __ATOMIC_RELAXED); }
  HD void store_parent(int32_t row, int32_t value) const { __atomic_store_n(parent + row, value, __ATOMIC_RELAXED); }
  HD bool try_link(int32_t root, int32_t new_parent) const {
    return __sync_bool_compare_and_swap(parent + root, root, new_parent);
  }
#endif

  HD int32_t find_root(int32_t row) const {
    for (int32_t parent_row = load_parent(row); parent_row != row;) {
      const int32_t grandparent = load_parent(parent_row);
      if (grandparent != parent_row) store_parent(row, grandparent);
      row = parent_row;
      parent_row = grandparent;
    }
    return row;
  }

  HD void merge_sets(int32_t a, int32_t b) const {
    do {
      a = find_root(a);
      b = find_root(b);
    } while (a != b && !(a < b ? try_link(b, a) : try_link(a, b)));
  }
};

// Returns the squared distance from `point` to the box [low, high], which may be a single point.
HD double squared_distance(const float* point, const float* low, const float* high) {
  double sum = 0;
  for (int axis = 0; axis < 3; ++axis) {
    const float nearest = point[axis] < low[axis] ? low[axis] : point[axis] > high[axis] ? high[axis] : point[axis];
    const double difference = double(point[axis]) - nearest;
    sum += difference * difference;
  }
  return sum;
}

}  // namespace

// Computes the two sort keys. `overflow_flags` must be zeroed; flag 0 is set for a coordinate out of range, and flag 1
// for a label out of range.
void compute_cluster_keys(Context context, const float* coord, const int64_t* offset, const int64_t* label,
                          int64_t count, int64_t cloud_count, double radius, int64_t* group, int64_t* cell,
                          int64_t* overflow_flags) {
  for_each(context, count, LAMBDA(int64_t i) {
    group[i] = -1;
    cell[i] = 0;
    if (label[i] < 0) return;
    if (label[i] > INT32_MAX) overflow_flags[1] = 1;
    int64_t cell_coord[3] = {};
    for (int axis = 0; axis < 3; ++axis) {
      const double scaled = coord[3 * i + axis] / radius;
      if (fabs(scaled) <= kMaxCoordinate) cell_coord[axis] = int64_t(floor(scaled / kCellEdge));
      else overflow_flags[0] = 1;
    }
    group[i] = upper_bound(offset, cloud_count - 1, i) << 31 | label[i];
    cell[i] = make_cell_key(cell_coord[0], cell_coord[1], cell_coord[2]);
  });
}
REGISTER_KERNEL(compute_cluster_keys);

// Writes the lowest row of each row's component to `root`. `coord`, `group` and `cell` are in the order of `rows`. The
// other arrays are workspaces: `cell_starts` is the index of the first point of each point's cell, and at that index
// `cell_ends`, `boxes` (count, 6) and `columns` (count, kColumnCount) describe the cell.
void find_cluster_roots(Context context, const float* coord, const int64_t* group, const int64_t* cell,
                        const int64_t* rows, int64_t count, double radius, int32_t* cell_starts, int32_t* cell_ends,
                        float* boxes, int32_t* columns, int32_t* parent, int64_t* root) {
  const SortedPoints points{group, cell, count};
  const UnionFind union_find{parent};
  const double squared_radius = radius * radius;

  for_each(context, count, LAMBDA(int64_t i) {
    if (group[i] < 0) parent[rows[i]] = rows[i];
    if (group[i] < 0 || (i > 0 && group[i - 1] == group[i] && cell[i - 1] == cell[i])) return;
    const int64_t end = points.find_lower_bound(i, group[i], cell[i] + 1);
    cell_ends[i] = end;
    for (int64_t j = i; j < end; ++j) {
      cell_starts[j] = i;
      parent[rows[j]] = rows[i];
    }
    for (int axis = 0; axis < 3; ++axis) {
      float low = coord[3 * i + axis];
      float high = low;
      for (int64_t j = i + 1; j < end; ++j) {
        const float value = coord[3 * j + axis];
        low = value < low ? value : low;
        high = value > high ? value : high;
      }
      boxes[6 * i + axis] = low;
      boxes[6 * i + 3 + axis] = high;
    }
    int64_t start = end;
    for (int column = 0; column < kColumnCount; ++column) {
      columns[i * kColumnCount + column] = start =
          points.find_lower_bound(start, group[i], cell[i] + get_column_offset(column) - 2);
    }
  });

  for_each(context, count, LAMBDA(int64_t i) {
    if (group[i] < 0) return;
    const int64_t cell_start = cell_starts[i];
    const float* point = coord + 3 * i;
    for (int column = 0; column < kColumnCount; ++column) {
      const int64_t last_key = cell[i] + get_column_offset(column) + 2;
      int64_t other = columns[cell_start * kColumnCount + column];
      for (; points.is_before(other, group[i], last_key + 1); other = cell_ends[other]) {
        if (squared_distance(point, boxes + 6 * other, boxes + 6 * other + 3) >= squared_radius) continue;
        if (union_find.find_root(rows[cell_start]) == union_find.find_root(rows[other])) continue;
        int64_t j = other;
        while (j < cell_ends[other] && squared_distance(point, coord + 3 * j, coord + 3 * j) >= squared_radius) ++j;
        if (j < cell_ends[other]) union_find.merge_sets(rows[cell_start], rows[other]);
      }
    }
  });

  for_each(context, count, LAMBDA(int64_t row) { root[row] = union_find.find_root(row); });
}
REGISTER_KERNEL(find_cluster_roots);

}  // namespace cuda_ops::BACKEND
