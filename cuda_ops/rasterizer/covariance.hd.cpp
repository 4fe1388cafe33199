// Multiplies vectors by a power of the Gaussians' covariances. See covariance.py.
#include "cuda_ops/rasterizer/algebra.h"

namespace cuda_ops::BACKEND {

using namespace splatting;

void splat_multiply_by_covariance(Context context, int64_t count, const float* log_scales, const float* rotations,
                                  const float* vectors, float power, float* result) {
  for_each(context, count, LAMBDA(int64_t i) {
    const Quaternion quaternion{rotations[4 * i], rotations[4 * i + 1], rotations[4 * i + 2], rotations[4 * i + 3]};
    const Mat3 rotation = (1 / fast_max(sqrtf(dot(quaternion, quaternion)), 1e-12f) * quaternion).to_matrix();
    const Vec3 log_eigenvalues = 2 * power * Vec3::load(log_scales + 3 * i);
    const Vec3 local = Vec3{expf(log_eigenvalues.x), expf(log_eigenvalues.y), expf(log_eigenvalues.z)} *
                       (Vec3::load(vectors + 3 * i) * rotation);
    (rotation * local).store(result + 3 * i);
  });
}
REGISTER_KERNEL(splat_multiply_by_covariance);

}  // namespace cuda_ops::BACKEND
