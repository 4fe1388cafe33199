// Space-filling curves over a grid of up to 16 bits per axis.
#pragma once

#include "cuda_ops/native/kernel.h"

namespace cuda_ops {

// Inserts two zero bits after each of the low 21 bits.
HD uint64_t spread_bits(uint64_t v) {
  v = (v | v << 32) & 0x001f00000000ffff;
  v = (v | v << 16) & 0x001f0000ff0000ff;
  v = (v | v << 8) & 0x100f00f00f00f00f;
  v = (v | v << 4) & 0x10c30c30c30c30c3;
  return (v | v << 2) & 0x1249249249249249;
}

HD uint64_t encode_z_order(uint32_t x, uint32_t y, uint32_t z) {
  return spread_bits(x) << 2 | spread_bits(y) << 1 | spread_bits(z);
}

// Skilling, "Programming the Hilbert curve", 2004.
HD uint64_t encode_hilbert(uint32_t x, uint32_t y, uint32_t z, int depth) {
  for (int bit = depth - 1; bit > 0; --bit) {
    const uint32_t lower_bits = (1u << bit) - 1;
    // Branch-free: each mask below is all ones where the axis has this bit, and zero otherwise.
    const uint32_t x_mask = -(x >> bit & 1);
    const uint32_t y_mask = -(y >> bit & 1);
    const uint32_t z_mask = -(z >> bit & 1);
    x ^= lower_bits & x_mask;
    const uint32_t swap_xy = (x ^ y) & lower_bits & ~y_mask;
    x ^= swap_xy | (lower_bits & y_mask);
    y ^= swap_xy;
    const uint32_t swap_xz = (x ^ z) & lower_bits & ~z_mask;
    x ^= swap_xz | (lower_bits & z_mask);
    z ^= swap_xz;
  }
  uint64_t code = encode_z_order(x, y, z);
  for (int shift = 1; shift < 64; shift *= 2) code ^= code >> shift;
  return code;
}

// `order` indexes cuda_ops.curves.ORDERS: bit 0 swaps x and y, bit 1 selects Hilbert.
HD uint64_t encode_cell(const int32_t* cell, int depth, int order) {
  const uint32_t x = cell[order & 1];
  const uint32_t y = cell[1 - (order & 1)];
  const uint32_t z = cell[2];
  return order & 2 ? encode_hilbert(x, y, z, depth) : encode_z_order(x, y, z);
}

}  // namespace cuda_ops
