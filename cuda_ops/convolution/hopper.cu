// The entry points of the Hopper kernels, and their tiles for each channel count.
#include "cuda_ops/convolution/forward.cuh"
#include "cuda_ops/convolution/weight_gradient.cuh"

namespace cuda_ops::cuda {
using namespace warpgroup;
namespace {

// Selects the cheapest tile width. Each tile gathers the inputs again, which costs about as much as 64 columns.
template <bool kTranspose>
auto select_convolution(int c_out) {
  const auto get_cost = [&](int width) { return ceil_div(c_out, width) * (width + 64); };
  const int width = std::min({256, 192, 128, 96}, [&](int a, int b) { return get_cost(a) < get_cost(b); });
  if (width == 256) return launch_convolution<Tile<2, 1, 256, 4, 1, 1, 1>, kTranspose, BFloat16>;
  if (width == 192) return launch_convolution<Tile<2, 1, 192, 4, 1, 1, 1>, kTranspose, BFloat16>;
  if (width == 128) return launch_convolution<Tile<2, 2, 128, 3, 0, 1, 1>, kTranspose, BFloat16>;
  using NarrowTile = std::conditional_t<kTranspose, Tile<2, 1, 96, 6, 1, 1, 2>, Tile<2, 1, 96, 3, 0, 2, 1>>;
  return launch_convolution<NarrowTile, kTranspose, BFloat16>;
}

auto select_float32_convolution(int c_out) {
  if (c_out <= 32) return launch_convolution<Tile<2, 1, 32, 4, 0, 2, 1>, false, float>;
  if (c_out <= 64) return launch_convolution<Tile<2, 1, 64, 8, 0, 1, 2>, false, float>;
  return launch_convolution<Tile<2, 1, 128, 6, 0, 1, 1>, false, float>;
}

auto select_weight_gradient(int c_in, int c_out) {
  if (c_in <= 32) return launch_weight_gradient<Tile<1, 1, 32, 2, 0, 4, 1>>;
  if (c_in <= 64 || c_out <= 64) return launch_weight_gradient<Tile<1, 1, 64, 4, 0, 3, 1>>;
  if (c_in % 256 == 0) return launch_weight_gradient<Tile<2, 1, 256, 4, 1, 1, 1>>;
  if (c_in % 192 == 0) return launch_weight_gradient<Tile<2, 1, 192, 5, 1, 1, 1>>;
  return launch_weight_gradient<Tile<1, 2, 128, 3, 0, 2, 1>>;
}

// Has static shared memory only where it is compiled with wgmma.
__global__ void probe_kernel(int* out) {
#ifndef WITHOUT_WGMMA
  __shared__ volatile int values[32];
  values[threadIdx.x] = 0;
  *out = values[0];
#endif
}

}  // namespace

// Returns whether the device of `tensor` runs this file's sm_90a code.
bool has_hopper_convolution(Context, const void* tensor) {
  cudaFuncAttributes attributes;
  check_cuda(cudaFuncGetAttributes(&attributes, probe_kernel));
  return attributes.sharedSizeBytes > 0;
}
REGISTER_KERNEL(has_hopper_convolution);

// `weight` is (c_out, taps, c_in) or, if `transpose`, (c_in, taps, c_out).
void convolve(Context context, const BFloat16* x, const BFloat16* weight, const float* bias, const int32_t* table,
              const int32_t* order, const int32_t* masks, BFloat16* out, void* workspace, int64_t workspace_bytes,
              int row_count, const int32_t* limit, int taps, int c_in, int c_out, const BFloat16* residual,
              bool transpose, bool flip) {
  const Convolution<BFloat16> p{x, weight, bias, table, order, masks, residual, out, static_cast<char*>(workspace),
                                row_count, limit, taps, c_in, c_out, flip, Divider(c_in)};
  (transpose ? select_convolution<true>(c_out) : select_convolution<false>(c_out))(context, p, workspace_bytes);
}
REGISTER_KERNEL(convolve);

// `x_slices` and `weight_slices` are workspaces with four elements for each element of `x` and `weight`.
void convolve_float32(Context context, const float* x, const float* weight, const float* bias, const int32_t* table,
                      const int32_t* order, const int32_t* masks, float* out, void* workspace, int64_t workspace_bytes,
                      int row_count, const int32_t* limit, int taps, int c_in, int c_out, int64_t input_count,
                      BFloat16* x_slices, BFloat16* weight_slices) {
  split_float32(context, x, input_count * c_in, x_slices);
  split_float32(context, weight, int64_t(c_out) * taps * c_in, weight_slices);
  const Convolution<float> p{x_slices, weight_slices, bias, table, order, masks, nullptr, out,
                             static_cast<char*>(workspace), row_count, limit, taps, 4 * c_in, c_out, false,
                             Divider(4 * c_in)};
  select_float32_convolution(c_out)(context, p, workspace_bytes);
}
REGISTER_KERNEL(convolve_float32);

void accumulate_convolution_weight_gradient(Context context, const BFloat16* x, const BFloat16* grad,
                                            const int32_t* table, const int32_t* pair_counts, float* grad_weight,
                                            int row_count, const int32_t* limit, int taps, int c_in, int c_out) {
  // Bands shorten the scans, and pay only where several taps read the same wide rows.
  constexpr int kBandRows = 32768;
  const int band_count = taps > 8 && c_in + c_out > 128 ? ceil_div(row_count, kBandRows) : 1;
  select_weight_gradient(c_in, c_out)(
      context, {x, grad, table, pair_counts, grad_weight, row_count, limit, taps, c_in, c_out, band_count});
}
REGISTER_KERNEL(accumulate_convolution_weight_gradient);

}  // namespace cuda_ops::cuda
