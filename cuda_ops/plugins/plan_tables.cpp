// Calls the kernels in the order of cuda_ops/plan/__init__.py, for one cloud.
#include "cuda_ops/plugins/plan_tables.h"

#include <algorithm>
#include <numeric>
#include <regex>

#include "cuda_ops/native/kernel.h"

// These kernels have no headers, because Python calls them through the registry. This library has no registry.
#undef REGISTER_OVERLOAD
#define REGISTER_OVERLOAD(...) static_assert(true)
#include "cuda_ops/attention/patches.hd.cpp"
#include "cuda_ops/convolution/maps.hd.cpp"
#include "cuda_ops/voxels/voxels.hd.cpp"

namespace cuda_ops {
namespace {

const std::vector<std::string> kCurves = {"z", "z-trans", "hilbert", "hilbert-trans"};

struct Level {
  int64_t count;
  Table grid, parent, starts, neighbors, children, reverse;
};

struct Pyramid {
  std::vector<int64_t> rows;  // the points, stably sorted by voxel
  std::vector<Level> levels;
};

void check_argument(bool condition, const std::string& message) {
  if (!condition) throw std::invalid_argument(message);
}

void check_error_flags(const int64_t* error_flags) {
  check_argument(!error_flags[cpu::kNotFinite], "a coordinate is NaN or infinite");
  check_argument(!error_flags[cpu::kOutOfRange], "a cloud must lie within voxels 0 to 65535 on each axis");
}

int64_t count_points(size_t value_count) {
  check_argument(value_count > 0 && value_count % 3 == 0, "the points must be (N, 3), with N above 0");
  check_argument(value_count / 3 < 1 << 27, "the point count must be below 2^27");
  return value_count / 3;
}

Table make_table(std::vector<int64_t> shape, int32_t value = 0) {
  const int64_t size = std::accumulate(shape.begin(), shape.end(), int64_t(1), std::multiplies<>());
  return {shape, std::vector<int32_t>(size, value)};
}

Table to_table(const std::vector<int64_t>& values) {
  return {{int64_t(values.size())}, {values.begin(), values.end()}};
}

std::vector<int64_t> argsort(const std::vector<int64_t>& keys) {
  std::vector<int64_t> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return keys[a] < keys[b]; });
  return order;
}

Pyramid build_pyramid(Context context, const std::vector<int32_t>& grid, int level_count) {
  const int64_t count = count_points(grid.size());
  int64_t error_flags[3] = {};
  std::vector<int64_t> keys(count);
  cpu::compute_voxel_keys(context, grid.data(), &count, count, 1, keys.data(), error_flags);
  check_error_flags(error_flags);
  Pyramid pyramid{argsort(keys), {}};
  std::vector<int64_t> sorted_keys;
  for (int64_t row : pyramid.rows) sorted_keys.push_back(keys[row]);
  std::vector<int32_t> ranks(level_count * count);
  cpu::flag_voxel_starts(context, sorted_keys.data(), count, level_count, ranks.data());
  std::partial_sum(ranks.begin(), ranks.end(), ranks.begin());

  for (int index = 0; index < level_count; ++index) {
    const int32_t* rank = ranks.data() + index * count;
    Level level;
    level.count = rank[count - 1] - rank[0] + 1;
    level.grid = make_table({level.count, 3});
    level.parent = make_table({index ? pyramid.levels.back().count : count});
    level.starts = make_table({level.count + 1});
    cpu::build_voxel_groups(context, rank, index ? rank - count : nullptr, pyramid.rows.data(), grid.data(), count,
                            index, level.parent.values.data(), level.starts.values.data(), level.grid.values.data());
    pyramid.levels.push_back(std::move(level));
  }
  return pyramid;
}

Table build_neighbor_table(Context context, const std::vector<Level>& levels, size_t index, int size) {
  const Level& level = levels[index];
  Table table = make_table({size * size * size, level.count});
  if (index + 1 == levels.size() || size > 5) {
    cpu::search_neighbors(context, level.grid.values.data(), &level.count, level.count, 1, size, table.values.data());
  } else {
    const Level& coarse = levels[index + 1];
    cpu::derive_neighbors_from_parents(context, level.grid.values.data(), coarse.parent.values.data(),
                                       coarse.neighbors.values.data(), coarse.children.values.data(), level.count,
                                       coarse.count, size, table.values.data());
  }
  return table;
}

