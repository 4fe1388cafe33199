// The per-Gaussian passes. A warp processes 32 Gaussians, and reads or writes their wide rows as one contiguous range.
#include "cuda_ops/adam/adam.h"
#include "cuda_ops/rasterizer/harmonics.h"
#include "cuda_ops/rasterizer/lists.h"
#include "cuda_ops/rasterizer/projection.h"

namespace cuda_ops::BACKEND {
namespace {

using namespace splatting;

enum DepthMode { NO_DEPTH, DEPTH_Z, DEPTH_INVERSE };

struct SceneParams {
  static constexpr int CHUNK_SIZE = 32;
  GaussianGeometry geometry;
  Viewpoint view;
  const float *sh_dc, *sh;  // degree 0 is in sh_dc, or else starts each row of sh
  int sh_width, sh_degree;  // floats in a row of sh; the active degree, or -1 for precomputed colors
  int depth, depth_channel;
  int normal_channel;  // the first of three, or -1
  int channel_count, feature_width;
  float* features;  // the blended channels: color, depth, normal, and `Splats.features`
  int32_t* radii;

  LANE_FUNCTION bool any_visible(int64_t first, int size, int lane) const {
    bool is_visible = false;
    for (int j = lane; j < size; j += LANES) is_visible |= radii[first + j] > 0;
    return any_lane(is_visible);
  }
  LANE_FUNCTION void load_harmonics(float* scratch, int64_t first, int size, int lane) const {
    if (sh_degree > 0 || !sh_dc) copy_to_scratch(scratch, sh + first * sh_width, size * sh_width, lane);
  }
  HD int sh_rest_offset() const { return sh_dc ? 0 : 3; }
};

// Computes the ellipses, and counts the list entries of those with a compact footprint.
struct ProjectJob : SceneParams {
  static constexpr int CHUNK_SIZE = 64;
  struct Scratch {};
  Ellipse* ellipses;
  TileLists lists;

  LANE_FUNCTION void operator()(int64_t first, int size, int lane, Scratch&) const {
    for (int j = lane; j < size; j += LANES) project_gaussian(first + j);
  }

  LANE_FUNCTION void project_gaussian(int64_t i) const {
    const Projection projection(geometry, view, i);
    const Ellipse ellipse = projection.compute_ellipse();
    const float z = projection.camera_mean.z;
    radii[i] = ellipse.radius;
    if (!(ellipse.radius > 0)) return;
    ellipses[i] = ellipse;
    if (depth) features[feature_width * i + depth_channel] = depth == DEPTH_Z ? z : 1 / z;
    if (normal_channel >= 0) projection.compute_normal().store(features + feature_width * i + normal_channel);

    const Footprint footprint(ellipse, view.width, view.height);
    const Range rows = footprint.rows;
    const Range columns = footprint.columns;
    CompactFootprint compact{0, rows.first * lists.tile_column_count() + columns.first, z};
    if (rows.size() > CompactFootprint::MAX_SIDE_TILES || columns.size() > CompactFootprint::MAX_SIDE_TILES) {
      lists.large_ids[fetch_add(lists.large_count, 1)] = i;
    } else {
      const auto make_row_mask = [&](Range patches) {
        return ((1u << patches.size()) - 1) << (patches.first - 2 * columns.first) % 8u;
      };
      for (int y = rows.first; y < rows.end; ++y) {
        const TileRow row = footprint.get_tile_row(y);
        compact.patches |= uint64_t(make_row_mask(row.upper) | make_row_mask(row.lower) << 8) << 16 * (y - rows.first);
      }
    }
    lists.compact_footprints[i] = compact;
    insert_compact_footprint(lists, compact, i);
  }
};

struct ShadeJob : SceneParams {
  struct alignas(16) FeatureRow {
    float red, green, blue, next_channel;
  };
  struct alignas(16) Scratch {
    float sh[CHUNK_SIZE * 3 * MAX_SH_COEFFICIENTS];
  };
  int64_t count, stride;

