// `aggregate` with positions, in one pass forward and one backward. A thread processes four channels of one row's
// edges. Those channels share one weight (kWeights is 1), or take four consecutive weights.
#include <cuda_bf16.h>

#include "cuda_ops/edges/edges.h"

namespace cuda_ops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWidth = 4;
constexpr int kEdgeBatch = 4;  // edges that are loaded before any is used

template <class T>
using Stored = Pack<std::conditional_t<std::is_same_v<T, BFloat16>, __nv_bfloat16, T>, kWidth>;

template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint4, uint2>;

// Per-edge matrices bypass the caches, which leaves those to the rows that several edges share.
template <class T>
__device__ Stored<T> load_streaming(const T* address) {
  const Bits<T> bits = __ldcs(reinterpret_cast<const Bits<T>*>(address));
  return reinterpret_cast<const Stored<T>&>(bits);
}

template <class T>
__device__ void store_streaming(T* address, const Stored<T>& pack) {
  __stcs(reinterpret_cast<Bits<T>*>(address), reinterpret_cast<const Bits<T>&>(pack));
}

template <class T>
struct Aggregation {
  const T *feat, *position;
  const float* weight;
  EdgeEndpoints sources;
  int64_t row_count;
  int k, group_count, inner, channels;

  Aggregation(const T* feat, int64_t feat_row_count, const T* position, const float* weight, const int64_t* index,
              int64_t row_count, int k, int outer, int group_count, int inner)
      : feat(feat), position(position), weight(weight), sources(index, feat_row_count, 0), row_count(row_count), k(k),
        group_count(group_count), inner(inner), channels(outer * group_count * inner) {}

  int64_t count_blocks() const { return ceil_div(row_count * channels, kWidth * kThreads); }
};

// One thread's channels of one row. Threads past the last row repeat it, to take part in shuffles.
template <class T, int kWeights>
struct RowEdges {
  const Aggregation<T>& params;
  int64_t row;
  int channel, group;
  bool is_valid;

  __device__ RowEdges(const Aggregation<T>& params) : params(params) {
    const int64_t element = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kWidth;
    row = element / params.channels;
    channel = element - row * params.channels;
    group = channel / params.inner % params.group_count;
    is_valid = row < params.row_count;
    row = is_valid ? row : params.row_count - 1;
  }

  // Calls `visit(edge, source row, weights, feat + position)` for each edge. The last is zero unless kLoadValues.
  template <bool kLoadValues, class Visit>
  __device__ void for_each_edge(Visit visit) const {
    const int64_t end = (row + 1) * params.k;
    for (int64_t first = row * params.k; first < end; first += kEdgeBatch) {
      int64_t sources[kEdgeBatch];
      Pack<float, kWeights> weights[kEdgeBatch];
      Stored<T> positions[kEdgeBatch] = {}, feats[kEdgeBatch] = {};
#pragma unroll
      for (int i = 0; i < kEdgeBatch; ++i) {
        const int64_t edge = min(first + i, end - 1);
        sources[i] = params.sources.index[edge];
        weights[i] = Pack<float, kWeights>::load(params.weight + edge * params.group_count + group);
        if (kLoadValues) positions[i] = load_streaming(params.position + edge * params.channels + channel);
      }
      bool has_valid_indices = true;
#pragma unroll
      for (int i = 0; i < kEdgeBatch; ++i) has_valid_indices &= params.sources.is_valid(sources[i]);
      EdgeEndpoints::assert_valid(has_valid_indices);  // once, so that the loads above overlap
#pragma unroll
      for (int i = 0; i < kEdgeBatch; ++i) {
        if (kLoadValues && sources[i] >= 0) {
          feats[i] = *reinterpret_cast<const Stored<T>*>(params.feat + sources[i] * params.channels + channel);
        }
      }
#pragma unroll
      for (int i = 0; i < kEdgeBatch; ++i) {
        float values[kWidth];
        for (int j = 0; j < kWidth; ++j) values[j] = float(feats[i].values[j]) + float(positions[i].values[j]);
        if (first + i < end) visit(first + i, sources[i], weights[i].values, values);
      }
    }
  }
};

template <class T, int kWeights>
__global__ __launch_bounds__(kThreads) void aggregate_kernel(const Aggregation<T> params, T* out) {
  const RowEdges<T, kWeights> edges(params);
  float sums[kWidth] = {};
  edges.template for_each_edge<true>([&](int64_t, int64_t, const float* weights, const float* values) {
    for (int j = 0; j < kWidth; ++j) sums[j] += weights[j % kWeights] * values[j];
  });
  Stored<T> result;
  for (int j = 0; j < kWidth; ++j) result.values[j] = sums[j];
  if (edges.is_valid) store_streaming(out + edges.row * params.channels + edges.channel, result);
}

