#include <algorithm>

#include "cuda_ops/spatial/geometry.h"

namespace cuda_ops::BACKEND {

HD bool is_finite(const Point& point) {
  return (fabsf(point.x) < INFINITY) & (fabsf(point.y) < INFINITY) & (fabsf(point.z) < INFINITY);
}

// Copies the values that Python validates into `report`, so that it synchronizes once. report[0] must be zero on entry,
// and is set if a coordinate is not finite. Both offset tensors follow it.
void inspect_clouds(Context context, const float* coord, int point_count, const int64_t* offset, const float* query,
                    int query_count, const int64_t* query_offset, int cloud_count, int64_t* report) {
  for_each(context, std::max({point_count, query_count, cloud_count}), LAMBDA(int64_t i) {
    if (i < point_count && !is_finite(load_point(coord, i))) report[0] = 1;
    if (i < query_count && !is_finite(load_point(query, i))) report[0] = 1;
    if (i < cloud_count) {
      report[1 + i] = offset[i];
      report[1 + cloud_count + i] = query_offset[i];
    }
  });
}
REGISTER_KERNEL(inspect_clouds);

}  // namespace cuda_ops::BACKEND
