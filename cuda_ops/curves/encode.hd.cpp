#include "cuda_ops/curves/curves.h"

namespace cuda_ops::BACKEND {

void encode_curve(Context context, const int32_t* grid, int64_t count, int depth, int order, int64_t* codes) {
  for_each(context, count, LAMBDA(int64_t i) { codes[i] = encode_cell(grid + 3 * i, depth, order); });
}
REGISTER_KERNEL(encode_curve);

}  // namespace cuda_ops::BACKEND
