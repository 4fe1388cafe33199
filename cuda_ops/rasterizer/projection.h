// Projection of one 3D Gaussian to a screen-space ellipse, and its backward pass. See reference.py.
#pragma once

#include "cuda_ops/rasterizer/algebra.h"
#include "cuda_ops/rasterizer/ellipse.h"

namespace cuda_ops::splatting {

constexpr float FRUSTUM_MARGIN = 0.15f;  // the Jacobian is clamped this fraction of the image size outside it

// The fields of `Conventions`, `Splats` and `Viewpoint` in inputs.py.
struct Conventions {
  float dilation, extent, min_coverage, far, min_radius;
  bool normalize_rotations, exact_clamp_gradient;
};

struct GaussianGeometry {
  const float *means, *scales, *rotations, *opacities, *covariances;
  bool raw, antialiased;
  float scale_modifier;
};

struct Intrinsics {
  float fx, fy, cx, cy;
};

struct Viewpoint {
  const float *world_to_camera, *world_to_clip, *position, *intrinsic_matrix;
  Intrinsics host_intrinsics;
  float near;
  int width, height;
  Conventions conventions;

  HD Intrinsics get_intrinsics() const {
    const float* k = intrinsic_matrix;
    return k ? Intrinsics{k[0], k[4], k[2], k[5]} : host_intrinsics;
  }
  HD Mat3 rotation() const {
    return {Vec3::load(world_to_camera), Vec3::load(world_to_camera + 4), Vec3::load(world_to_camera + 8)};
  }
  HD Vec3 translation() const { return Vec3::load(world_to_camera + 3, 4); }
  HD Vec3 get_ray_to(Vec3 point) const {
    return position ? point - Vec3::load(position) : point + translation() * rotation();
  }
  // Returns the rows of world_to_clip that give x, y and w.
  HD Mat3 get_clip_rows() const {
    return {Vec3::load(world_to_clip), Vec3::load(world_to_clip + 4), Vec3::load(world_to_clip + 12)};
  }
  HD Vec3 to_clip(Vec3 point) const {
    return get_clip_rows() * point + Vec3{world_to_clip[3], world_to_clip[7], world_to_clip[15]};
  }
};

struct GeometryGradient {
  Vec3 mean, scale;
  Quaternion rotation;
  float opacity;
  Mat3 covariance;
  Mat3 view_rotation;
  Vec3 view_translation;
};

// Clamps to two limits in either order. A negative focal length in `intrinsic_matrix` swaps the frustum's.
HD float clamp_between(float x, float a, float b) { return clamp(x, fast_min(a, b), fast_max(a, b)); }

// The intermediate values that the forward and backward passes share.
class Projection {
 public:
  Vec3 mean, camera_mean;  // in world and in camera coordinates

  HD Projection(const GaussianGeometry& geometry, const Viewpoint& view, int64_t i) : geometry(geometry), view(view) {
    mean = Vec3::load(geometry.means + 3 * i);
    opacity = geometry.raw ? 1 / (1 + expf(-geometry.opacities[i])) : geometry.opacities[i];
    load_covariance(i);

    const Mat3 w = view.rotation();
    camera_mean = w * mean + view.translation();
    inverse_z = 1 / camera_mean.z;
    const auto [fx, fy, cx, cy] = view.get_intrinsics();
    const float margin_x = FRUSTUM_MARGIN * view.width;
    const float margin_y = FRUSTUM_MARGIN * view.height;
    u = clamp_between(camera_mean.x * inverse_z, (-margin_x - cx) / fx, (view.width + margin_x - cx) / fx);
    v = clamp_between(camera_mean.y * inverse_z, (-margin_y - cy) / fy, (view.height + margin_y - cy) / fy);
    row_x = fx * inverse_z * (w.x - u * w.z);
    row_y = fy * inverse_z * (w.y - v * w.z);
    covariance_row_x = covariance * row_x;
    covariance_row_y = covariance * row_y;
    xx = dot(row_x, covariance_row_x);
    xy = dot(row_x, covariance_row_y);
    yy = dot(row_y, covariance_row_y);
    undilated_determinant = xx * yy - xy * xy;
    determinant = (xx + view.conventions.dilation) * (yy + view.conventions.dilation) - xy * xy;
  }

