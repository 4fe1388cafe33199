// A sparse convolution's weight gradient on Hopper, over only the (output row, input row) pairs that exist.
//
// A block scans a part of a tap's table, queues its pairs in shared memory, and multiplies 64 of them at each step. The
// parts have equal costs. Each is a range of offsets within every band of rows, so that all blocks advance through the
// rows together and find them in the L2 cache. blockIdx.y selects a group of 32 taps.
#pragma once

#include "cuda_ops/convolution/warpgroup.cuh"

namespace cuda_ops::cuda::warpgroup {

constexpr int kScanRows = 1024;
constexpr int kQueueLength = kScanRows + 64;

struct WeightGradient {
  const BFloat16 *x, *grad;
  const int32_t* table;
  const int32_t* pair_counts;  // those of SortedRows, or null
  float* grad_weight;
  int row_count;
  const int32_t* limit;
  int taps, c_in, c_out;
  int band_count;
};

template <class T>
constexpr int kWeightGradientStageBytes = (T::kRows + kPanelWidth * T::kColumnPanels) * kRowBytes;

#ifndef WITHOUT_WGMMA

// Returns the range of offsets within a band that part `part` of `part_count` takes of this lane's tap.
__device__ inline int2 find_offsets(const WeightGradient& p, int row_count, int band_rows, int part, int part_count) {
  constexpr int kRowsPerPair = 8;  // scanning this many rows takes as long as multiplying one pair
  const int tap = 32 * blockIdx.y + threadIdx.x % 32;
  const int estimated_count = 2 * tap + 1 == p.taps ? row_count : row_count / 8;  // a central tap reads every row
  const int64_t cost =
      tap >= p.taps ? 0 : 1 + row_count / kRowsPerPair + int64_t(p.pair_counts ? p.pair_counts[tap] : estimated_count);
  const int64_t cumulative_cost = scan_warp(cost);
  const int64_t total_cost = __shfl_sync(~0u, cumulative_cost, 31);
  const auto get_offset = [&](int boundary) {
    const float fraction =
        float(total_cost * boundary - (cumulative_cost - cost) * part_count) / float(cost * part_count);
    return cost == 0 ? 0 : fraction >= 1 ? band_rows : int(fmaxf(fraction, 0) * band_rows);
  };
  return {get_offset(part), get_offset(part + 1)};
}

// The producers' ring buffer of (output row, input row) pairs, which they fill from one tap's table.
template <class T>
struct PairQueue {
  static constexpr int kDepth = kScanRows / T::kProducerThreads;

  int2* pairs;
  const int32_t* table;
  int row_count, band_rows, first_offset, end_offset;
  int band_start = 0, scan_offset = first_offset;
  int start = 0, length = 0;
  int entries[kDepth];  // loaded one scan ahead

  __device__ int get_row(int i) const {
    return band_start + scan_offset + (threadIdx.x % T::kProducerThreads / 32 * kDepth + i) * 32 + threadIdx.x % 32;
  }
  __device__ void load_entries() {
    const int end = min(band_start + end_offset, row_count);
#pragma unroll
    for (int i = 0; i < kDepth; ++i) entries[i] = get_row(i) < end ? table[get_row(i)] : -1;
  }
  __device__ void scan() {
    __shared__ int warp_counts[T::kProducerThreads / 32];
    const int own_warp = threadIdx.x % T::kProducerThreads / 32;
    int count = 0;
#pragma unroll
    for (int i = 0; i < kDepth; ++i) count += entries[i] >= 0;
    count = __reduce_add_sync(~0u, count);
    if (threadIdx.x % 32 == 0) warp_counts[own_warp] = count;
    synchronize_producers<T>();
    int position = start + length;
#pragma unroll
    for (int warp = 0; warp < T::kProducerThreads / 32; ++warp) {
      if (warp < own_warp) position += warp_counts[warp];
      length += warp_counts[warp];
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const uint32_t present = __ballot_sync(~0u, entries[i] >= 0);
      const int index = position + __popc(present & ((1u << threadIdx.x % 32) - 1));
      if (entries[i] >= 0) pairs[index < kQueueLength ? index : index - kQueueLength] = {get_row(i), entries[i]};
      position += __popc(present);
    }
    scan_offset += kScanRows;
    if (scan_offset >= end_offset) {
      scan_offset = first_offset;
      band_start += band_rows;
    }
    load_entries();
    synchronize_producers<T>();
  }
  // Queues one pair more than a stage if the table has it, which shows whether the stage is the last.
  __device__ void fill() {
    while (length <= 64 && band_start < row_count) scan();
  }
  __device__ void pop_stage() {
    length -= 64;
    start = start + 64 < kQueueLength ? start + 64 : 0;
  }
};

// Starts copying the gradients and inputs of the queue's first 64 pairs.
template <class T>
__device__ void load_pairs(const WeightGradient& p, const PairQueue<T>& queue, int first_out, int first_in,
                           uint32_t stage) {
  constexpr int kPasses = 64 / T::kRowsPerPass;
  const int chunk = threadIdx.x % 8;
  const int copy_row = threadIdx.x % T::kProducerThreads / 8;
  first_out += 8 * chunk;
  first_in += 8 * chunk;
  int2 pairs[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) pairs[pass] = queue.pairs[queue.start + copy_row + pass * T::kRowsPerPass];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const bool is_present = copy_row + pass * T::kRowsPerPass < queue.length;
    const uint32_t destination = stage + get_chunk_offset(copy_row, chunk) + pass * T::kRowsPerPass * kRowBytes;
    const char* grad = get_row_address(p.grad + first_out, pairs[pass].x, 2 * p.c_out);
    const char* x = get_row_address(p.x + first_in, pairs[pass].y, 2 * p.c_in);
#pragma unroll
    for (int channel = 0; channel < T::kRows; channel += kPanelWidth) {
      if (first_out + channel < p.c_out) copy_chunk(destination + channel * kRowBytes, grad + 2 * channel, is_present);
    }
#pragma unroll
    for (int channel = 0; channel < T::kColumns; channel += kPanelWidth) {
      if (first_in + channel < p.c_in) {
        copy_chunk(destination + (T::kRows + channel) * kRowBytes, x + 2 * channel, is_present);
      }
    }
  }
}