  LANE_FUNCTION void operator()(int64_t first, int, int lane, Scratch& scratch) const {
    for (; first < count; first += stride) {
      const int size = count - first < CHUNK_SIZE ? count - first : CHUNK_SIZE;
      if (any_visible(first, size, lane)) shade_chunk(first, size, lane, scratch);
    }
  }

  LANE_FUNCTION void shade_chunk(int64_t first, int size, int lane, Scratch& scratch) const {
    Vec3 means[CHUNK_SIZE / LANES], dc_terms[CHUNK_SIZE / LANES];  // loaded concurrently with the harmonics
    for (int k = 0; k < CHUNK_SIZE / LANES && k * LANES + lane < size; ++k) {
      const int64_t i = first + k * LANES + lane;
      means[k] = Vec3::load(geometry.means + 3 * i);
      dc_terms[k] = Vec3::load(sh_dc ? sh_dc + 3 * i : sh + sh_width * i);
    }
    load_harmonics(scratch.sh, first, size, lane);
    for (int k = 0; k < CHUNK_SIZE / LANES && k * LANES + lane < size; ++k) {
      const int j = k * LANES + lane;
      if (radii[first + j] == 0) continue;
      const Vec3 color = evaluate_sh_color(sh_degree, view.get_ray_to(means[k]), dc_terms[k],
                                           scratch.sh + j * sh_width + sh_rest_offset());
      float* row = features + feature_width * (first + j);
      *reinterpret_cast<FeatureRow*>(row) = {color.x, color.y, color.z, channel_count > 3 ? row[3] : 0};
    }
  }
};

// Only if EXTENDED does it support normals and `exact_clamp_gradient`, which need more registers.
template <bool EXTENDED>
struct ProjectBackwardJob : SceneParams {
  struct alignas(16) Scratch {  // the gradients of CHUNK_SIZE Gaussians, in the tensors' layout
    float means[CHUNK_SIZE * 3], scales[CHUNK_SIZE * 3], opacities[CHUNK_SIZE], sh_dc[CHUNK_SIZE * 3];
    Quaternion rotations[CHUNK_SIZE];
    float sh[CHUNK_SIZE * 3 * MAX_SH_COEFFICIENTS];
  };
  const EllipseGradient* grad_ellipses;
  const float* grad_features;
  float *grad_covariances, *grad_view, *statistics;
  GradientSink means_sink, scales_sink, rotations_sink, opacities_sink, sh_dc_sink, sh_sink;

  LANE_FUNCTION void operator()(int64_t first, int size, int lane, Scratch& scratch) const {
    if (any_visible(first, size, lane)) load_harmonics(scratch.sh, first, size, lane);
    for (int j = lane; j < size; j += LANES) compute_gradients(first + j, j, scratch);
    sync_lanes();
    sh_sink.write_gradient(sh_width * first, sh_width * size, lane, scratch.sh);
    sh_dc_sink.write_gradient(3 * first, 3 * size, lane, scratch.sh_dc);
    means_sink.write_gradient(3 * first, 3 * size, lane, scratch.means);
    scales_sink.write_gradient(3 * first, 3 * size, lane, scratch.scales);
    rotations_sink.write_gradient(4 * first, 4 * size, lane, reinterpret_cast<const float*>(scratch.rotations));
    opacities_sink.write_gradient(first, size, lane, scratch.opacities);
  }

