// Blending on the GPU: one warp per patch, and two adjacent pixels per lane.
#pragma once

#include "cuda_ops/rasterizer/blend.h"

namespace cuda_ops::cuda {
namespace {

using namespace splatting;

template <int N>
struct alignas(16) Features {
  float values[(N + 3) / 4 * 4];
};

// A Gaussian in registers. Its loads are issued one batch before the values are used.
template <int N>
struct PrefetchedGaussian {
  Ellipse ellipse{0, 0, 0, 0, 0, -INFINITY};
  Features<N> features{};

  __device__ void load(const BlendParams& params, uint32_t id) {
    ellipse = params.ellipses[id];
    features = *reinterpret_cast<const Features<N>*>(params.features + int64_t(id) * params.feature_width);
  }
};

// A Gaussian in shared memory, where every lane reads it.
template <int N>
struct alignas(16) StagedGaussian {
  LocalEllipse ellipse;
  float features[N];

  __device__ static StagedGaussian from_prefetched(const PrefetchedGaussian<N>& prefetched, const Patch& patch) {
    StagedGaussian staged{LocalEllipse(prefetched.ellipse, patch)};
    UNROLL
    for (int c = 0; c < N; ++c) staged.features[c] = prefetched.features.values[c];
    return staged;
  }
};

constexpr int MAX_LONG_TILES = 1024;

// Sorts work items approximately by descending size, so that no long item starts last. If `is_cumulative`, the sizes
// are values[i + 1] - values[i], and order[count] receives the number of items in size buckets above that of
// `long_threshold`. Otherwise the sizes are values[i].
__global__ void __launch_bounds__(1024)
    schedule_longest_first(const int32_t* values, bool is_cumulative, int count, int long_threshold, int32_t* order) {
  constexpr int BUCKET_COUNT = 128;  // eight per power of two
  __shared__ int sizes[BUCKET_COUNT], slots[BUCKET_COUNT];
  const auto get_size_bucket = [](int size) {
    return max(BUCKET_COUNT - 1 - (__float_as_int(size + 1.f) - __float_as_int(1.f)) / (1 << 20), 0);
  };
  const auto get_item_bucket = [=](int i) {
    return get_size_bucket(is_cumulative ? values[i + 1] - values[i] : values[i]);
  };
  if (threadIdx.x < BUCKET_COUNT) sizes[threadIdx.x] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) atomicAdd(&sizes[get_item_bucket(i)], 1);
  __syncthreads();
  if (threadIdx.x < BUCKET_COUNT) {
    int prefix_sum = 0;
    for (int k = 0; k < threadIdx.x; ++k) prefix_sum += sizes[k];
    slots[threadIdx.x] = prefix_sum;
    if (is_cumulative && threadIdx.x == get_size_bucket(long_threshold)) order[count] = min(prefix_sum, MAX_LONG_TILES);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count; i += blockDim.x) order[atomicAdd(&slots[get_item_bucket(i)], 1)] = i;
}

template <int N>
struct ForwardScratch {
  StagedGaussian<N> staged[PATCHES_PER_TILE][LANES];
  float2 exchange_buffer[PATCHES_PER_TILE][LANES];  // between the warps that share a patch
  int hit_counts[PATCHES_PER_TILE];
};

// Returns the transmittance of `count` Gaussians at a lane's two pixels, ignoring early termination.
template <int N>
__device__ float2 compute_transmittance(const StagedGaussian<N>* staged, int count, float x, float y, float max_alpha) {
  float batch_transmittance[2] = {1, 1};
#pragma unroll 4
  for (int j = 0; j < count; ++j) {
    const LocalEllipse ellipse = staged[j].ellipse;
    UNROLL
    for (int p = 0; p < 2; ++p) {
      const float log_alpha = ellipse.compute_log_alpha(x + p, y);
      if (log_alpha >= MIN_LOG_ALPHA) {
        batch_transmittance[p] -= fast_min(fast_exp2(log_alpha), max_alpha) * batch_transmittance[p];
      }
    }
  }
  return {batch_transmittance[0], batch_transmittance[1]};
}

// Reduces one value for each of a lane's two pixels over the warps of a block.
template <class Combine>
__device__ void reduce_across_warps(float2 (*exchange_buffer)[LANES], float& first, float& second, Combine combine) {
  const int lane = threadIdx.x % LANES;
  exchange_buffer[threadIdx.x / LANES][lane] = {first, second};
  __syncthreads();
  first = exchange_buffer[0][lane].x;
  second = exchange_buffer[0][lane].y;
  UNROLL
  for (int w = 1; w < PATCHES_PER_TILE; ++w) {
    first = combine(first, exchange_buffer[w][lane].x);
    second = combine(second, exchange_buffer[w][lane].y);
  }
  __syncthreads();
}

// Blends one patch with one warp or, if COOPERATIVE, with all warps of the block. Each warp then takes 32 entries of a
// batch, and the warps first exchange the transmittance of their Gaussians.
template <int N, bool RECORD, bool COOPERATIVE>
__device__ __forceinline__ void blend_patch(const BlendForwardParams& params, int patch_index,
                                            ForwardScratch<N>& scratch) {
  constexpr int BATCH_SIZE = COOPERATIVE ? PATCHES_PER_TILE * LANES : LANES;
  const int lane = threadIdx.x % LANES;
  const int warp = threadIdx.x / LANES;
  const int batch_lane = threadIdx.x % BATCH_SIZE;
  StagedGaussian<N>* staged = scratch.staged[warp];
  const Patch patch(params, patch_index);
  const float x = 2 * lane % PATCH_SIZE - PATCH_CENTER;
  const float y = 2 * lane / PATCH_SIZE - PATCH_CENTER;
  float batch_transmittance[2];  // at the start of the batch
  float transmittance[2] = {1, 1};
  float color[2][N] = {};
  int pixel_hit_counts[2] = {};
  int hit_count = 0;
  for (int p = 0; p < 2; ++p) batch_transmittance[p] = patch.get_pixel_index(params, 2 * lane + p) < 0 ? -1 : 1;

  const auto load_entry = [&](int start) {
    return start + batch_lane < patch.list_size ? params.entries[patch.list_start + start + batch_lane] : 0;
  };
  uint32_t entry = load_entry(0);
  uint32_t next_entry = load_entry(BATCH_SIZE);
  PrefetchedGaussian<N> prefetched;
  if (entry & patch.mask) prefetched.load(params, entry >> PATCHES_PER_TILE);

  for (int start = 0; start < patch.list_size; start += BATCH_SIZE) {
    if (!any_lane(batch_transmittance[0] >= MIN_TRANSMITTANCE || batch_transmittance[1] >= MIN_TRANSMITTANCE)) break;
    const uint32_t id = entry >> PATCHES_PER_TILE;
    const uint32_t overlaps_patch = entry & patch.mask;
    const uint32_t overlap_mask = __ballot_sync(ALL_LANES, overlaps_patch);
    const int slot = __popc(overlap_mask & ((1u << lane) - 1));
    const int count = __popc(overlap_mask);
    if (overlaps_patch) staged[slot] = StagedGaussian<N>::from_prefetched(prefetched, patch);
    entry = next_entry;
    next_entry = load_entry(start + 2 * BATCH_SIZE);
    if (entry & patch.mask) prefetched.load(params, entry >> PATCHES_PER_TILE);
    __syncwarp();

    float pixel_transmittance[2] = {batch_transmittance[0], batch_transmittance[1]};
    if constexpr (COOPERATIVE) {
      scratch.exchange_buffer[warp][lane] = compute_transmittance(staged, count, x, y, params.max_alpha);
      __syncthreads();
      UNROLL
      for (int w = 0; w < PATCHES_PER_TILE; ++w) {
        for (int p = 0; p < 2; ++p) {
          if (w == warp) {
            pixel_transmittance[p] = batch_transmittance[p] >= MIN_TRANSMITTANCE ? batch_transmittance[p] : -1;
          }
        }
        batch_transmittance[0] *= scratch.exchange_buffer[w][lane].x;
        batch_transmittance[1] *= scratch.exchange_buffer[w][lane].y;
      }
    }

    uint32_t contribution_mask[2] = {};  // one bit per slot
#pragma unroll 4
    for (int j = 0; j < count; ++j) {
      const StagedGaussian<N> gaussian = staged[j];
      UNROLL
      for (int p = 0; p < 2; ++p) {
        float weight;
        const float log_alpha = gaussian.ellipse.compute_log_alpha(x + p, y);
        if (!blend_gaussian(log_alpha, params.max_alpha, pixel_transmittance[p], weight)) continue;
        UNROLL
        for (int c = 0; c < N; ++c) color[p][c] += weight * gaussian.features[c];
        contribution_mask[p] |= 1u << j;
      }
    }
    for (int p = 0; p < 2; ++p) {
      if constexpr (COOPERATIVE) transmittance[p] = fast_min(transmittance[p], fabsf(pixel_transmittance[p]));
      else transmittance[p] = batch_transmittance[p] = pixel_transmittance[p];
    }
    __syncwarp();

    const uint32_t hit_mask = RECORD ? __reduce_or_sync(ALL_LANES, contribution_mask[0] | contribution_mask[1]) : 0;
    int hit_base = hit_count;
    if constexpr (COOPERATIVE) {
      if (lane == 0) scratch.hit_counts[warp] = __popc(hit_mask);
      __syncthreads();
      UNROLL
      for (int w = 0; w < PATCHES_PER_TILE; ++w) {
        hit_base = w == warp ? hit_count : hit_base;
        hit_count += scratch.hit_counts[w];
      }
    } else {
      hit_count += __popc(hit_mask);
    }
    if constexpr (RECORD) {
      if (overlaps_patch && hit_mask >> slot & 1) {
        params.hits[patch.hit_offset + hit_base + __popc(hit_mask & ((1u << slot) - 1))] = id;
      }
      for (int p = 0; p < 2; ++p) {
        if (contribution_mask[p]) pixel_hit_counts[p] = hit_base + __popc(hit_mask << __clz(contribution_mask[p]));
      }
    }
  }

  if constexpr (COOPERATIVE) {
    reduce_across_warps(scratch.exchange_buffer, transmittance[0], transmittance[1],
                        [](float a, float b) { return fast_min(a, b); });
    UNROLL
    for (int c = 0; c < N; ++c) {
      reduce_across_warps(scratch.exchange_buffer, color[0][c], color[1][c], [](float a, float b) { return a + b; });
    }
    if constexpr (RECORD) {
      float bits[2] = {__int_as_float(pixel_hit_counts[0]), __int_as_float(pixel_hit_counts[1])};
      reduce_across_warps(scratch.exchange_buffer, bits[0], bits[1],
                          [](float a, float b) { return __int_as_float(max(__float_as_int(a), __float_as_int(b))); });
      for (int p = 0; p < 2; ++p) pixel_hit_counts[p] = __float_as_int(bits[p]);
    }
    if (warp > 0) return;
  }
  if (RECORD && lane == 0) params.hit_counts[patch_index] = hit_count;
  UNROLL
  for (int p = 0; p < 2; ++p) {
    write_pixel(params, patch.get_pixel_index(params, 2 * lane + p), transmittance[p], color[p], pixel_hit_counts[p]);
  }
}

// A block processes one patch of a tile with a long list, or else a whole tile.
template <int N, bool RECORD>
__global__ void __launch_bounds__(PATCHES_PER_TILE * LANES, N <= 4 ? 8 : N <= 8 ? 5 : 4)
    blend_forward(const __grid_constant__ BlendForwardParams params) {
  __shared__ ForwardScratch<N> scratch;
  const int block = blockIdx.x;
  const int long_tile_count = params.schedule[params.tile_count()];
  if (block < PATCHES_PER_TILE * long_tile_count) {
    blend_patch<N, RECORD, true>(
        params, params.schedule[block / PATCHES_PER_TILE] * PATCHES_PER_TILE + block % PATCHES_PER_TILE, scratch);
  } else if (const int schedule_index = block - (PATCHES_PER_TILE - 1) * long_tile_count;
             schedule_index < params.tile_count()) {
    blend_patch<N, RECORD, false>(params, params.schedule[schedule_index] * PATCHES_PER_TILE + threadIdx.x / LANES,
                                  scratch);
  }
}

// Adds N floats to a 16-byte aligned row whose capacity is a multiple of 4 floats.
template <int N>
__device__ void atomic_add_row(float* row, const float* values) {
#if __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010  // CUDA 12.1 added atomicAdd(float4*)
  UNROLL
  for (int i = 0; i < N; i += 4) {
    const auto get_value = [&](int k) { return i + k < N ? values[i + k] : 0; };
    atomicAdd(reinterpret_cast<float4*>(row + i), {get_value(0), get_value(1), get_value(2), get_value(3)});
  }
#else
  UNROLL
  for (int i = 0; i < N; ++i) atomicAdd(row + i, values[i]);
#endif
}

// Processes batches of 16 hits in two phases. In the first, a lane handles two pixels and writes their contributions to
// each hit to shared memory. In the second, a lane handles one hit on half of the patch and sums the contributions.
// This costs less than half as much as a warp reduction per hit. WITH_SUMS also adds to `pixel_sums`.
template <int N, bool WITH_SUMS>
__global__ void __launch_bounds__(LANES) blend_backward(const BlendBackwardParams params) {
  constexpr int BATCH_SIZE = LANES / 2;
  __shared__ StagedGaussian<N> staged[BATCH_SIZE];
  __shared__ float4 contributions[BATCH_SIZE][LANES + 1];
  __shared__ float4 patch_grad[N][PATCH_PIXELS / 4];
  __shared__ float map_values[WITH_SUMS ? PATCH_PIXELS : 1];
  const int lane = threadIdx.x;
  const int patch_index = params.schedule[blockIdx.x];
  const int hit_slot = lane % BATCH_SIZE;
  const int half = lane / BATCH_SIZE;
  const int hit_count = params.hit_counts[patch_index];
  if (hit_count == 0) return;
  const Patch patch(params, patch_index);
  const float x = 2 * lane % PATCH_SIZE - PATCH_CENTER;
  const float y = 2 * lane / PATCH_SIZE - PATCH_CENTER;

  const auto load_hit_id = [&](int remaining_hits) {
    return remaining_hits > hit_slot ? params.hits[patch.hit_offset + remaining_hits - 1 - hit_slot] : -1;
  };
  int id = load_hit_id(hit_count);
  int next_id = load_hit_id(hit_count - BATCH_SIZE);
  PixelState state[2];
  float grad[2][N];
  UNROLL
  for (int p = 0; p < 2; ++p) {
    const int64_t pixel = patch.get_pixel_index(params, 2 * lane + p);
    state[p] = PixelState(params, pixel);
    if constexpr (WITH_SUMS) map_values[2 * lane + p] = params.get_map_value(pixel);
    UNROLL
    for (int c = 0; c < N; ++c) {
      reinterpret_cast<float*>(patch_grad[c])[2 * lane + p] = grad[p][c] = params.get_image_grad(c, pixel);
    }
  }
  PrefetchedGaussian<N> prefetched;
  if (id >= 0) prefetched.load(params, id);

  for (int remaining_hits = hit_count; remaining_hits > 0; remaining_hits -= BATCH_SIZE) {
    const StagedGaussian<N> current = StagedGaussian<N>::from_prefetched(prefetched, patch);
    const int current_id = id;
    if (half == 0) staged[hit_slot] = current;
    id = next_id;
    next_id = load_hit_id(remaining_hits - 2 * BATCH_SIZE);
    prefetched = {};
    if (id >= 0) prefetched.load(params, id);
    __syncwarp();

    const int first_contributor[2] = {remaining_hits - state[0].hit_count, remaining_hits - state[1].hit_count};
    UNROLL
    for (int j = 0; j < BATCH_SIZE; ++j) {
      const StagedGaussian<N> gaussian = staged[j];
      PixelContribution contribution[2];
      UNROLL
      for (int p = 0; p < 2; ++p) {
        float grad_weight = -state[p].suffix_dot;
        UNROLL
        for (int c = 0; c < N; ++c) grad_weight += gaussian.features[c] * grad[p][c];
        contribution[p] = blend_gaussian_backward(gaussian.ellipse.compute_log_alpha(x + p, y), params.max_alpha,
                                                  j >= first_contributor[p], grad_weight, state[p].transmittance,
                                                  state[p].suffix_dot);
      }
      contributions[j][lane] = {contribution[0].grad_log_alpha, contribution[0].weight, contribution[1].grad_log_alpha,
                                contribution[1].weight};
    }
    __syncwarp();

    Moments moments{};
    float grad_features[N] = {};
    PixelSums sums{};
    UNROLL
    for (int r = 0; r < PATCH_SIZE / 2; ++r) {
      const int row = half * PATCH_SIZE / 2 + r;
      float g[PATCH_SIZE];
      UNROLL
      for (int i = 0; i < 2; ++i) {
        const float4 left = contributions[hit_slot][4 * row + 2 * i];
        const float4 right = contributions[hit_slot][4 * row + 2 * i + 1];
        g[4 * i] = left.x;
        g[4 * i + 1] = left.z;
        g[4 * i + 2] = right.x;
        g[4 * i + 3] = right.z;
        if constexpr (WITH_SUMS) {
          const float weights[4] = {left.y, left.w, right.y, right.w};
          UNROLL
          for (int column = 4 * i; column < 4 * i + 4; ++column) {
            sums += compute_pixel_terms(CenterDerivative(current.ellipse), column - PATCH_CENTER, row - PATCH_CENTER,
                                        g[column], weights[column % 4], map_values[PATCH_SIZE * row + column]);
          }
        }
        UNROLL
        for (int c = 0; c < N; ++c) {
          const float4 d = patch_grad[c][2 * row + i];
          grad_features[c] = grad_features[c] + left.y * d.x + left.w * d.y + right.y * d.z + right.w * d.w;
        }
      }
      float sum = 0;
      float sum_x = 0;
      UNROLL
      for (int i = 0; i < PATCH_SIZE / 2; ++i) {  // symmetric pixels share their products
        const float offset = PATCH_CENTER - i;
        const float pair_sum = g[PATCH_SIZE - 1 - i] + g[i];
        sum += pair_sum;
        sum_x += offset * (g[PATCH_SIZE - 1 - i] - g[i]);
        moments.xx += offset * offset * pair_sum;
      }
      const float row_y = row - PATCH_CENTER;
      moments.one += sum;
      moments.x += sum_x;
      moments.y += row_y * sum;
      moments.xy += row_y * sum_x;
      moments.yy += row_y * row_y * sum;
    }
    const auto reduce_halves = [](float& value) { value += __shfl_xor_sync(ALL_LANES, value, BATCH_SIZE); };
    reduce_halves(moments.one);
    reduce_halves(moments.x);
    reduce_halves(moments.y);
    reduce_halves(moments.xx);
    reduce_halves(moments.xy);
    reduce_halves(moments.yy);
    UNROLL
    for (int c = 0; c < N; ++c) reduce_halves(grad_features[c]);
    if (current_id >= 0 && half == 0) {
      const EllipseGradient g = moments.to_ellipse_gradient(current.ellipse);
      const float values[6] = {g.x, g.y, g.log_opacity, g.xx, g.xy, g.yy};
      atomic_add_row<6>(&params.grad_ellipses[current_id].x, values);
      atomic_add_row<N>(params.grad_features + int64_t(current_id) * params.feature_width, grad_features);
    }
    if constexpr (WITH_SUMS) {
      sums = params.drop_repeated_weights(sums);
      float values[4] = {sums.absolute_x, sums.absolute_y, sums.weight, sums.weighted_map};
      UNROLL
      for (int k = 0; k < 4; ++k) reduce_halves(values[k]);
      if (current_id >= 0 && half == 0) atomic_add_row<4>(&params.pixel_sums[current_id].absolute_x, values);
    }
  }
}

template <int N>
void launch_blend(Context context, const BlendForwardParams& params) {
  const int tile_count = params.tile_count();
  schedule_longest_first<<<1, 1024, 0, get_stream(context)>>>(params.starts, true, tile_count,
                                                             params.long_list_threshold, params.schedule);
  const auto kernel = params.hits ? blend_forward<N, true> : blend_forward<N, false>;
  kernel<<<tile_count + (PATCHES_PER_TILE - 1) * min(tile_count, MAX_LONG_TILES), PATCHES_PER_TILE * LANES, 0,
           get_stream(context)>>>(params);
}

template <int N>
void launch_blend(Context context, const BlendBackwardParams& params) {
  const int patch_count = params.tile_count() * PATCHES_PER_TILE;
  schedule_longest_first<<<1, 1024, 0, get_stream(context)>>>(params.hit_counts, false, patch_count, 0, params.schedule);
  const auto kernel = params.pixel_sums ? blend_backward<N, true> : blend_backward<N, false>;
  kernel<<<patch_count, LANES, 0, get_stream(context)>>>(params);
}

}  // namespace
}  // namespace cuda_ops::cuda
