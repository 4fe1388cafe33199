// Alpha blending and its gradient: the per-pixel arithmetic shared by blend_cpu.h and blend_gpu.cuh.
//
// Patches are independent. The forward pass records each patch's hits, the Gaussians that contributed to one of its
// pixels, and the backward pass visits only those. A hit's gradient is a sum over the patch of two values per pixel
// (PixelContribution), weighted by the pixel's gradient and by its position.
#pragma once

#include "cuda_ops/native/warps.h"
#include "cuda_ops/rasterizer/ellipse.h"

namespace cuda_ops::splatting {

constexpr int PATCH_PIXELS = PATCH_SIZE * PATCH_SIZE;
constexpr float PATCH_CENTER = (PATCH_SIZE - 1) / 2.f;
constexpr float MIN_TRANSMITTANCE = 1e-4f;

// The arguments of one pass over the image. Per-channel pointers start at the pass's first channel.
struct BlendParams : TileGrid {
  int channels, feature_width;
  float max_alpha;
  const Ellipse* ellipses;
  const float *features, *background;
  const int32_t* starts;      // start of each tile's list
  float* transmittance;       // final transmittance of each pixel
  int32_t* hits;              // per patch, with its tile's list size as capacity; null if there is no backward pass
  int32_t* hit_counts;        // per patch
  int32_t* pixel_hit_counts;  // per pixel: the number of its patch's hits up to its last contributor
  int32_t* schedule;          // workspace for the processing order of the patches

  HD int64_t pixel_count() const { return int64_t(width) * height; }
  HD float get_background(int channel) const { return background && channel < channels ? background[channel] : 0; }
};

struct BlendForwardParams : BlendParams {
  const uint32_t* entries;
  float *image, *alpha;
  int long_list_threshold;  // on the GPU, a longer list gets four warps per patch
};

// A Gaussian's sums over the pixels.
struct alignas(16) PixelSums {
  float absolute_x, absolute_y;  // of the absolute values of the center's gradient
  float weight, weighted_map;    // of the blending weight, and of that times `pixel_map`

  HD void operator+=(const PixelSums& other) {
    absolute_x += other.absolute_x;
    absolute_y += other.absolute_y;
    weight += other.weight;
    weighted_map += other.weighted_map;
  }
};

struct BlendBackwardParams : BlendParams {
  const float *grad_image, *grad_alpha;
  EllipseGradient* grad_ellipses;
  float* grad_features;
  PixelSums* pixel_sums;   // null unless requested
  const float* pixel_map;  // may be null
  bool is_first_pass;

  // Every pass has the same weights, so only the first adds them to `pixel_sums`.
  HD PixelSums drop_repeated_weights(PixelSums sums) const {
    return is_first_pass ? sums : PixelSums{sums.absolute_x, sums.absolute_y, 0, 0};
  }
  HD float get_map_value(int64_t pixel) const { return pixel >= 0 && pixel_map ? pixel_map[pixel] : 0; }

  HD float get_image_grad(int channel, int64_t pixel) const {
    return pixel >= 0 && grad_image && channel < channels ? grad_image[channel * pixel_count() + pixel] : 0;
  }
};

struct Patch {
  int x, y;                   // the top-left pixel
  int list_start, list_size;  // the tile's list
  int64_t hit_offset;         // start of the patch's range in `hits`
  uint32_t mask;              // the patch's bit in a list entry

  HD Patch(const BlendParams& params, int index) {
    const int tile = index / PATCHES_PER_TILE;
    const int patch_in_tile = index % PATCHES_PER_TILE;
    x = tile % params.tile_column_count() * TILE_SIZE + patch_in_tile % 2 * PATCH_SIZE;
    y = tile / params.tile_column_count() * TILE_SIZE + patch_in_tile / 2 * PATCH_SIZE;
    list_start = params.starts[tile];
    list_size = params.starts[tile + 1] - list_start;
    hit_offset = int64_t(list_start) * PATCHES_PER_TILE + int64_t(list_size) * patch_in_tile;
    mask = 1u << patch_in_tile;
  }

  // Returns the image index of the patch's pixel p, or -1 if it is outside the image.
  HD int64_t get_pixel_index(const BlendParams& params, int p) const {
    const int column = x + p % PATCH_SIZE;
    const int row = y + p / PATCH_SIZE;
    return column < params.width && row < params.height ? int64_t(row) * params.width + column : -1;
  }
};

// An ellipse in coordinates relative to the center of a patch.
struct LocalEllipse {
  float u, a, b, v, c, log_opacity;

  LocalEllipse() = default;
  HD LocalEllipse(const Ellipse& ellipse, const Patch& patch)
      : a(ellipse.a), b(ellipse.b), c(ellipse.c), log_opacity(ellipse.log_opacity) {
    const float dx = patch.x + PATCH_CENTER - ellipse.x;
    const float dy = patch.y + PATCH_CENTER - ellipse.y;
    u = fmaf(a, dx, b * dy);
    v = c * dy;
  }

  HD float compute_log_alpha(float x, float y) const {
    const float residual_x = u + b * y + a * x;
    const float residual_y = v + c * y;
    return log_opacity - residual_y * residual_y - residual_x * residual_x;
  }
};

// The inverse covariance times a pixel's offset from the center. It is linear in the local coordinates, and is the
// gradient of ln(alpha) with respect to the center.
struct CenterDerivative {
  float x, y;        // at the center of the patch
  float xx, xy, yy;  // the inverse covariance