void build_kernel_maps(Context context, std::vector<Level>& levels) {
  for (int index = levels.size() - 1; index >= 0; --index) {
    Level& level = levels[index];
    level.neighbors = build_neighbor_table(context, levels, index, 3);
    if (index == 0) break;
    const Level& fine = levels[index - 1];
    level.children = make_table({8, level.count}, -1);
    level.reverse = make_table({8, fine.count});
    cpu::build_strided_tables(context, fine.grid.values.data(), level.parent.values.data(), fine.count, level.count,
                              level.children.values.data(), level.reverse.values.data());
  }
}

Table build_curve_order(Context context, const std::vector<Level>& levels, int index, const std::string& curve,
                        const PlanSettings& settings) {
  const Level& level = levels[index];
  const std::vector<int32_t>& finest_cells = levels[0].grid.values;
  const int32_t negated_extent = -*std::max_element(finest_cells.begin(), finest_cells.end());
  const int margin = settings.depth_margin << (settings.depth_per_level ? index : 0);
  const int curve_index = std::find(kCurves.begin(), kCurves.end(), curve) - kCurves.begin();
  std::vector<int64_t> keys(level.count);
  cpu::compute_curve_keys(context, level.grid.values.data(), &level.count, &negated_extent, level.count, 1, margin,
                          index, 1, curve_index, keys.data(), 0);
  return to_table(argsort(keys));
}

struct TableName {
  std::string kind;
  int stage;
  std::string curve;
};

TableName parse_table_name(const std::string& name) {
  static const std::regex pattern(
      "rows|stem|(?:(grid|parent|starts|neighbors|children|reverse|order)_(1[0-5]|[0-9]))"
      "(?:_((?:z|hilbert)(?:-trans)?))?");
  std::smatch match;
  const bool is_valid = std::regex_match(name, match, pattern) && (match[1] == "order") == match[3].matched &&
                        name != "children_0" && name != "reverse_0";
  check_argument(is_valid, "a plan has no table named " + name);
  if (!match[1].matched) return {name, 0, ""};
  return {match[1], std::stoi(match[2]), match[3]};
}

}  // namespace

Voxels grid_sample(const std::vector<float>& coord, double size, int threads) {
  check_argument(size > 0, "the voxel size must be positive");
  const Context context{threads, nullptr};
  const int64_t count = count_points(coord.size());
  int32_t min_cells[3] = {INT32_MAX, INT32_MAX, INT32_MAX};
  int64_t error_flags[3] = {};
  std::vector<int32_t> grid(coord.size());
  cpu::compute_voxel_cells(context, coord.data(), &count, count, 1, size, min_cells, grid.data(), error_flags);
  check_error_flags(error_flags);
  const Pyramid pyramid = build_pyramid(context, grid, 1);
  const Level& level = pyramid.levels[0];
  Voxels voxels{level.grid.values, {}, level.parent.values};
  for (int64_t voxel = 0; voxel < level.count; ++voxel) voxels.index.push_back(pyramid.rows[level.starts.values[voxel]]);
  return voxels;
}

std::map<std::string, Table> build_plan_tables(const std::vector<int32_t>& grid, const std::vector<std::string>& names,
                                               const PlanSettings& settings, int threads) {
  check_argument(settings.stem_size > 0 && settings.stem_size % 2, "stem_size must be odd and positive");
  const Context context{threads, nullptr};
  int level_count = 1;
  for (const std::string& name : names) level_count = std::max(level_count, parse_table_name(name).stage + 1);
  Pyramid pyramid = build_pyramid(context, grid, level_count);
  check_argument(pyramid.levels[0].count == int64_t(pyramid.rows.size()), "the cells of grid must be distinct");
  build_kernel_maps(context, pyramid.levels);

  std::map<std::string, Table> tables;
  for (const std::string& name : names) {
    const auto [kind, stage, curve] = parse_table_name(name);
    const Level& level = pyramid.levels[stage];
    Table& table = tables[name];
    if (kind == "rows") table = to_table(pyramid.rows);
    else if (kind == "stem") table = build_neighbor_table(context, pyramid.levels, 0, settings.stem_size);
    else if (kind == "grid") table = level.grid;
    else if (kind == "parent") table = level.parent;
    else if (kind == "starts") table = level.starts;
    else if (kind == "neighbors") table = level.neighbors;
    else if (kind == "children") table = level.children;
    else if (kind == "reverse") table = level.reverse;
    else table = build_curve_order(context, pyramid.levels, stage, curve, settings);
  }
  return tables;
}

}  // namespace cuda_ops