// The threads that use the same weights differ in the `shared_bits` of their index.
template <class T, int kWeights, bool kHasWeightGradient>
__global__ __launch_bounds__(kThreads) void aggregate_backward_kernel(const Aggregation<T> params, const T* grad,
                                                                      int shared_bits, float* grad_feat,
                                                                      T* grad_position, float* grad_weight) {
  const RowEdges<T, kWeights> edges(params);
  const Stored<T> grad_row = load_streaming(grad + edges.row * params.channels + edges.channel);
  edges.template for_each_edge<kHasWeightGradient>([&](int64_t edge, int64_t source, const float* weights,
                                                       const float* values) {
    Pack<float, kWidth> grad_value;
    Stored<T> rounded;
    Pack<float, kWeights> sums = {};
    for (int j = 0; j < kWidth; ++j) {
      rounded.values[j] = grad_value.values[j] = weights[j % kWeights] * float(grad_row.values[j]);
      sums.values[j % kWeights] += values[j] * float(grad_row.values[j]);
    }
    if (edges.is_valid && grad_position)
      store_streaming(grad_position + edge * params.channels + edges.channel, rounded);
    if (edges.is_valid && grad_feat && source >= 0) {
      atomic_add_pack(grad_feat + source * params.channels + edges.channel, grad_value);
    }
    if constexpr (kHasWeightGradient) {
#pragma unroll
      for (int bit = 1; bit < 32; bit *= 2) {
        if (!(shared_bits & bit)) continue;
        for (float& sum : sums.values) sum += __shfl_xor_sync(~0u, sum, bit);
      }
      if (!edges.is_valid || threadIdx.x & shared_bits & 31) return;
      float* destination = grad_weight + edge * params.group_count + edges.group;
      if (shared_bits >= 32) atomic_add_pack(destination, sums);
      else *reinterpret_cast<Pack<float, kWeights>*>(destination) = sums;
    }
  });
}

}  // namespace

// Rows are (outer, group_count, inner). See `can_fuse` in aggregation.py for the layouts that are supported.
template <class T>
void aggregate(Context context, const T* feat, int64_t feat_row_count, const T* position, const float* weight,
               const int64_t* index, int64_t row_count, int k, int outer, int group_count, int inner, T* out) {
  const Aggregation<T> params(feat, feat_row_count, position, weight, index, row_count, k, outer, group_count, inner);
  const auto kernel = inner == 1 ? aggregate_kernel<T, kWidth> : aggregate_kernel<T, 1>;
  kernel<<<params.count_blocks(), kThreads, 0, get_stream(context)>>>(params, out);
}
REGISTER_OVERLOAD(aggregate, aggregate<float>);
REGISTER_OVERLOAD(aggregate, aggregate<BFloat16>);

// A null gradient is skipped.
template <class T>
void aggregate_backward(Context context, const T* feat, int64_t feat_row_count, const T* position, const float* weight,
                        const int64_t* index, int64_t row_count, int k, int outer, int group_count, int inner,
                        const T* grad, float* grad_feat, T* grad_position, float* grad_weight) {
  const Aggregation<T> params(feat, feat_row_count, position, weight, index, row_count, k, outer, group_count, inner);
  const int shared_bits = (inner == 1 ? params.channels - group_count : inner - kWidth) / kWidth;
  const cudaStream_t stream = get_stream(context);
  if (grad_feat) check_cuda(cudaMemsetAsync(grad_feat, 0, feat_row_count * params.channels * sizeof(float), stream));
  if (grad_weight && shared_bits >= 32) {
    check_cuda(cudaMemsetAsync(grad_weight, 0, row_count * k * group_count * sizeof(float), stream));
  }
  const auto kernel = inner == 1 ? grad_weight ? aggregate_backward_kernel<T, kWidth, true>
                                               : aggregate_backward_kernel<T, kWidth, false>
                      : grad_weight ? aggregate_backward_kernel<T, 1, true>
                                    : aggregate_backward_kernel<T, 1, false>;
  kernel<<<params.count_blocks(), kThreads, 0, stream>>>(
      params, grad, shared_bits, grad_feat, grad_position, grad_weight);
}
REGISTER_OVERLOAD(aggregate_backward, aggregate_backward<float>);
REGISTER_OVERLOAD(aggregate_backward, aggregate_backward<BFloat16>);

}  // namespace cuda_ops::cuda
