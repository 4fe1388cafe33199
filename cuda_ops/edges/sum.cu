#include <algorithm>

#include "cuda_ops/edges/edges.h"

namespace cuda_ops::cuda {
namespace {

template <class T>
struct EdgeSumParams {
  const Accumulator<T>* weight;
  const T* value;
  EdgeEndpoints targets, sources;
  int channels, group_count, inner;
};

// The weighted values of an edge in the kWidth channels from `channel`. With kSharedWeight they share one weight.
template <class T, int kWidth, bool kSharedWeight>
struct EdgeTerms {
  const EdgeSumParams<T>& params;
  int channel, group[kWidth];

  __device__ EdgeTerms(const EdgeSumParams<T>& params, int channel) : params(params), channel(channel) {
    for (int j = 0; j < kWidth; ++j) group[j] = (channel + (kSharedWeight ? 0 : j)) / params.inner % params.group_count;
  }
  __device__ void accumulate(int64_t edge, int64_t source_row, Pack<Accumulator<T>, kWidth>& total) const {
    const auto pack = Pack<T, kWidth>::load(params.value + source_row * params.channels + channel);
    for (int j = 0; j < kWidth; ++j) {
      total.values[j] +=
          (params.weight ? __ldg(params.weight + edge * params.group_count + group[j]) : 1) * pack.values[j];
    }
  }
};

// In both kernels, threadIdx.x indexes the channels. Each thread processes several rows, to amortize computing its
// groups.
__device__ int64_t get_first_row() { return int64_t(blockIdx.x) * blockDim.y + threadIdx.y; }
__device__ int64_t get_row_stride() { return int64_t(gridDim.x) * blockDim.y; }

// Without a target index a row's edges are consecutive, and are summed in registers.
template <class T, int kWidth, bool kSharedWeight>
__global__ void gather_edges(EdgeSumParams<T> params, int64_t row_count, void* out) {
  for (int channel = threadIdx.x * kWidth; channel < params.channels; channel += blockDim.x * kWidth) {
    const EdgeTerms<T, kWidth, kSharedWeight> terms(params, channel);
    for (int64_t row = get_first_row(); row < row_count; row += get_row_stride()) {
      Pack<Accumulator<T>, kWidth> total = {};
      for (int64_t edge = row * params.targets.edges_per_row; edge < (row + 1) * params.targets.edges_per_row; ++edge) {
        const int64_t source_row = params.sources[edge];
        if (source_row >= 0) terms.accumulate(edge, source_row, total);
      }
      Pack<T, kWidth> result;
      for (int j = 0; j < kWidth; ++j) result.values[j] = total.values[j];
      static_cast<Pack<T, kWidth>*>(out)[(row * params.channels + channel) / kWidth] = result;
    }
  }
}

template <class T, int kWidth, bool kSharedWeight>
__global__ void scatter_edges(EdgeSumParams<T> params, int64_t edge_count, void* out) {
  for (int channel = threadIdx.x * kWidth; channel < params.channels; channel += blockDim.x * kWidth) {
    const EdgeTerms<T, kWidth, kSharedWeight> terms(params, channel);
    for (int64_t edge = get_first_row(); edge < edge_count; edge += get_row_stride()) {
      const int64_t target_row = params.targets[edge];
      const int64_t source_row = params.sources[edge];
      if (target_row < 0 || source_row < 0) continue;
      Pack<Accumulator<T>, kWidth> total = {};
      terms.accumulate(edge, source_row, total);
      atomic_add_pack(static_cast<Accumulator<T>*>(out) + target_row * params.channels + channel, total);
    }
  }
}

// Launches a vector kernel if the rows divide into aligned packs, and otherwise the scalar kernel.
template <class T, int kWidth, class Kernel>
void launch_edge_sum(Context context, const EdgeSumParams<T>& params, int64_t row_count, void* out,
                     Kernel scalar_kernel, Kernel vector_kernel, Kernel shared_weight_kernel) {
  constexpr int kThreads = 256;
  constexpr int kMaxBlocks = 8192;
  const bool is_vectorized = Pack<T, kWidth>::is_aligned(params.value, params.channels);
  const bool has_shared_weight = params.group_count == 1 || params.inner % kWidth == 0;
  const int block_width = std::min(is_vectorized ? params.channels / kWidth : params.channels, kThreads);
  const int block_height = kThreads / block_width;
  const Kernel kernel = !is_vectorized ? scalar_kernel : has_shared_weight ? shared_weight_kernel : vector_kernel;
  const int block_count = std::clamp<int64_t>(ceil_div(row_count, block_height), 1, kMaxBlocks);
  kernel<<<block_count, dim3(block_width, block_height), 0, get_stream(context)>>>(params, row_count, out);
}

}  // namespace

// See sum.cpp. `out` has type Accumulator<T> if `target` is given, and T otherwise.
template <class T>
void edge_sum(Context context, const Accumulator<T>* weight, const T* value, int64_t value_row_count,
              const int64_t* target, const int64_t* source, int64_t edge_count, int64_t row_count, int outer,
              int group_count, int inner, void* out) {
  const int channels = outer * group_count * inner;
  if (row_count * channels == 0) return;
  const EdgeSumParams<T> params{
      weight,      value, {target, row_count, edge_count}, {source, value_row_count, edge_count}, channels,
      group_count, inner};
  if (target) {
    constexpr int kWidth = 16 / sizeof(Accumulator<T>);
    check_cuda(cudaMemsetAsync(out, 0, row_count * channels * sizeof(Accumulator<T>), get_stream(context)));
    launch_edge_sum<T, kWidth>(context, params, edge_count, out, scatter_edges<T, 1, true>,
                               scatter_edges<T, kWidth, false>, scatter_edges<T, kWidth, true>);
  } else {
    constexpr int kWidth = 16 / sizeof(T);
    launch_edge_sum<T, kWidth>(context, params, row_count, out, gather_edges<T, 1, true>,
                               gather_edges<T, kWidth, false>, gather_edges<T, kWidth, true>);
  }
}
REGISTER_OVERLOAD(edge_sum, edge_sum<float>);
REGISTER_OVERLOAD(edge_sum, edge_sum<double>);
REGISTER_OVERLOAD(edge_sum, edge_sum<BFloat16>);

}  // namespace cuda_ops::cuda
