// Three-dimensional vectors and matrices, and quaternions.
#pragma once

#include "cuda_ops/native/fast_math.h"

namespace cuda_ops::splatting {

struct Vec3 {
  float x, y, z;

  HD static Vec3 load(const float* values, int stride = 1) { return {values[0], values[stride], values[2 * stride]}; }
  HD void store(float* values) const {
    values[0] = x;
    values[1] = y;
    values[2] = z;
  }
};

HD Vec3 operator+(Vec3 a, Vec3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
HD Vec3 operator-(Vec3 a, Vec3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
HD Vec3 operator*(float a, Vec3 b) { return {a * b.x, a * b.y, a * b.z}; }
HD Vec3 operator*(Vec3 a, Vec3 b) { return {a.x * b.x, a.y * b.y, a.z * b.z}; }
HD float dot(Vec3 a, Vec3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }

struct Mat3 {
  Vec3 x, y, z;  // the rows
};

HD Vec3 operator*(const Mat3& m, Vec3 v) { return {dot(m.x, v), dot(m.y, v), dot(m.z, v)}; }
HD Vec3 operator*(Vec3 v, const Mat3& m) { return v.x * m.x + v.y * m.y + v.z * m.z; }
HD Mat3 operator*(const Mat3& a, const Mat3& b) { return {a.x * b, a.y * b, a.z * b}; }
HD Mat3 operator+(const Mat3& a, const Mat3& b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
HD Mat3 outer_product(Vec3 a, Vec3 b) { return {a.x * b, a.y * b, a.z * b}; }
HD Mat3 scale_columns(const Mat3& m, Vec3 s) { return {m.x * s, m.y * s, m.z * s}; }

struct Quaternion {
  float w, x, y, z;

  // Returns a rotation matrix if the quaternion has unit length.
  HD Mat3 to_matrix() const {
    return {{1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)},
            {2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)},
            {2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)}};
  }

  // Returns the gradient of the quaternion, given the gradient of `to_matrix()`.
  HD Quaternion to_matrix_backward(const Mat3& grad) const {
    const Vec3 axis{x, y, z};
    const Vec3 skew{grad.z.y - grad.y.z, grad.x.z - grad.z.x, grad.y.x - grad.x.y};
    const Vec3 grad_axis = 2 * (w * skew + grad * axis + axis * grad - 2 * (grad.x.x + grad.y.y + grad.z.z) * axis);
    return {2 * dot(axis, skew), grad_axis.x, grad_axis.y, grad_axis.z};
  }
};

HD Quaternion operator*(float a, Quaternion q) { return {a * q.w, a * q.x, a * q.y, a * q.z}; }
HD Quaternion operator+(Quaternion a, Quaternion b) { return {a.w + b.w, a.x + b.x, a.y + b.y, a.z + b.z}; }
HD Quaternion operator-(Quaternion a, Quaternion b) { return {a.w - b.w, a.x - b.x, a.y - b.y, a.z - b.z}; }
HD float dot(Quaternion a, Quaternion b) { return a.w * b.w + a.x * b.x + a.y * b.y + a.z * b.z; }

}  // namespace cuda_ops::splatting
