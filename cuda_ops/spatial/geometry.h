// Cloud batches, bounding boxes, and the distance that sampling and neighbor search use on both devices.
#pragma once

#include "cuda_ops/native/kernel.h"

namespace cuda_ops {

constexpr int kMaxPoints = 1 << 30;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Concatenated clouds. If `offset` is null they form a dense batch, whose indices are relative to each cloud's start.
struct CloudBatch {
  const float* coord;
  const int64_t* offset;
  int count, point_count;

  HD int begin(int cloud) const { return offset ? (cloud ? offset[cloud - 1] : 0) : cloud * (point_count / count); }
  HD int end(int cloud) const { return begin(cloud + 1); }
  HD int get_cloud_index(int row) const {
    return offset ? upper_bound(offset, count, row) : row / (point_count / count);
  }
  HD int get_index_base(int cloud) const { return offset ? 0 : begin(cloud); }
  HD bool operator==(const CloudBatch& other) const {
    return coord == other.coord && offset == other.offset && point_count == other.point_count;
  }
};

struct alignas(16) Point {
  float x, y, z;
  int row;
};

HD Point load_point(const float* coord, int row) {
  const float* position = coord + 3 * int64_t(row);
  return {position[0], position[1], position[2], row};
}

// An axis-aligned bounding box. low.row is the lowest row of the points in it.
struct Box {
  Point low, high;
};

template <class To, class From>
HD To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

constexpr int kInfinityBits = 0x7f800000;

// Returns the bit pattern of a squared length, which has the same order as the value. Every operation is rounded
// separately (CMakeLists.txt disables FMA contraction on the CPU), so the CPU, the GPU, PyTorch and ONNX runtimes agree
// bit for bit.
HD int squared_norm_bits(float x, float y, float z) {
#ifdef __CUDA_ARCH__
  return __float_as_int(__fadd_rn(__fadd_rn(__fmul_rn(x, x), __fmul_rn(y, y)), __fmul_rn(z, z)));
#else
  return bit_cast<int>(x * x + y * y + z * z);
#endif
}

HD int squared_distance(const Point& a, float x, float y, float z) {
  return squared_norm_bits(a.x - x, a.y - y, a.z - z);
}

HD float get_interval_offset(float low, float high, float value) {
  const float lower_clamped = value > low ? value : low;
  return (lower_clamped < high ? lower_clamped : high) - value;
}

// Rounding is monotonic, so this never exceeds the squared distance of a point in the box.
HD int squared_distance(const Box& box, float x, float y, float z) {
  return squared_norm_bits(get_interval_offset(box.low.x, box.high.x, x), get_interval_offset(box.low.y, box.high.y, y),
                           get_interval_offset(box.low.z, box.high.z, z));
}

// Orders points by distance, then by row.
using Key = int64_t;
HD Key make_key(int distance, int row) { return Key(uint64_t(uint32_t(distance)) << 32 | uint32_t(row)); }
HD int get_key_distance(Key key) { return int(key >> 32); }
HD int get_key_row(Key key) { return int(key); }

}  // namespace cuda_ops