  LANE_FUNCTION void compute_gradients(int64_t i, int j, Scratch& scratch) const {
    float* row = scratch.sh + j * sh_width;
    int written_count = 0;
    GeometryGradient grad{};
    Vec3 grad_color{};
    Vec3 grad_ray{};
    if (radii[i] > 0) {
      const EllipseGradient grad_ellipse = grad_ellipses[i];
      const float* grad_row = grad_features + feature_width * i;
      if (statistics) update_statistics(statistics + 3 * i, grad_ellipse, radii[i]);
      if (sh_degree >= 0) {
        grad_color = mask_clamped_grad(Vec3::load(features + feature_width * i), Vec3::load(grad_row));
        const Vec3 ray = view.get_ray_to(Vec3::load(geometry.means + 3 * i));
        grad_ray = evaluate_sh_color_backward(sh_degree, ray, grad_color, row + sh_rest_offset());
        written_count = sh_rest_offset() + 3 * sh_degree * (sh_degree + 2);
      }
      const Projection projection(geometry, view, i);
      float grad_z = depth ? grad_row[depth_channel] : 0;
      if (depth == DEPTH_INVERSE) grad_z /= -projection.camera_mean.z * projection.camera_mean.z;
      grad = projection.backward(grad_ellipse, grad_z, grad_ray, EXTENDED && view.conventions.exact_clamp_gradient);
      if (EXTENDED && normal_channel >= 0) projection.add_normal_gradient(Vec3::load(grad_row + normal_channel), grad);
    }
    for (int k = written_count; k < sh_width; ++k) row[k] = 0;
    (SH_C0 * grad_color).store(sh_dc ? scratch.sh_dc + 3 * j : row);
    grad.mean.store(scratch.means + 3 * j);
    grad.scale.store(scratch.scales + 3 * j);
    scratch.rotations[j] = grad.rotation;
    scratch.opacities[j] = grad.opacity;
    if (grad_covariances) {
      const Mat3& g = grad.covariance;
      Vec3{g.x.x, 2 * g.x.y, 2 * g.x.z}.store(grad_covariances + 6 * i);
      Vec3{g.y.y, 2 * g.y.z, g.z.z}.store(grad_covariances + 6 * i + 3);
    }
    if (grad_view) {
      float* out = grad_view + 12 * i;
      grad.view_rotation.x.store(out);
      grad.view_rotation.y.store(out + 4);
      grad.view_rotation.z.store(out + 8);
      out[3] = grad.view_translation.x;
      out[7] = grad.view_translation.y;
      out[11] = grad.view_translation.z;
    }
  }