  // Returns the ellipse. Its radius is 0 if the Gaussian is culled, which includes every non-finite result.
  HD Ellipse compute_ellipse() const {
    const Conventions& conventions = view.conventions;
    Ellipse ellipse{};
    if (view.world_to_clip) {
      const Vec3 clip = view.to_clip(mean);
      ellipse.x = ((clip.x / clip.z + 1) * view.width - 1) / 2;
      ellipse.y = ((clip.y / clip.z + 1) * view.height - 1) / 2;
    } else {
      const auto [fx, fy, cx, cy] = view.get_intrinsics();
      ellipse.x = fx * camera_mean.x * inverse_z + cx - 0.5f;
      ellipse.y = fy * camera_mean.y * inverse_z + cy - 0.5f;
    }
    const float variance_y = yy + conventions.dilation;
    const float half_trace = (xx + yy) / 2 + conventions.dilation;
    const float major_variance = half_trace + sqrtf(fast_max(half_trace * half_trace - determinant, 0.1f));
    const float radius = ceilf(conventions.extent * sqrtf(major_variance));
    const bool is_valid =
        determinant > 0 && variance_y > 0 && std::isfinite(determinant + ellipse.x + ellipse.y + opacity);
    if (!is_valid || !(camera_mean.z > view.near) || camera_mean.z > conventions.far) return ellipse;
    if (get_bounding_tiles(ellipse.x, radius, view.width).empty() ||
        get_bounding_tiles(ellipse.y, radius, view.height).empty())
      return ellipse;

    ellipse.z = camera_mean.z;
    ellipse.a = sqrtf(variance_y / (2 * LN2 * determinant));
    ellipse.b = -ellipse.a * xy / variance_y;
    ellipse.c = sqrtf(1 / (2 * LN2 * variance_y));
    const float coverage =
        geometry.antialiased ? fast_max(undilated_determinant / determinant, conventions.min_coverage) : 1;
    ellipse.log_opacity = log2f(fast_max(opacity * sqrtf(coverage), 1e-30f));
    const bool is_too_small =
        conventions.min_radius > 0 &&
        compute_half_extent(fast_max(xx, yy) + conventions.dilation, ellipse.log_opacity) <= conventions.min_radius;
    ellipse.radius = is_too_small ? 0 : fast_min(radius, 1e9f);
    return ellipse;
  }

  // Returns the direction of the shortest axis in the camera frame, facing the camera.
  HD Vec3 compute_normal() const { return view.rotation() * (rotation.to_matrix() * select_normal_axis()); }

  // Adds the gradients that follow from `grad_normal`, the gradient of `compute_normal()`, to `result`.
  HD void add_normal_gradient(Vec3 grad_normal, GeometryGradient& result) const {
    const Vec3 axis = select_normal_axis();
    result.rotation = result.rotation + rotation_backward(outer_product(grad_normal * view.rotation(), axis));
    result.view_rotation = result.view_rotation + outer_product(grad_normal, rotation.to_matrix() * axis);
  }

  // `grad_z` and `grad_ray` are the gradients of camera_mean.z and of view.get_ray_to(mean) from depth and color.
  HD GeometryGradient backward(EllipseGradient g, float grad_z, Vec3 grad_ray, bool exact_clamp_gradient) const {
    const float dilation = view.conventions.dilation;
    GeometryGradient result{};
    result.opacity = geometry.raw ? g.log_opacity * (1 - opacity) : g.log_opacity / fast_max(opacity, 1e-30f);
    if (geometry.antialiased && undilated_determinant / determinant > view.conventions.min_coverage) {
      const float grad_undilated = g.log_opacity / (2 * undilated_determinant);
      const float grad_dilated = g.log_opacity / (2 * determinant);
      g.xx += grad_undilated * yy - grad_dilated * (yy + dilation);
      g.yy += grad_undilated * xx - grad_dilated * (xx + dilation);
      g.xy -= (grad_undilated - grad_dilated) * xy;
    }
    covariance_backward(
        outer_product(row_x, g.xx * row_x + g.xy * row_y) + outer_product(row_y, g.xy * row_x + g.yy * row_y), result);

    // Backward pass of the Jacobian, in which a clamped x or y is a constant, or else x / z or y / z is.
    const Mat3 w = view.rotation();
    const auto [fx, fy, cx, cy] = view.get_intrinsics();
    const Vec3 grad_x = 2 * fx * inverse_z * (g.xx * covariance_row_x + g.xy * covariance_row_y);
    const Vec3 grad_y = 2 * fy * inverse_z * (g.xy * covariance_row_x + g.yy * covariance_row_y);
    const float grad_u = -dot(grad_x, w.z);
    const float grad_v = -dot(grad_y, w.z);
    Vec3 grad_camera_mean =
        inverse_z * Vec3{u == camera_mean.x * inverse_z ? grad_u : 0, v == camera_mean.y * inverse_z ? grad_v : 0,
                         -dot(grad_x, w.x) - dot(grad_y, w.y) - 2 * (u * grad_u + v * grad_v)};
    if (exact_clamp_gradient && u != camera_mean.x * inverse_z) grad_z += inverse_z * u * grad_u;
    if (exact_clamp_gradient && v != camera_mean.y * inverse_z) grad_z += inverse_z * v * grad_v;
    grad_camera_mean.z += grad_z;
    result.view_rotation = {grad_x, grad_y, -u * grad_x - v * grad_y};

    result.mean = grad_ray;
    if (view.world_to_clip) {
      const Vec3 grad_clip =
          perspective_divide_backward(view.to_clip(mean), g.x * view.width / 2, g.y * view.height / 2);
      result.mean = result.mean + grad_clip * view.get_clip_rows();
    } else {
      grad_camera_mean = grad_camera_mean + perspective_divide_backward(camera_mean, g.x * fx, g.y * fy);
    }
    result.mean = result.mean + grad_camera_mean * w;
    if (view.position) grad_ray = {};
    result.view_rotation =
        result.view_rotation + outer_product(grad_camera_mean, mean) + outer_product(view.translation(), grad_ray);
    result.view_translation = grad_camera_mean + w * grad_ray;
    return result;
  }