  HD explicit CenterDerivative(const LocalEllipse& ellipse) {
    const float k = 2 * LN2;
    xx = k * ellipse.a * ellipse.a;
    xy = k * ellipse.a * ellipse.b;
    yy = k * (ellipse.b * ellipse.b + ellipse.c * ellipse.c);
    x = k * ellipse.a * ellipse.u;
    y = k * (ellipse.b * ellipse.u + ellipse.c * ellipse.v);
  }
};

// Blends the next Gaussian into a pixel, front to back. Returns whether it contributes; if so, `weight` is its blending
// weight. A negative `transmittance` marks a terminated pixel.
HD bool blend_gaussian(float log_alpha, float max_alpha, float& transmittance, float& weight) {
  weight = fast_min(fast_exp2(log_alpha), max_alpha) * transmittance;
  const float remaining = transmittance - weight;
  const bool above_threshold = log_alpha >= MIN_LOG_ALPHA;
  const bool contributes = above_threshold & (remaining >= MIN_TRANSMITTANCE);
  const float updated = contributes ? remaining : -fabsf(transmittance);
  transmittance = above_threshold ? updated : transmittance;
  return contributes;
}

template <int N>
HD void write_pixel(const BlendForwardParams& params, int64_t pixel, float transmittance, const float (&color)[N],
                    int hit_count) {
  if (pixel < 0) return;
  transmittance = fabsf(transmittance);
  UNROLL
  for (int c = 0; c < N; ++c) {
    if (c < params.channels) {
      params.image[c * params.pixel_count() + pixel] = color[c] + transmittance * params.get_background(c);
    }
  }
  params.alpha[pixel] = 1 - transmittance;
  if (params.hits) {
    params.transmittance[pixel] = transmittance;
    params.pixel_hit_counts[pixel] = hit_count;
  }
}

// The state of a pixel in the back-to-front backward pass.
struct PixelState {
  float transmittance;
  float suffix_dot;  // dot(pixel gradient, color composited from everything behind the current Gaussian)
  int hit_count;

  PixelState() = default;
  HD PixelState(const BlendBackwardParams& params, int64_t pixel) : transmittance(0), suffix_dot(0), hit_count(0) {
    if (pixel < 0) return;
    transmittance = params.transmittance[pixel];
    hit_count = params.pixel_hit_counts[pixel];
    for (int c = 0; c < params.channels; ++c) suffix_dot += params.get_background(c) * params.get_image_grad(c, pixel);
    if (params.grad_alpha) suffix_dot -= params.grad_alpha[pixel];
  }
};

struct PixelContribution {
  float grad_log_alpha, weight;
};

// Removes the farthest remaining Gaussian from a pixel. `grad_weight` is dot(pixel gradient, its color) minus
// `suffix_dot`. The gradient of the `max_alpha` clamp is straight-through.
HD PixelContribution blend_gaussian_backward(float log_alpha, float max_alpha, bool contributed, float grad_weight,
                                             float& transmittance, float& suffix_dot) {
  const float exp_alpha = fast_exp2(log_alpha);
  const float unclamped = contributed & (log_alpha >= MIN_LOG_ALPHA) ? exp_alpha : 0;
  const float alpha = fast_min(unclamped, max_alpha);
  transmittance *= fast_reciprocal(1 - alpha);
  suffix_dot += alpha * grad_weight;
  return {unclamped * transmittance * grad_weight, alpha * transmittance};
}

// Returns the terms that the pixel at the local coordinates (x, y) adds to a Gaussian's sums.
HD PixelSums compute_pixel_terms(const CenterDerivative& q, float x, float y, float grad_log_alpha, float weight,
                                 float map_value) {
  return {fabsf(grad_log_alpha * (q.x + q.xy * y + q.xx * x)), fabsf(grad_log_alpha * (q.y + q.yy * y + q.xy * x)),
          weight, weight * map_value};
}

// Sums of grad_log_alpha over a patch, times powers of the local coordinates.
struct Moments {
  float one, x, y, xx, xy, yy;

  // With q a pixel's CenterDerivative, the center's gradient is the sum of g q, and the covariance's that of g q q' / 2.
  HD EllipseGradient to_ellipse_gradient(const LocalEllipse& ellipse) const {
    const auto [qx, qy, qxx, qxy, qyy] = CenterDerivative(ellipse);
    const float gx = qx * one + qxx * x + qxy * y;
    const float gy = qy * one + qxy * x + qyy * y;
    const float gx_x = qx * x + qxx * xx + qxy * xy;
    const float gx_y = qx * y + qxx * xy + qxy * yy;
    const float gy_x = qy * x + qxy * xx + qyy * xy;
    const float gy_y = qy * y + qxy * xy + qyy * yy;
    return {gx,
            gy,
            one,
            (qx * gx + qxx * gx_x + qxy * gx_y) / 2,
            (qy * gx + qxy * gx_x + qyy * gx_y) / 2,
            (qy * gy + qxy * gy_x + qyy * gy_y) / 2,
            {}};
  }
};

}  // namespace cuda_ops::splatting
