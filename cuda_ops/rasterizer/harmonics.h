// View-dependent color from real spherical harmonics up to degree 3.
#pragma once

#include "cuda_ops/native/warps.h"
#include "cuda_ops/rasterizer/algebra.h"

namespace cuda_ops::splatting {

constexpr float SH_C0 = 0.28209479177387814f;
constexpr int MAX_SH_COEFFICIENTS = 16;

// A dual number (value and gradient), so that both passes share one definition of the harmonics.
struct Dual {
  float value;
  Vec3 gradient;
};

HD Dual operator*(float a, Dual b) { return {a * b.value, a * b.gradient}; }
HD Dual operator*(Dual a, Dual b) { return {a.value * b.value, a.value * b.gradient + b.value * a.gradient}; }
HD Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.gradient - b.gradient}; }
HD Dual operator-(Dual a, float b) { return {a.value - b, a.gradient}; }

// Calls `visit(k, harmonic)` for the harmonics of degrees 1 to `degree` of a unit direction, in storage order.
template <class Scalar, class Visitor>
HD void for_each_harmonic(int degree, Scalar x, Scalar y, Scalar z, Visitor& visit) {
  if (degree < 1) return;
  visit(0, -0.48860251f * y);
  visit(1, 0.48860251f * z);
  visit(2, -0.48860251f * x);
  if (degree < 2) return;
  const Scalar xx = x * x;
  const Scalar yy = y * y;
  const Scalar zz = z * z;
  const Scalar xy = x * y;
  visit(3, 1.09254843f * xy);
  visit(4, -1.09254843f * y * z);
  visit(5, 0.31539157f * (3 * zz - 1));
  visit(6, -1.09254843f * x * z);
  visit(7, 0.54627422f * (xx - yy));
  if (degree < 3) return;
  visit(8, -0.59004359f * y * (3 * xx - yy));
  visit(9, 2.89061144f * xy * z);
  visit(10, -0.45704580f * y * (5 * zz - 1));
  visit(11, 0.37317633f * z * (5 * zz - 3));
  visit(12, -0.45704580f * x * (5 * zz - 1));
  visit(13, 1.44530572f * z * (xx - yy));
  visit(14, -0.59004359f * x * (xx - 3 * yy));
}

// Returns the color in the direction of `ray`. A negative channel becomes -0, whose sign bit marks it as clamped for
// the backward pass.
HD Vec3 evaluate_sh_color(int degree, Vec3 ray, Vec3 sh_dc, const float* coefficients) {
  struct {
    const float* coefficients;
    Vec3 color;
    HD void operator()(int k, float harmonic) { color = color + harmonic * Vec3::load(coefficients + 3 * k); }
  } accumulator{coefficients, Vec3{0.5f, 0.5f, 0.5f} + SH_C0 * sh_dc};
  const Vec3 direction = 1 / sqrtf(dot(ray, ray)) * ray;
  for_each_harmonic(degree, direction.x, direction.y, direction.z, accumulator);
  const Vec3 color = accumulator.color;
  return {color.x >= 0 ? color.x : -0.f, color.y >= 0 ? color.y : -0.f, color.z >= 0 ? color.z : -0.f};
}

HD Vec3 mask_clamped_grad(Vec3 color, Vec3 grad) {
  return {std::signbit(color.x) ? 0 : grad.x, std::signbit(color.y) ? 0 : grad.y, std::signbit(color.z) ? 0 : grad.z};
}

// Replaces the coefficients of degrees 1 to `degree` by their gradients, and returns the gradient of `ray`.
HD Vec3 evaluate_sh_color_backward(int degree, Vec3 ray, Vec3 grad_color, float* coefficients) {
  struct {
    float* coefficients;
    Vec3 grad_color, grad_direction;
    HD void operator()(int k, Dual harmonic) {
      grad_direction = grad_direction + dot(grad_color, Vec3::load(coefficients + 3 * k)) * harmonic.gradient;
      (harmonic.value * grad_color).store(coefficients + 3 * k);
    }
  } accumulator{coefficients, grad_color, {}};
  const float inverse_length = 1 / sqrtf(dot(ray, ray));
  const Vec3 direction = inverse_length * ray;
  for_each_harmonic(degree, Dual{direction.x, {1, 0, 0}}, Dual{direction.y, {0, 1, 0}}, Dual{direction.z, {0, 0, 1}},
                    accumulator);
  return inverse_length * (accumulator.grad_direction - dot(accumulator.grad_direction, direction) * direction);
}

}  // namespace cuda_ops::splatting