// Adjacent lanes exchange half of their values, so that each adds four consecutive channels of one row.
template <class T>
__device__ void add_to_gradient(const WeightGradient& p, const Accumulator<T>& total, int tap, int first_out,
                                int first_in) {
  const bool is_odd = threadIdx.x % 2;
#pragma unroll
  for (int block = 0; block < T::kRowBlocks; ++block) {
    const int row = first_out + total.get_row(block, is_odd);
    float* destination = p.grad_weight + (int64_t(row) * p.taps + tap) * p.c_in;
#pragma unroll
    for (int j = 0; j < T::kColumns / 8; ++j) {
      const float* values = total.values[block] + 4 * j;
      const float first = __shfl_xor_sync(~0u, is_odd ? values[0] : values[2], 1);
      const float second = __shfl_xor_sync(~0u, is_odd ? values[1] : values[3], 1);
      const int column = first_in + total.get_column(j) - 2 * is_odd;
      if (row >= p.c_out || column >= p.c_in) continue;
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(destination + column),
                   "f"(is_odd ? first : values[0]), "f"(is_odd ? second : values[1]), "f"(is_odd ? values[2] : first),
                   "f"(is_odd ? values[3] : second) : "memory");
    }
  }
}

#endif

template <class T>
__global__ __launch_bounds__(T::kThreads, T::kResident) void weight_gradient_kernel(const WeightGradient p) {
#ifndef WITHOUT_WGMMA
  constexpr int kStageBytes = kWeightGradientStageBytes<T>;
  extern __shared__ __align__(kAlignment) uint8_t shared[];
  __shared__ Pipeline<T> pipeline;
  __shared__ bool is_last_stage[T::kStages];  // of a tap
  if (threadIdx.x == 0) pipeline.initialize(1);
  __syncthreads();
  const int row_count = min(p.row_count, *p.limit);
  const int in_tiles = (p.c_in + T::kColumns - 1) / T::kColumns;
  const int tile_count = in_tiles * ((p.c_out + T::kRows - 1) / T::kRows);
  const int first_in = blockIdx.x % in_tiles * T::kColumns;
  const int first_out = blockIdx.x % tile_count / in_tiles * T::kRows;
  const int band_rows = (row_count + p.band_count - 1) / p.band_count;
  const int2 offsets = find_offsets(p, row_count, band_rows, blockIdx.x / tile_count, gridDim.x / tile_count);
  const uint32_t first_stage = get_shared_address(shared);
  const auto get_stage = [&](unsigned sequence) { return first_stage + sequence % T::kStages * kStageBytes; };
  unsigned sequence = 0;  // the number of stages so far
  uint32_t lanes = __ballot_sync(~0u, offsets.y > offsets.x);

  if (threadIdx.x >= T::kConsumerThreads) {
    pipeline.start_producer();
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      PairQueue<T> queue{reinterpret_cast<int2*>(shared + T::kStages * kStageBytes),
                         p.table + int64_t(32 * blockIdx.y + lane) * row_count,
                         row_count,
                         band_rows,
                         __shfl_sync(~0u, offsets.x, lane),
                         __shfl_sync(~0u, offsets.y, lane)};
      queue.load_entries();
      do {
        queue.fill();
        pipeline.wait_until_released(sequence);
        if (threadIdx.x == T::kConsumerThreads) {
          is_last_stage[sequence % T::kStages] = queue.length <= 64;
          pipeline.signal_after_stores(sequence);
        }
        load_pairs(p, queue, first_out, first_in, get_stage(sequence));
        pipeline.signal_after_copies(sequence++);
        queue.pop_stage();
      } while (queue.length > 0);
    }
    pipeline.finish_producer();
    return;
  }

  pipeline.start_consumer();
  for (; lanes; lanes &= lanes - 1) {
    Accumulator<T> total;
    const unsigned first_sequence = sequence;
    for (bool is_last = false; !is_last; ++sequence) {
      pipeline.wait_until_filled(sequence);
      is_last = __any_sync(~0u, is_last_stage[sequence % T::kStages]);
      total.template multiply_stage<true, true>(get_stage(sequence));
      total.template wait_for_products<T::kPending>();
      if (sequence >= first_sequence + T::kPending) pipeline.release(sequence - T::kPending);
    }
    total.template wait_for_products<0>();
    if (T::kPending) pipeline.release(sequence - 1);
    add_to_gradient(p, total, 32 * blockIdx.y + __ffs(lanes) - 1, first_out, first_in);
  }
#endif
}

template <class T>
void launch_weight_gradient(Context context, const WeightGradient& p) {
  constexpr int kMinRowsPerPart = 1024;
  const int tile_count = ceil_div(p.c_in, T::kColumns) * ceil_div(p.c_out, T::kRows);
  const int max_part_count = std::min(p.taps, 32) * ceil_div(p.row_count, kMinRowsPerPart);
  const int part_count = std::clamp(count_resident_blocks<T>() / tile_count, 1, max_part_count);
  launch(context, weight_gradient_kernel<T>, dim3(part_count * tile_count, ceil_div(p.taps, 32)), T::kThreads,
         T::kStages * kWeightGradientStageBytes<T> + kQueueLength * sizeof(int2), p);
}

}  // namespace cuda_ops::cuda::warpgroup
