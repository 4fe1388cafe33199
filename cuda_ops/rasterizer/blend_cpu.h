// Blending on the CPU: one thread per patch, with the 64 pixels in vector registers.
#pragma once

#include "cuda_ops/rasterizer/blend.h"

// A loop over the pixels vectorizes only if the loops over the channels in it are fully unrolled.
#define UNROLL_CHANNELS _Pragma("GCC unroll 20")

namespace cuda_ops::cpu {
namespace {

using namespace splatting;

struct LocalCoordinates {
  alignas(64) float x[PATCH_PIXELS], y[PATCH_PIXELS];

  constexpr LocalCoordinates() : x(), y() {
    for (int p = 0; p < PATCH_PIXELS; ++p) {
      x[p] = p % PATCH_SIZE - PATCH_CENTER;
      y[p] = p / PATCH_SIZE - PATCH_CENTER;
    }
  }
};
constexpr LocalCoordinates LOCAL_COORDINATES;

template <int N>
struct StagedGaussian {
  LocalEllipse ellipse;
  float features[N];

  StagedGaussian() = default;
  HD StagedGaussian(const BlendParams& params, const Patch& patch, int64_t id)
      : ellipse(params.ellipses[id], patch) {
    memcpy(features, params.features + id * params.feature_width, sizeof features);
  }
};

constexpr int BATCH_SIZE = 32;  // Gaussians loaded together, so that their cache misses overlap

template <int N>
SIMD_CLONES void blend_patch(const BlendForwardParams& params, int patch_index) {
  const Patch patch(params, patch_index);
  alignas(64) float transmittance[PATCH_PIXELS];
  alignas(64) float color[N][PATCH_PIXELS] = {};
  alignas(64) int pixel_hit_counts[PATCH_PIXELS] = {};
  for (int p = 0; p < PATCH_PIXELS; ++p) transmittance[p] = patch.get_pixel_index(params, p) < 0 ? -1 : 1;
  const float max_alpha = params.max_alpha;
  int hit_count = 0;
  for (int list_index = 0, is_active = 1; list_index < patch.list_size && is_active;) {
    int32_t ids[BATCH_SIZE];
    int32_t count = 0;
    for (; list_index < patch.list_size && count < BATCH_SIZE; ++list_index) {
      const uint32_t entry = params.entries[patch.list_start + list_index];
      ids[count] = entry >> PATCHES_PER_TILE;
      count += (entry & patch.mask) != 0;
    }
    StagedGaussian<N> staged[BATCH_SIZE];
    for (int j = 0; j < count; ++j) staged[j] = StagedGaussian<N>(params, patch, ids[j]);

    alignas(64) uint32_t contribution_mask[PATCH_PIXELS] = {};  // one bit per Gaussian of the batch
    for (int j = 0; j < count; ++j) {
      const StagedGaussian<N> gaussian = staged[j];
      const uint32_t bit = 1u << j;
#pragma omp simd
      for (int p = 0; p < PATCH_PIXELS; ++p) {
        float weight;
        float pixel_transmittance = transmittance[p];
        const bool contributes =
            blend_gaussian(gaussian.ellipse.compute_log_alpha(LOCAL_COORDINATES.x[p], LOCAL_COORDINATES.y[p]),
                           max_alpha, pixel_transmittance, weight);
        UNROLL_CHANNELS
        for (int c = 0; c < N; ++c) color[c][p] += contributes ? weight * gaussian.features[c] : 0;
        transmittance[p] = pixel_transmittance;
        contribution_mask[p] |= bit & -uint32_t(contributes);
      }
    }
    uint32_t hit_mask = is_active = 0;
    for (int p = 0; p < PATCH_PIXELS; ++p) {
      hit_mask |= contribution_mask[p];
      is_active |= transmittance[p] > 0;
    }
    if (!params.hits) continue;
    for (int p = 0; p < PATCH_PIXELS; ++p) {
      const int last_hit_count = hit_count + __builtin_popcount(hit_mask << __builtin_clz(contribution_mask[p] | 1));
      pixel_hit_counts[p] = contribution_mask[p] ? last_hit_count : pixel_hit_counts[p];
    }
    for (; hit_mask; hit_mask &= hit_mask - 1) {
      params.hits[patch.hit_offset + hit_count++] = ids[__builtin_ctz(hit_mask)];
    }
  }
  if (params.hits) params.hit_counts[patch_index] = hit_count;
  for (int p = 0; p < PATCH_PIXELS; ++p) {
    float pixel_color[N];
    for (int c = 0; c < N; ++c) pixel_color[c] = color[c][p];
    write_pixel(params, patch.get_pixel_index(params, p), transmittance[p], pixel_color, pixel_hit_counts[p]);
  }
}

template <int N>
void launch_blend(Context context, const BlendForwardParams& params) {
#pragma omp parallel for num_threads(context.threads) schedule(dynamic, PATCHES_PER_TILE)
  for (int patch_index = 0; patch_index < params.tile_count() * PATCHES_PER_TILE; ++patch_index) {
    blend_patch<N>(params, patch_index);
  }
}

using PixelRow = float __attribute__((vector_size(PATCH_SIZE * sizeof(float)), may_alias));

HD float sum_row(const PixelRow& row) {
  using Half = float __attribute__((vector_size(sizeof(PixelRow) / 2)));
  const Half half = Half{row[0], row[1], row[2], row[3]} + Half{row[4], row[5], row[6], row[7]};
  return (half[0] + half[2]) + (half[1] + half[3]);
}

template <int N>
struct HitGradient {
  float ellipse[6], features[N];
};

// Returns one hit's sums over a patch.
HD PixelSums sum_pixels(const LocalEllipse& ellipse, const float* grad_log_alpha, const float* weight,
                        const float* map_values) {
  const CenterDerivative derivative(ellipse);
  alignas(64) float terms[4][PATCH_PIXELS];
#pragma omp simd
  for (int p = 0; p < PATCH_PIXELS; ++p) {
    const PixelSums pixel = compute_pixel_terms(derivative, LOCAL_COORDINATES.x[p], LOCAL_COORDINATES.y[p],
                                                grad_log_alpha[p], weight[p], map_values[p]);
    terms[0][p] = pixel.absolute_x;
    terms[1][p] = pixel.absolute_y;
    terms[2][p] = pixel.weight;
    terms[3][p] = pixel.weighted_map;
  }
  PixelRow columns[4] = {};
  for (int k = 0; k < 4; ++k) {
    for (int row = 0; row < PATCH_SIZE; ++row) columns[k] += reinterpret_cast<const PixelRow*>(terms[k])[row];
  }
  return {sum_row(columns[0]), sum_row(columns[1]), sum_row(columns[2]), sum_row(columns[3])};
}

// Writes the gradient of each hit of a patch to `out`, and its sums to `sums_out` unless that is null.
template <int N>
SIMD_CLONES void blend_patch_backward(const BlendBackwardParams& params, int patch_index, HitGradient<N>* out,
                                      PixelSums* sums_out) {
  const Patch patch(params, patch_index);
  const float max_alpha = params.max_alpha;
  alignas(64) float map_values[PATCH_PIXELS];
  alignas(64) float transmittance[PATCH_PIXELS], suffix_dot[PATCH_PIXELS], grad[N][PATCH_PIXELS];
  alignas(64) int pixel_hit_counts[PATCH_PIXELS];
  for (int p = 0; p < PATCH_PIXELS; ++p) {
    const int64_t pixel = patch.get_pixel_index(params, p);
    const PixelState state(params, pixel);
    transmittance[p] = state.transmittance;
    suffix_dot[p] = state.suffix_dot;
    pixel_hit_counts[p] = state.hit_count;
    map_values[p] = params.get_map_value(pixel);
    for (int c = 0; c < N; ++c) grad[c][p] = params.get_image_grad(c, pixel);
  }
  for (int remaining_hits = params.hit_counts[patch_index]; remaining_hits > 0; remaining_hits -= BATCH_SIZE) {
    const int count = remaining_hits < BATCH_SIZE ? remaining_hits : BATCH_SIZE;
    StagedGaussian<N> staged[BATCH_SIZE];
    for (int j = 0; j < count; ++j) {
      staged[j] = StagedGaussian<N>(params, patch, params.hits[patch.hit_offset + remaining_hits - 1 - j]);
    }

    // As on the GPU, the first phase stores the per-pixel contributions of each hit, and the second sums them per hit.
    alignas(64) float grad_log_alpha[BATCH_SIZE][PATCH_PIXELS], weight[BATCH_SIZE][PATCH_PIXELS];
    for (int j = 0; j < count; ++j) {
      const StagedGaussian<N> gaussian = staged[j];
#pragma omp simd
      for (int p = 0; p < PATCH_PIXELS; ++p) {
        float grad_weight = -suffix_dot[p];
        UNROLL_CHANNELS
        for (int c = 0; c < N; ++c) grad_weight += gaussian.features[c] * grad[c][p];
        const auto [g, blend_weight] = blend_gaussian_backward(
            gaussian.ellipse.compute_log_alpha(LOCAL_COORDINATES.x[p], LOCAL_COORDINATES.y[p]), max_alpha,
            remaining_hits - j <= pixel_hit_counts[p], grad_weight, transmittance[p], suffix_dot[p]);
        grad_log_alpha[j][p] = g;
        weight[j][p] = blend_weight;
      }
    }
    for (int j = 0; j < count; ++j) {
      PixelRow one{};
      PixelRow y{};
      PixelRow yy{};
      PixelRow weighted[N] = {};
      UNROLL
      for (int row = 0; row < PATCH_SIZE; ++row) {
        const auto get_row = [row](const float* pixels) { return reinterpret_cast<const PixelRow*>(pixels) + row; };
        const float row_y = row - PATCH_CENTER;
        const PixelRow g = *get_row(grad_log_alpha[j]);
        one += g;
        y += row_y * g;
        yy += row_y * row_y * g;
        UNROLL_CHANNELS
        for (int c = 0; c < N; ++c) weighted[c] += *get_row(weight[j]) * *get_row(grad[c]);
      }
      const PixelRow x = *reinterpret_cast<const PixelRow*>(LOCAL_COORDINATES.x);
      const Moments moments{sum_row(one),         sum_row(x * one), sum_row(y),
                            sum_row(x * x * one), sum_row(x * y),   sum_row(yy)};
      const EllipseGradient g = moments.to_ellipse_gradient(staged[j].ellipse);
      HitGradient<N>& result = out[remaining_hits - 1 - j];
      memcpy(result.ellipse, &g, sizeof result.ellipse);
      for (int c = 0; c < N; ++c) result.features[c] = sum_row(weighted[c]);
    }
    for (int j = 0; sums_out && j < count; ++j) {
      sums_out[remaining_hits - 1 - j] = sum_pixels(staged[j].ellipse, grad_log_alpha[j], weight[j], map_values);
    }
  }
}

// The hits' gradients are stored and then summed in a fixed order, so the result does not depend on the thread count.
template <int N>
void launch_blend(Context context, const BlendBackwardParams& params) {
  const int patch_count = params.tile_count() * PATCHES_PER_TILE;
  std::vector<int64_t> starts(patch_count + 1);
  for (int patch_index = 0; patch_index < patch_count; ++patch_index) {
    starts[patch_index + 1] = starts[patch_index] + params.hit_counts[patch_index];
  }
  static thread_local std::vector<HitGradient<N>> storage;  // reused: page faults cost more than the sums
  if (storage.size() < size_t(starts[patch_count])) storage.resize(starts[patch_count]);
  HitGradient<N>* gradients = storage.data();
  std::vector<PixelSums> hit_sums(params.pixel_sums ? starts[patch_count] : 0);

#pragma omp parallel for num_threads(context.threads) schedule(dynamic, PATCHES_PER_TILE)
  for (int patch_index = 0; patch_index < patch_count; ++patch_index) {
    blend_patch_backward<N>(params, patch_index, gradients + starts[patch_index],
                            params.pixel_sums ? hit_sums.data() + starts[patch_index] : nullptr);
  }

  int shard_count = 1;  // a power of two; runs of 256 Gaussians are assigned to the shards round-robin
  while (2 * shard_count <= context.threads) shard_count *= 2;
#pragma omp parallel for num_threads(context.threads)
  for (int shard = 0; shard < shard_count; ++shard) {
    for (int patch_index = 0; patch_index < patch_count; ++patch_index) {
      const int32_t* ids = params.hits + Patch(params, patch_index).hit_offset;
      for (int hit_index = 0; hit_index < params.hit_counts[patch_index]; ++hit_index) {
        if ((ids[hit_index] >> 8 & (shard_count - 1)) != shard) continue;
        const HitGradient<N> g = gradients[starts[patch_index] + hit_index];
        float* row = reinterpret_cast<float*>(params.grad_ellipses + ids[hit_index]);
        for (int i = 0; i < 6; ++i) row[i] += g.ellipse[i];
        for (int c = 0; c < N; ++c) {
          params.grad_features[int64_t(ids[hit_index]) * params.feature_width + c] += g.features[c];
        }
        if (params.pixel_sums) {
          params.pixel_sums[ids[hit_index]] += params.drop_repeated_weights(hit_sums[starts[patch_index] + hit_index]);
        }
      }
    }
  }
}

}  // namespace
}  // namespace cuda_ops::cpu
