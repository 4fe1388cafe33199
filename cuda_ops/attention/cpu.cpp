// Patch attention without gradients. A vector's lanes are queries, so the softmax needs no horizontal operation.
#include "cuda_ops/native/simd.h"

namespace cuda_ops::cpu {
namespace {

constexpr int kMaxHeadDim = 128;
constexpr int kTileRows = 4;      // keys or channels in a register tile
constexpr int kTileVectors = 3;   // vectors of queries in a register tile
constexpr int kKeyBlock = 128;    // keys whose scores stay in the L1 cache
constexpr float kMinScore = -60;  // relative to the maximum; products of smaller weights would be subnormal

// A task is one head of one patch.
struct AttentionJob {
  const float* qkv;
  const int32_t* order;
  const int32_t* bounds;
  int heads, head_dim;
  float* out;

  // Adds to `tile[row]` the sum over `step` of `scalars[row * row_stride + step * step_stride] * vectors[step]`.
  template <int kRows, class Floats>
  static HD void accumulate_tile(const float* scalars, int row_stride, int step_stride, int step_count,
                                 const Floats (*vectors)[kTileVectors], Floats (&tile)[kRows][kTileVectors]) {
    _Pragma("GCC unroll 4") for (int step = 0; step < step_count; ++step, scalars += step_stride) {
      UNROLL for (int row = 0; row < kRows; ++row) {
        UNROLL for (int i = 0; i < kTileVectors; ++i) tile[row][i] += scalars[row * row_stride] * vectors[step][i];
      }
    }
  }

  template <int kRows, class Floats>
  static HD void add_weighted_values(const float* values, int dim, int key_count, const Floats (*weights)[kTileVectors],
                                     const Floats* rescale, Floats (*sums)[kTileVectors]) {
    Floats tile[kRows][kTileVectors] = {};
    accumulate_tile(values, 1, dim, key_count, weights, tile);
    UNROLL for (int row = 0; row < kRows; ++row) {
      UNROLL for (int i = 0; i < kTileVectors; ++i) sums[row][i] = sums[row][i] * rescale[i] + tile[row][i];
    }
  }

