// A projected Gaussian, and the tiles and patches that it overlaps.
//
// The image is divided into tiles of 16 x 16 pixels, and a tile into four patches of 8 x 8. Pixel centers have integer
// coordinates. A tile's list has one entry for each Gaussian that overlaps it, sorted by depth. An entry's low four
// bits are the mask of overlapped patches, and its high bits are the Gaussian's row.
#pragma once

#include "cuda_ops/native/fast_math.h"

namespace cuda_ops::splatting {

constexpr int TILE_SIZE = 16;
constexpr int PATCH_SIZE = 8;
constexpr int PATCHES_PER_TILE = 4;
constexpr float LN2 = 0.69314718f;
constexpr float MIN_LOG_ALPHA = -7.99435344f;  // log2(1 / 255): a lower alpha is skipped

// At (dx, dy) from the center, log2(alpha) = log_opacity - (a dx + b dy)^2 - (c dy)^2.
struct alignas(16) Ellipse {
  float x, y, a, b, c, log_opacity;
  float radius;  // `Conventions::extent` standard deviations along the major axis, rounded up to whole pixels
  float z;       // of the center, in the camera frame
};

// The gradient of the loss with respect to an ellipse's center, ln(opacity), and its covariance's entries.
struct alignas(16) EllipseGradient {
  float x, y, log_opacity, xx, xy, yy;
  float padding[2];
};

// Returns the half extent in whole pixels, along an image axis with `variance`, of the region in which a Gaussian's
// alpha is at least 1 / 255.
HD float compute_half_extent(float variance, float log_opacity) {
  return ceilf(sqrtf(2 * LN2 * fast_max(log_opacity - MIN_LOG_ALPHA, 0) * variance));
}

// The division of an image into tiles.
struct TileGrid {
  int width, height;

  HD int tile_column_count() const { return (width + TILE_SIZE - 1) / TILE_SIZE; }
  HD int tile_count() const { return tile_column_count() * ((height + TILE_SIZE - 1) / TILE_SIZE); }
};

struct Range {
  int first, end;

  HD bool empty() const { return first >= end; }
  HD int size() const { return end - first; }
  HD bool contains(int i) const { return first <= i && i < end; }
};

// Returns the tile range of a Gaussian's bounding square along one axis. Nothing is rendered outside it.
HD Range get_bounding_tiles(float center, float radius, int pixel_count) {
  const float tile_count = (pixel_count + TILE_SIZE - 1) / TILE_SIZE;
  return {int(clamp((center - radius) / TILE_SIZE, 0, tile_count)),
          int(clamp((center + radius + TILE_SIZE - 1) / TILE_SIZE, 0, tile_count))};
}

// The patches that a Gaussian overlaps in one row of tiles.
struct TileRow {
  Range upper, lower;  // columns of patches

  HD Range get_tile_range() const {
    const Range a = upper.empty() ? lower : upper;
    const Range b = lower.empty() ? upper : lower;
    if (a.empty()) return {0, 0};
    return {(a.first < b.first ? a.first : b.first) / 2, ((a.end > b.end ? a.end : b.end) + 1) / 2};
  }
  HD uint32_t get_patch_mask(int tile) const {
    return upper.contains(2 * tile) | upper.contains(2 * tile + 1) << 1 | lower.contains(2 * tile) << 2 |
           lower.contains(2 * tile + 1) << 3;
  }
};

// The region of the bounding square in which a Gaussian's alpha is at least 1 / 255. The counting and writing passes
// must compute the same tiles, so every multiply-add is an explicit fmaf that does not depend on the compiler's
// contraction.
class Footprint {
 public:
  Range rows{};
  Range columns{};  // of tiles

  HD Footprint(const Ellipse& ellipse, int width, int height) : x(ellipse.x), y(ellipse.y), c(ellipse.c) {
    log_alpha_range = ellipse.log_opacity - (MIN_LOG_ALPHA - 0.01f);
    inverse_a = fast_reciprocal(ellipse.a);
    shear = -ellipse.b * inverse_a;
    const float extent = fast_sqrt(fast_max(log_alpha_range, 0));
    const float inverse_c = fast_reciprocal(c);
    rightmost_dy = -ellipse.b * extent * inverse_c * fast_reciprocal(fast_sqrt(fmaf(ellipse.b, ellipse.b, c * c)));
    const Range x_tiles = get_bounding_tiles(x, ellipse.radius, width);
    const Range y_tiles = get_bounding_tiles(y, ellipse.radius, height);
    const float max_x = fast_min(x_tiles.end * TILE_SIZE, width);
    left = clamp(floorf(get_boundary_x(-rightmost_dy, -1)), x_tiles.first * TILE_SIZE, max_x);
    right = clamp(ceilf(get_boundary_x(rightmost_dy, 1)) + 1, 0, max_x);
    const float max_y = fast_min(y_tiles.end * TILE_SIZE, height);
    top = clamp(ceilf(fmaf(-extent, inverse_c, y)), y_tiles.first * TILE_SIZE, max_y);
    bottom = clamp(floorf(fmaf(extent, inverse_c, y)), -1, max_y - 1);
    if (!(log_alpha_range > 0 && top <= bottom && left < right)) return;
    rows = {int(top) / TILE_SIZE, int(bottom) / TILE_SIZE + 1};
    columns = {int(left) / TILE_SIZE, int(right - 1) / TILE_SIZE + 1};
  }

  HD TileRow get_tile_row(int tile_y) const {
    return {get_patch_columns(tile_y * TILE_SIZE), get_patch_columns(tile_y * TILE_SIZE + PATCH_SIZE)};
  }

 private:
  float x, y, c, log_alpha_range, inverse_a, shear;
  float rightmost_dy;  // dy of the rightmost point
  float left, right, top, bottom;

  HD float get_boundary_x(float dy, float side) const {
    const float v = c * dy;
    return fmaf(side * inverse_a, fast_sqrt(fast_max(fmaf(-v, v, log_alpha_range), 0)), fmaf(shear, dy, x));
  }

  HD Range get_patch_columns(int first_row) const {
    const float low = fast_max(first_row, top) - y;
    const float high = fast_min(first_row + PATCH_SIZE - 1, bottom) - y;
    const int first = clamp(ceilf(get_boundary_x(clamp(-rightmost_dy, low, high), -1)), left, right);
    const int last = clamp(floorf(get_boundary_x(clamp(rightmost_dy, low, high), 1)), -1, right - 1);
    return low <= high && first <= last ? Range{first / PATCH_SIZE, last / PATCH_SIZE + 1} : Range{0, 0};
  }
};

}  // namespace cuda_ops::splatting
