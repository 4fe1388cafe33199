// The GPU's spatial index: each cloud's points in Hilbert curve order, so that consecutive points are spatially close.
#pragma once

#include "cuda_ops/spatial/geometry.h"

namespace cuda_ops::cuda {

// A bump allocator over a workspace. With a null `base` it only computes the required size.
struct Arena {
  void* base;
  int64_t used_bytes = 0;

  template <class T>
  T* allocate(int64_t count) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(base) + used_bytes;
    used_bytes += ceil_div(count * sizeof(T), 256) * 256;
    return reinterpret_cast<T*>(start);
  }
};

class CurveOrder {
 public:
  CurveOrder(Arena& arena, int cloud_count, int point_count, int max_cloud_size);

  // Fills `points`. Each cloud keeps its range of positions.
  void sort_points(Context context, CloudBatch clouds) const;
  // Writes the insertion position of each query in `points`. Call `sort_points` first.
  void locate_queries(Context context, CloudBatch clouds, CloudBatch queries, int* positions) const;

  Point* points;

 private:
  int part_count_, depth_, bit_count_;
  Box* bounds_;
  uint64_t *codes_, *sorted_codes_;
  int *rows_, *sorted_rows_;
  char* scratch_;
  size_t scratch_bytes_ = 0;
};

}  // namespace cuda_ops::cuda
