// Computes (1 - w) L1 + w (1 - SSIM) in one blur pass, and its gradient in another. See reference.py.
#include "cuda_ops/native/fast_math.h"
#include "cuda_ops/photometric/blur.h"

namespace cuda_ops::BACKEND {
namespace {

template <class Target>
struct ImagePair {
  const float* image;
  const Target* target;
  int64_t count;
  float l1_weight, ssim_weight;  // per element
  float low, high;               // clamp bounds of the image

  // SSIM is averaged over `ssim_count` of the `count` elements.
  ImagePair(const float* image, const Target* target, int64_t count, int64_t ssim_count, float ssim_weight,
            bool clamped)
      : image(image),
        target(target),
        count(count),
        l1_weight((1 - ssim_weight) / count),
        ssim_weight(ssim_weight / ssim_count),
        low(clamped ? 0 : -INFINITY),
        high(clamped ? 1 : INFINITY) {}

  HD float load_image(int64_t i) const {  // propagates NaN, so that an image with NaN gives a NaN loss
    const float value = image[i];
    return value < low ? low : value > high ? high : value;
  }
  HD float load_target(int64_t i) const { return std::is_integral_v<Target> ? target[i] * (1 / 255.f) : target[i]; }
};

// `ssim_partials` receives the partial derivatives of SSIM with respect to the local means of x, x^2 and xy.
template <class Target, bool STORE_PARTIALS>
struct LossJob : ImagePair<Target> {
  static constexpr int MAP_COUNT = 4;
  float* ssim_partials;

  HD void load(int64_t i, float* maps) const {
    const float x = this->load_image(i);
    const float y = this->load_target(i);
    maps[0] = x;
    maps[1] = y;
    maps[2] = x * x + y * y;
    maps[3] = x * y;
  }

  HD float consume(int64_t i, const float* means) const {
    constexpr float C1 = 0.01f * 0.01f;
    constexpr float C2 = 0.03f * 0.03f;
    const float x = means[0];
    const float y = means[1];
    const float square_sum = x * x + y * y;
    const float error = fabsf(this->load_image(i) - this->load_target(i));
    const float luminance = 2 * x * y + C1;
    const float structure = 2 * (means[3] - x * y) + C2;
    const float luminance_scale = fast_reciprocal(square_sum + C1);
    const float structure_scale = fast_reciprocal(means[2] - square_sum + C2);
    const float scale = luminance_scale * structure_scale;
    const float ssim = luminance * structure * scale;
    if constexpr (STORE_PARTIALS) {
      ssim_partials[i] = 2 * y * (structure - luminance) * scale + 2 * x * ssim * (structure_scale - luminance_scale);
      ssim_partials[this->count + i] = -ssim * structure_scale;
      ssim_partials[2 * this->count + i] = 2 * luminance * scale;
    }
    return this->l1_weight * error + this->ssim_weight * (1 - ssim);
  }
};

// Leaves out the SSIM of the pixels whose window extends beyond the image.
template <class Target, bool STORE_PARTIALS>
struct UnpaddedLossJob : LossJob<Target, STORE_PARTIALS> {
  int height, width;

  HD float consume(int64_t i, const float* means) const {
    const int column = i % width;
    const int row = i / width % height;
    if (column >= WINDOW_RADIUS && column < width - WINDOW_RADIUS && row >= WINDOW_RADIUS &&
        row < height - WINDOW_RADIUS) {
      return LossJob<Target, STORE_PARTIALS>::consume(i, means);
    }
    if constexpr (STORE_PARTIALS) {
      for (int k = 0; k < 3; ++k) this->ssim_partials[k * this->count + i] = 0;
    }
    return this->l1_weight * fabsf(this->load_image(i) - this->load_target(i));
  }
};

template <class Target>
struct GradientJob : ImagePair<Target> {
  static constexpr int MAP_COUNT = 3;
  const float *ssim_partials, *grad_loss;
  float* grad_image;

  HD void load(int64_t i, float* maps) const {
    maps[0] = ssim_partials[i];
    maps[1] = ssim_partials[this->count + i];
    maps[2] = ssim_partials[2 * this->count + i];
  }

  HD float consume(int64_t i, const float* sums) const {
    const float x = this->image[i];
    const float y = this->load_target(i);
    const float l1 = this->l1_weight;
    const float sign = x > y ? l1 : x < y ? -l1 : 0;
    const float grad = *grad_loss * (sign - this->ssim_weight * (sums[0] + 2 * x * sums[1] + y * sums[2]));
    grad_image[i] = (x < this->low) | (x > this->high) ? 0 : grad;
    return 0;
  }
};

int64_t count_elements(int plane_count, int height, int width, bool padded = true) {
  const int margin = padded ? 0 : 2 * WINDOW_RADIUS;
  return int64_t(plane_count) * (height - margin) * (width - margin);
}

}  // namespace

template <class Target>
void photometric_loss(Context context, const float* image, const Target* target, int plane_count, int height, int width,
                      float ssim_weight, bool clamped, bool padded, float* ssim_partials, float* loss) {
  const ImagePair<Target> images(image, target, count_elements(plane_count, height, width),
                                 count_elements(plane_count, height, width, padded), ssim_weight, clamped);
  const auto run_job = [&](const auto& job) { run_blur(context, plane_count, height, width, job, loss); };
  if (padded && ssim_partials) run_job(LossJob<Target, true>{images, ssim_partials});
  else if (padded) run_job(LossJob<Target, false>{images, nullptr});
  else if (ssim_partials) run_job(UnpaddedLossJob<Target, true>{{images, ssim_partials}, height, width});
  else run_job(UnpaddedLossJob<Target, false>{{images, nullptr}, height, width});
}
REGISTER_OVERLOAD(photometric_loss, photometric_loss<float>);
REGISTER_OVERLOAD(photometric_loss, photometric_loss<uint8_t>);

template <class Target>
void photometric_loss_backward(Context context, const float* image, const Target* target, int plane_count, int height,
                               int width, float ssim_weight, bool clamped, bool padded, const float* ssim_partials,
                               const float* grad_loss, float* grad_image) {
  const ImagePair<Target> images(image, target, count_elements(plane_count, height, width),
                                 count_elements(plane_count, height, width, padded), ssim_weight, clamped);
  run_blur(context, plane_count, height, width, GradientJob<Target>{images, ssim_partials, grad_loss, grad_image},
           nullptr);
}
REGISTER_OVERLOAD(photometric_loss_backward, photometric_loss_backward<float>);
REGISTER_OVERLOAD(photometric_loss_backward, photometric_loss_backward<uint8_t>);

}  // namespace cuda_ops::BACKEND