 private:
  const GaussianGeometry& geometry;
  const Viewpoint& view;
  Vec3 scale{};
  Quaternion rotation{};
  float inverse_length = 1;
  float opacity;
  Mat3 covariance;
  float inverse_z, u, v;
  Vec3 row_x, row_y;                        // the Jacobian times the view's rotation
  Vec3 covariance_row_x, covariance_row_y;  // the covariance times row_x and row_y
  float xx, xy, yy, undilated_determinant, determinant;

  // Returns the gradient of p, given those of p.x / p.z and p.y / p.z.
  HD static Vec3 perspective_divide_backward(Vec3 p, float grad_x, float grad_y) {
    const float inverse = 1 / p.z;
    return inverse * Vec3{grad_x, grad_y, -(grad_x * p.x + grad_y * p.y) * inverse};
  }

  HD bool normalizes_rotation() const { return geometry.raw || view.conventions.normalize_rotations; }

  // Returns the unit vector of the first shortest axis in the Gaussian's frame, with the sign that faces the camera.
  HD Vec3 select_normal_axis() const {
    const bool is_x = scale.x <= scale.y && scale.x <= scale.z;
    const bool is_y = !is_x && scale.y <= scale.z;
    const Vec3 axis{float(is_x), float(is_y), float(!is_x && !is_y)};
    return dot(view.rotation() * (rotation.to_matrix() * axis), camera_mean) > 0 ? -1 * axis : axis;
  }

  // Returns the gradient of the input quaternion, given that of the rotation matrix.
  HD Quaternion rotation_backward(const Mat3& grad_matrix) const {
    const Quaternion grad = rotation.to_matrix_backward(grad_matrix);
    return normalizes_rotation() ? inverse_length * (grad - dot(grad, rotation) * rotation) : grad;
  }

  HD void load_covariance(int64_t i) {
    const float modifier = geometry.scale_modifier;
    if (geometry.covariances) {
      const float* c = geometry.covariances + 6 * i;
      const float modifier_squared = modifier * modifier;
      covariance = {modifier_squared * Vec3{c[0], c[1], c[2]}, modifier_squared * Vec3{c[1], c[3], c[4]},
                    modifier_squared * Vec3{c[2], c[4], c[5]}};
      return;
    }
    const float* q = geometry.rotations + 4 * i;
    rotation = {q[0], q[1], q[2], q[3]};
    scale = Vec3::load(geometry.scales + 3 * i);
    if (geometry.raw) scale = {expf(scale.x), expf(scale.y), expf(scale.z)};
    if (normalizes_rotation()) {
      inverse_length = 1 / fast_max(sqrtf(dot(rotation, rotation)), 1e-12f);
      rotation = inverse_length * rotation;
    }
    scale = modifier * scale;
    const Mat3 axes = scale_columns(rotation.to_matrix(), scale);
    covariance = {axes * axes.x, axes * axes.y, axes * axes.z};
  }

  HD void covariance_backward(const Mat3& g, GeometryGradient& result) const {
    const float modifier = geometry.scale_modifier;
    if (geometry.covariances) {
      result.covariance = {modifier * modifier * g.x, modifier * modifier * g.y, modifier * modifier * g.z};
      return;
    }
    const Mat3 r = rotation.to_matrix();
    const Mat3 grad_axes = g * scale_columns(r, 2 * scale);
    const Vec3 grad_scale = grad_axes.x * r.x + grad_axes.y * r.y + grad_axes.z * r.z;
    result.scale = geometry.raw ? scale * grad_scale : modifier * grad_scale;
    result.rotation = rotation_backward(scale_columns(grad_axes, scale));
  }
};

}  // namespace cuda_ops::splatting