  LANE_FUNCTION void update_statistics(float* row, const EllipseGradient& grad, int radius) const {
    const float x = grad.x * view.width / 2;
    const float y = grad.y * view.height / 2;
    row[0] += fast_sqrt(x * x + y * y);
    row[1] += 1;
    row[2] = fast_max(row[2], radius);
  }
};

}  // namespace

// The values of `RasterizerPipeline.scene_arguments` in stages.py.
#define SCENE_PARAMETERS                                                                                              \
  int64_t count, float *means, float *scales, float *rotations, float *opacities, float *sh_dc, float *sh,            \
      const float *covariances, bool raw, bool antialiased, float scale_modifier, int sh_width, int sh_degree,        \
      const float *world_to_camera, const float *world_to_clip, const float *position, const float *intrinsic_matrix, \
      float fx, float fy, float cx, float cy, float near, int width, int height, float dilation, float extent,        \
      float min_coverage, float far, float min_radius, bool normalize_rotations, bool exact_clamp_gradient,           \
      int depth, int depth_channel, int normal_channel, int channel_count, int feature_width, float *features,        \
      int32_t *radii
#define MAKE_SCENE_PARAMS                                                                                             \
  SceneParams {                                                                                                       \
    {means, scales, rotations, opacities, covariances, raw, antialiased, scale_modifier},                             \
        {world_to_camera, world_to_clip, position, intrinsic_matrix, {fx, fy, cx, cy}, near, width, height,           \
         {dilation, extent, min_coverage, far, min_radius, normalize_rotations, exact_clamp_gradient}},               \
        sh_dc, sh, sh_width, sh_degree, depth, depth_channel, normal_channel, channel_count, feature_width,           \
        features, radii                                                                                               \
  }

// Writes the ellipses, features and radii, counts the TileLists in `buffer`, and returns their entry count. If
// `side_warps` is not 0, that many warps compute the colors on `side_stream`, and the caller must wait for that stream.
int64_t splat_project(Context context, SCENE_PARAMETERS, float* ellipses, int32_t* buffer, int32_t* starts,
                      int64_t side_stream, int side_warps) {
  const TileLists lists(buffer, count, width, height);
  const size_t counter_bytes =
      (lists.large_count_deltas + lists.tile_count() + 1 - lists.large_count) * sizeof(int32_t);
#ifdef __CUDACC__
  check_cuda(cudaMemsetAsync(lists.large_count, 0, counter_bytes, get_stream(context)));
#else
  memset(lists.large_count, 0, counter_bytes);
#endif
  const ProjectJob project_job{MAKE_SCENE_PARAMS, reinterpret_cast<Ellipse*>(ellipses), lists};
  for_each_chunk(context, count, project_job);
  insert_large_footprints(context, lists, project_job.ellipses);
  const Context shade_context = side_warps ? Context{context.threads, reinterpret_cast<void*>(side_stream)} : context;
  const int64_t stride = (side_warps ? side_warps : ceil_div(count, ShadeJob::CHUNK_SIZE)) * ShadeJob::CHUNK_SIZE;
  return compute_list_starts(context, lists, starts, shade_context, [&] {
    if (sh_degree >= 0) for_each_chunk(shade_context, stride, ShadeJob{MAKE_SCENE_PARAMS, count, stride});
  });
}
REGISTER_KERNEL(splat_project);

void splat_project_backward(Context context, SCENE_PARAMETERS, const float* grad_ellipses, const float* grad_features,
                            float* grad_covariances, float* grad_view, float* statistics, SINK_PARAMETERS(means),
                            SINK_PARAMETERS(scales), SINK_PARAMETERS(rotations), SINK_PARAMETERS(opacities),
                            SINK_PARAMETERS(sh_dc), SINK_PARAMETERS(sh)) {
  const auto run_job = [&](auto is_extended) {
    for_each_chunk(context, count,
                   ProjectBackwardJob<decltype(is_extended)::value>{
                       MAKE_SCENE_PARAMS, reinterpret_cast<const EllipseGradient*>(grad_ellipses), grad_features,
                       grad_covariances, grad_view, statistics, MAKE_SINK(means), MAKE_SINK(scales),
                       MAKE_SINK(rotations), MAKE_SINK(opacities), MAKE_SINK(sh_dc), MAKE_SINK(sh)});
  };
  if (normal_channel >= 0 || exact_clamp_gradient) run_job(std::true_type());
  else run_job(std::false_type());
}
REGISTER_KERNEL(splat_project_backward);

// Converts the ellipses to the tensors of `ProjectedGaussians` in stages.py. A Gaussian whose alpha reaches 1 / 255
// nowhere in the image gets zeros.
void splat_describe_ellipses(Context context, int64_t count, int width, int height, const float* ellipses,
                             const int32_t* radii, float* centers, float* depths, float* conics, float* opacities,
                             int32_t* half_extents) {
  for_each(context, count, LAMBDA(int64_t i) {
    Ellipse e{};
    float extent_x = 0;
    float extent_y = 0;
    if (radii[i] > 0) {
      e = reinterpret_cast<const Ellipse*>(ellipses)[i];
      const float variance_y = 1 / (2 * LN2 * e.c * e.c);
      extent_x = compute_half_extent(variance_y * (e.b * e.b + e.c * e.c) / (e.a * e.a), e.log_opacity);
      extent_y = compute_half_extent(variance_y, e.log_opacity);
    }
    const float x = e.x + 0.5f;
    const float y = e.y + 0.5f;
    const bool is_visible = extent_x > 0 && extent_y > 0 && x + extent_x > 0 && x - extent_x < width &&
                            y + extent_y > 0 && y - extent_y < height;
    if (!is_visible) e = {};
    centers[2 * i] = is_visible ? x : 0;
    centers[2 * i + 1] = is_visible ? y : 0;
    depths[i] = e.z;
    (2 * LN2 * Vec3{e.a * e.a, e.a * e.b, e.b * e.b + e.c * e.c}).store(conics + 3 * i);
    opacities[i] = is_visible ? exp2f(e.log_opacity) : 0;
    half_extents[2 * i] = is_visible ? fast_min(extent_x, 1e9f) : 0;
    half_extents[2 * i + 1] = is_visible ? fast_min(extent_y, 1e9f) : 0;
  });
}
REGISTER_KERNEL(splat_describe_ellipses);

}  // namespace cuda_ops::BACKEND
