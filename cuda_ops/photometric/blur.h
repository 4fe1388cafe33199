// The SSIM window: an 11 x 11 Gaussian blur with zero padding, of maps that are never stored in global memory.
//
// A Job has MAP_COUNT, `load(pixel, maps)`, which computes a pixel's values, and `consume(pixel, blurred)`. `run_blur`
// runs it over a stack of planes, and writes the sum of the results of `consume` to `total` unless that is null.
#pragma once

#include <algorithm>
#include <numeric>

#include "cuda_ops/native/warps.h"

namespace cuda_ops::BACKEND {

constexpr int WINDOW_RADIUS = 5;
constexpr int WINDOW_SIZE = 2 * WINDOW_RADIUS + 1;

// Returns exp(-(i - 5)^2 / (2 * 1.5^2)), normalized to a sum of 1.
HD constexpr float get_weight(int i) {
  constexpr float HALF_WINDOW[WINDOW_RADIUS + 1] = {0.00102838008f, 0.00759875814f, 0.0360007721f,
                                                    0.109360690f,   0.213005538f,   0.266011725f};
  return HALF_WINDOW[i <= WINDOW_RADIUS ? i : WINDOW_SIZE - 1 - i];
}

#ifdef __CUDACC__

constexpr int COLUMNS = 64;
constexpr int INNER_COLUMNS = COLUMNS - 2 * WINDOW_RADIUS;
constexpr int ROWS_PER_THREAD = 8;
constexpr int ROWS = 4 * ROWS_PER_THREAD;
constexpr int THREADS = 4 * COLUMNS;

// Each thread blurs ROWS_PER_THREAD pixels vertically in registers, then pairs of pixels horizontally from shared
// memory.
template <class Job>
__global__ void __launch_bounds__(THREADS)
    blur_kernel(Job job, int height, int width, int x_block_count, int y_block_count, float* total) {
  __shared__ __align__(8) float tile[Job::MAP_COUNT][ROWS][COLUMNS];
  const int left = blockIdx.x % x_block_count * INNER_COLUMNS;
  const int top = blockIdx.x / x_block_count % y_block_count * ROWS;
  const int64_t plane_offset = int64_t(blockIdx.x / x_block_count / y_block_count) * height * width;
  {
    const int column = threadIdx.x % COLUMNS;
    const int first = threadIdx.x / COLUMNS * ROWS_PER_THREAD;
    const int x = left + column - WINDOW_RADIUS;
    float sums[ROWS_PER_THREAD][Job::MAP_COUNT] = {};
    UNROLL
    for (int i = 0; i < ROWS_PER_THREAD + 2 * WINDOW_RADIUS; ++i) {
      // The load is unconditional, so that no branch serializes the thread's loads.
      const int y = top + first + i - WINDOW_RADIUS;
      const bool is_inside = x >= 0 && x < width && y >= 0 && y < height;
      float maps[Job::MAP_COUNT];
      job.load(plane_offset + (is_inside ? y * width + x : 0), maps);
      UNROLL
      for (int m = 0; m < Job::MAP_COUNT; ++m) {
        UNROLL
        for (int r = 0; r < ROWS_PER_THREAD; ++r) {
          if (i >= r && i - r < WINDOW_SIZE) sums[r][m] += get_weight(i - r) * (is_inside ? maps[m] : 0);
        }
      }
    }
    UNROLL
    for (int i = 0; i < ROWS_PER_THREAD * Job::MAP_COUNT; ++i) {
      tile[i / ROWS_PER_THREAD][first + i % ROWS_PER_THREAD][column] = sums[i % ROWS_PER_THREAD][i / ROWS_PER_THREAD];
    }
  }
  __syncthreads();

  const int column = threadIdx.x % LANES * 2;
  float sum = 0;
  for (int row = threadIdx.x / LANES; row < ROWS && top + row < height && column < INNER_COLUMNS;
       row += THREADS / LANES) {
    float blurred[2][Job::MAP_COUNT] = {};
    UNROLL
    for (int m = 0; m < Job::MAP_COUNT; ++m) {
      UNROLL
      for (int i = 0; i < WINDOW_SIZE; i += 2) {
        const float2 pair = *reinterpret_cast<const float2*>(&tile[m][row][column + i]);
        blurred[0][m] += get_weight(i) * pair.x;
        blurred[1][m] += get_weight(i) * pair.y;
        if (i + 1 < WINDOW_SIZE) blurred[0][m] += get_weight(i + 1) * pair.y;
        if (i > 0) blurred[1][m] += get_weight(i - 1) * pair.x;
      }
    }
    UNROLL
    for (int p = 0; p < 2; ++p) {
      if (left + column + p < width) {
        sum += job.consume(plane_offset + (top + row) * width + left + column + p, blurred[p]);
      }
    }
  }
  if (!total) return;
  __shared__ float warp_sums[THREADS / LANES];
  for (int step = LANES / 2; step > 0; step /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
  if (column == 0) warp_sums[threadIdx.x / LANES] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < THREADS / LANES; ++warp) sum += warp_sums[warp];
  atomicAdd(total, sum);
}

template <class Job>
void run_blur(Context context, int plane_count, int height, int width, const Job& job, float* total) {
  const int x_block_count = ceil_div(width, INNER_COLUMNS);
  const int y_block_count = ceil_div(height, ROWS);
  if (total) check_cuda(cudaMemsetAsync(total, 0, sizeof(float), get_stream(context)));
  blur_kernel<<<plane_count * y_block_count * x_block_count, THREADS, 0, get_stream(context)>>>(
      job, height, width, x_block_count, y_block_count, total);
}

#else

constexpr int COLUMNS = 128;
constexpr int INNER_COLUMNS = COLUMNS - 16;

// Blurs a vertical strip of one plane, with a ring buffer of the last 11 horizontally blurred rows.
template <class Job>
SIMD_CLONES double blur_strip(const Job job, int64_t plane_offset, int left, int height, int width) {
  alignas(64) float loaded[Job::MAP_COUNT][COLUMNS] = {};
  alignas(64) float rows[WINDOW_SIZE][Job::MAP_COUNT][INNER_COLUMNS] = {};
  alignas(64) float blurred[Job::MAP_COUNT][INNER_COLUMNS], results[INNER_COLUMNS];
  const int size = std::min(INNER_COLUMNS, width - left);
  const int first = std::max(-WINDOW_RADIUS, -left);
  const int end = std::min(size + WINDOW_RADIUS, width - left);
  double total = 0;
  for (int y = 0; y < height + WINDOW_RADIUS; ++y) {
    if (y == height) memset(loaded, 0, sizeof loaded);
    const int stop = y < height ? end : first;
#pragma GCC ivdep
    for (int x = first; x < stop; ++x) {
      float maps[Job::MAP_COUNT];
      job.load(plane_offset + int64_t(y) * width + left + x, maps);
      UNROLL
      for (int m = 0; m < Job::MAP_COUNT; ++m) loaded[m][WINDOW_RADIUS + x] = maps[m];
    }
    for (int m = 0; m < Job::MAP_COUNT; ++m) {
#pragma GCC ivdep
      for (int x = 0; x < INNER_COLUMNS; ++x) {
        float horizontal = 0;
        UNROLL
        for (int i = 0; i < WINDOW_SIZE; ++i) horizontal += get_weight(i) * loaded[m][x + i];
        float vertical = get_weight(0) * horizontal;
        UNROLL
        for (int i = 1; i < WINDOW_SIZE; ++i) vertical += get_weight(i - 1) * rows[(y + i) % WINDOW_SIZE][m][x];
        rows[y % WINDOW_SIZE][m][x] = horizontal;
        blurred[m][x] = vertical;
      }
    }
    if (y < WINDOW_RADIUS) continue;
#pragma GCC ivdep
    for (int x = 0; x < size; ++x) {
      float maps[Job::MAP_COUNT];
      UNROLL
      for (int m = 0; m < Job::MAP_COUNT; ++m) maps[m] = blurred[m][x];
      results[x] = job.consume(plane_offset + int64_t(y - WINDOW_RADIUS) * width + left + x, maps);
    }
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int x = 0; x < size; ++x) sum += results[x];
    total += sum;
  }
  return total;
}

template <class Job>
void run_blur(Context context, int plane_count, int height, int width, const Job& job, float* total) {
  const int x_block_count = ceil_div(width, INNER_COLUMNS);
  std::vector<double> sums(plane_count * x_block_count);
#pragma omp parallel for num_threads(context.threads) schedule(dynamic)
  for (int i = 0; i < plane_count * x_block_count; ++i) {
    sums[i] =
        blur_strip(job, int64_t(i / x_block_count) * height * width, i % x_block_count * INNER_COLUMNS, height, width);
  }
  if (total) *total = std::accumulate(sums.begin(), sums.end(), 0.0);
}

#endif
}  // namespace cuda_ops::BACKEND
