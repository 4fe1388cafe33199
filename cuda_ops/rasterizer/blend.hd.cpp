// Blends any number of channels, in passes of at most CHANNELS_PER_PASS.
#ifdef __CUDACC__
#include "cuda_ops/rasterizer/blend_gpu.cuh"
#else
#include "cuda_ops/rasterizer/blend_cpu.h"
#endif

namespace cuda_ops::BACKEND {
namespace {

constexpr int CHANNELS_PER_PASS = 20;

// A row of features is padded to the width of its last pass: see PASS_WIDTHS in stages.py.
template <class Params>
void run_pass(Context context, Params params, int first_channel) {
  params.channels =
      params.channels - first_channel < CHANNELS_PER_PASS ? params.channels - first_channel : CHANNELS_PER_PASS;
  params.features += first_channel;
  if (params.background) params.background += first_channel;
  if (params.channels <= 3) launch_blend<3>(context, params);
  else if (params.channels == 4) launch_blend<4>(context, params);
  else if (params.channels <= 8) launch_blend<8>(context, params);
  else if (params.channels <= 12) launch_blend<12>(context, params);
  else launch_blend<CHANNELS_PER_PASS>(context, params);
}

}  // namespace

// The fields of BlendParams.
#define BLEND_PARAMETERS                                                                                    \
  int width, int height, int channels, int feature_width, float max_alpha, const float *ellipses,           \
      const float *features, const float *background, const int32_t *starts, float *transmittance,          \
      int32_t *hits, int32_t *hit_counts, int32_t *pixel_hit_counts, int32_t *schedule
#define MAKE_BLEND_PARAMS                                                                                   \
  BlendParams {                                                                                             \
    {width, height}, channels, feature_width, max_alpha, reinterpret_cast<const Ellipse*>(ellipses),        \
        features, background, starts, transmittance, hits, hit_counts, pixel_hit_counts, schedule           \
  }

void splat_blend(Context context, BLEND_PARAMETERS, const uint32_t* entries, float* image, float* alpha,
                 int long_list_threshold) {
  for (int c = 0; c < channels; c += CHANNELS_PER_PASS) {
    run_pass(
        context,
        BlendForwardParams{MAKE_BLEND_PARAMS, entries, image + int64_t(c) * width * height, alpha, long_list_threshold},
        c);
    hits = nullptr;  // every pass has the same hits
  }
}
REGISTER_KERNEL(splat_blend);

// Adds to `grad_ellipses`, `grad_features` and, unless it is null, `pixel_sums`.
void splat_blend_backward(Context context, BLEND_PARAMETERS, const float* grad_image, const float* grad_alpha,
                          float* grad_ellipses, float* grad_features, float* pixel_sums, const float* pixel_map) {
  for (int c = 0; c < channels; c += CHANNELS_PER_PASS) {
    const float* grad_planes = grad_image ? grad_image + int64_t(c) * width * height : nullptr;
    EllipseGradient* ellipse_grads = reinterpret_cast<EllipseGradient*>(grad_ellipses);
    run_pass(context,
             BlendBackwardParams{MAKE_BLEND_PARAMS, grad_planes, c ? nullptr : grad_alpha, ellipse_grads,
                                 grad_features + c, reinterpret_cast<PixelSums*>(pixel_sums), pixel_map, c == 0},
             c);
  }
}
REGISTER_KERNEL(splat_blend_backward);

// Adds one image's PixelSums to the rows of `Training.pixel_statistics`.
void splat_add_pixel_statistics(Context context, int64_t count, int width, int height, const float* pixel_sums,
                                float* statistics) {
  for_each(context, count, LAMBDA(int64_t i) {
    const PixelSums sums = reinterpret_cast<const PixelSums*>(pixel_sums)[i];
    if (sums.weight == 0) return;
    const float x = sums.absolute_x * width / 2;
    const float y = sums.absolute_y * height / 2;
    statistics[3 * i] += sqrtf(x * x + y * y);
    statistics[3 * i + 1] += sums.weight;
    statistics[3 * i + 2] += sums.weighted_map;
  });
}
REGISTER_KERNEL(splat_add_pixel_statistics);

}  // namespace cuda_ops::BACKEND