  // Computes the outputs of `query_count` rows, at most a tile's, with a running maximum over blocks of keys.
  template <int kLanes, int kHeadDim>
  HD void attend(const int32_t* rows, int query_count, int head, const float* keys, const float* values,
                 int key_count) const {
    using S = Simd<kLanes>;
    using Floats = typename S::Floats;
    const int dim = kHeadDim ? kHeadDim : head_dim;
    const float scale = M_LOG2E / std::sqrt(double(dim));
    const Floats min_score = S::broadcast(kMinScore);
    Floats queries[kMaxHeadDim][kTileVectors], sums[kMaxHeadDim][kTileVectors], scores[kKeyBlock][kTileVectors];
    for (int query = 0; query < kTileVectors * kLanes; ++query) {
      const float* source = qkv + (int64_t(rows[std::min(query, query_count - 1)]) * 3 * heads + head) * dim;
      for (int channel = 0; channel < dim; ++channel) {
        queries[channel][query / kLanes][query % kLanes] = source[channel] * scale;
      }
    }
    memset(sums, 0, dim * sizeof(sums[0]));
    Floats maximum[kTileVectors], total[kTileVectors] = {};
    UNROLL for (int i = 0; i < kTileVectors; ++i) maximum[i] = Floats{} - INFINITY;

    for (int first_key = 0; first_key < key_count; first_key += kKeyBlock) {
      const int count = std::min(kKeyBlock, key_count - first_key);
      Floats previous[kTileVectors], rescale[kTileVectors];
      memcpy(previous, maximum, sizeof(maximum));
      for (int key = 0; key < count; key += kTileRows) {
        Floats tile[kTileRows][kTileVectors] = {};
        accumulate_tile(keys + int64_t(first_key + key) * dim, dim, 1, dim, queries, tile);
        UNROLL for (int i = 0; i < kTileVectors; ++i) {
          UNROLL for (int row = 0; row < kTileRows; ++row) scores[key + row][i] = tile[row][i];
          const Floats tile_maximum = S::max(S::max(tile[0][i], tile[1][i]), S::max(tile[2][i], tile[3][i]));
          maximum[i] = S::max(maximum[i], tile_maximum);
        }
      }
      Floats block_total[kTileVectors] = {};
      for (int key = 0; key < count; ++key) {
        Floats weights[kTileVectors];
        UNROLL for (int i = 0; i < kTileVectors; ++i) weights[i] = S::max(min_score, scores[key][i] - maximum[i]);
        S::exp2(weights);
        UNROLL for (int i = 0; i < kTileVectors; ++i) {
          scores[key][i] = weights[i];
          block_total[i] += weights[i];
        }
      }
      UNROLL for (int i = 0; i < kTileVectors; ++i) rescale[i] = S::max(min_score, previous[i] - maximum[i]);
      S::exp2(rescale);
      UNROLL for (int i = 0; i < kTileVectors; ++i) total[i] = total[i] * rescale[i] + block_total[i];
      const float* block_values = values + int64_t(first_key) * dim;
      int channel = 0;
      for (; channel + kTileRows <= dim; channel += kTileRows) {
        add_weighted_values<kTileRows>(block_values + channel, dim, count, scores, rescale, sums + channel);
      }
      for (; channel + 2 <= dim; channel += 2) {
        add_weighted_values<2>(block_values + channel, dim, count, scores, rescale, sums + channel);
      }
      if (channel < dim) add_weighted_values<1>(block_values + channel, dim, count, scores, rescale, sums + channel);
    }

    for (int channel = 0; channel < dim; ++channel) {
      UNROLL for (int i = 0; i < kTileVectors; ++i) sums[channel][i] /= total[i];
    }
    for (int query = 0; query < query_count; ++query) {
      float* target = out + (int64_t(rows[query]) * heads + head) * dim;
      for (int channel = 0; channel < dim; ++channel) target[channel] = sums[channel][query / kLanes][query % kLanes];
    }
  }

  template <int kLanes>
  HD void run(int64_t task, float* scratch) const {
    const int32_t* patch = bounds + 4 * (task / heads);
    const int head = task % heads;
    const int start = patch[0], end = patch[1], first_key = patch[2];
    if (end <= start) return;
    // Copies of the last key fill the last tile. They change no maximum, and get no weight.
    const int key_count = end - first_key;
    const int64_t padded_count = kTileRows * ceil_div(key_count, kTileRows);
    float* keys = scratch;
    float* values = keys + padded_count * head_dim;
    for (int64_t key = 0; key < padded_count; ++key) {
      const int64_t row = order[std::min<int64_t>(first_key + key, end - 1)];
      const float* source = qkv + ((row * 3 + 1) * heads + head) * head_dim;
      std::copy_n(source, head_dim, keys + key * head_dim);
      std::copy_n(source + heads * head_dim, head_dim, values + key * head_dim);
    }
    for (int first = start; first < end; first += kTileVectors * kLanes) {
      const int count = std::min(kTileVectors * kLanes, end - first);
      if (head_dim == 16) attend<kLanes, 16>(order + first, count, head, keys, values, key_count);
      else attend<kLanes, 0>(order + first, count, head, keys, values, key_count);
    }
  }
};

}  // namespace

// `qkv` is (N, 3, heads, head_dim) and `out` (N, heads, head_dim). `Patches` describes the other arguments.
void attend_within_patches(Context context, int lanes, const float* qkv, int64_t row_count, int heads, int head_dim,
                           const int32_t* order, const int32_t* bounds, int64_t slot_count, int64_t max_length,
                           float* out) {
  if (head_dim > kMaxHeadDim) throw std::invalid_argument("head_dim must be at most 128");
  request_huge_pages(out, row_count * heads * head_dim);
  const AttentionJob job{qkv, order, bounds, heads, head_dim, out};
  for_each_task(context, lanes, slot_count * heads, 2 * (max_length + kTileRows) * head_dim, job);
}
REGISTER_KERNEL(attend_within_patches);

}  // namespace cuda_ops::cpu
