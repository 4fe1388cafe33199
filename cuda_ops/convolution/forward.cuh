// A sparse convolution or its input gradient on Hopper.
//
// An item's reduction runs over the concatenated channels of the taps that its rows use, so the channel count need only
// be a multiple of 8. A slot is the index of a tap among those. A block takes its items in reverse: it starts with the
// partial sums that the next block needs, and ends with the item that needs those of the previous block.
#pragma once

#include "cuda_ops/convolution/schedule.cuh"
#include "cuda_ops/native/columns.cuh"
#include "cuda_ops/native/pairs.cuh"

namespace cuda_ops::cuda::warpgroup {

constexpr int kMaxTaps = 27;

// With a float Output, `x` and `weight` are from split_float32, and c_in counts four elements for each channel.
template <class Output>
struct Convolution {
  const BFloat16 *x, *weight;
  const float* bias;
  const int32_t *table, *order, *masks;  // `order` and `masks` are those of SortedRows, or null
  const Output* residual;
  Output* out;
  char* workspace;
  int row_count;
  const int32_t* limit;
  int taps, c_in, c_out;
  bool flip;  // reads the weight's taps in reverse
  Divider by_c_in;
};

template <class T>
struct alignas(16) ItemIndices {
  int32_t input_rows[kMaxTaps][T::kRows + 4];  // padded against bank conflicts between slots
  uint8_t weight_taps[kMaxTaps];
};

template <class T, bool kTranspose>
constexpr int kConvolutionStageBytes =
    (T::kRows + (kTranspose ? kPanelWidth * T::kColumnPanels : T::kColumns)) * kRowBytes;

#ifndef WITHOUT_WGMMA

// Starts copying the table's entries for a tile of rows. Rows past the end repeat the last.
template <class T, class Output>
__device__ void load_indices(const Convolution<Output>& p, int row_count, int first_row, uint32_t mask,
                             ItemIndices<T>& indices) {
  const int lane = threadIdx.x % 32;
  for (int tap = threadIdx.x % T::kProducerThreads / 32; tap < p.taps; tap += T::kProducerThreads / 32) {
    if (!(mask >> tap & 1)) continue;
    const int slot = __popc(mask & ((1u << tap) - 1));
    const int32_t* entries = p.table + int64_t(tap) * row_count;
#pragma unroll
    for (int row = 0; row < T::kRows; row += 32) {
      copy_index(&indices.input_rows[slot][row + lane], entries + min(first_row + row + lane, row_count - 1));
    }
    if (lane == 0) indices.weight_taps[slot] = p.flip ? p.taps - 1 - tap : tap;
  }
}

// Starts copying the inputs and weights of the 64 indices of the reduction from `first_k`.
template <class T, bool kTranspose, class Output>
__device__ void load_stage(const Convolution<Output>& p, const ItemIndices<T>& indices, int first_column, int first_k,
                           int reduction_length, uint32_t stage) {
  const int chunk = threadIdx.x % 8;
  const int copy_row = threadIdx.x % T::kProducerThreads / 8;
  if (std::is_same_v<Output, float> && chunk >= 6) return;  // the unused fourth slice
  const int column_count = min(T::kColumns, p.c_out - first_column);
  const uint32_t weight_panel = stage + T::kRows * kRowBytes + get_chunk_offset(copy_row, chunk);
  const bool is_in_range = first_k + 8 * chunk < reduction_length;
  const int k = is_in_range ? first_k + 8 * chunk : 0;
  const int slot = p.by_c_in.divide(k);
  const int channel = k - slot * p.c_in;
  constexpr int kRowPasses = T::kRows / (4 * T::kRowsPerPass);
  int4 input_rows[kRowPasses];
#pragma unroll
  for (int pass = 0; pass < kRowPasses; ++pass) {
    input_rows[pass] = reinterpret_cast<const int4*>(indices.input_rows[slot])[copy_row + pass * T::kRowsPerPass];
  }
  if constexpr (kTranspose) {
    constexpr int kPasses = kPanelWidth / T::kRowsPerPass;
    const char* sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row_k = min(first_k + copy_row + pass * T::kRowsPerPass, reduction_length - 1);
      const int row_slot = p.by_c_in.divide(row_k);
      const int weight_row = (row_k - row_slot * p.c_in) * p.taps + indices.weight_taps[row_slot];
      sources[pass] = get_row_address(p.weight + first_column + 8 * chunk, weight_row, 2 * p.c_out);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int column = 0; column < T::kColumns; column += kPanelWidth) {
        if (column + 8 * chunk >= column_count) continue;
        copy_chunk(weight_panel + (column + pass * T::kRowsPerPass) * kRowBytes, sources[pass] + 2 * column,
                   first_k + copy_row + pass * T::kRowsPerPass < reduction_length);
      }
    }
  } else {
    const int stride = p.taps * p.c_in;
    const char* source =
        get_row_address(p.weight, first_column * stride + indices.weight_taps[slot] * p.c_in + channel, 2);
#pragma unroll
    for (int column = 0; column < T::kColumns; column += T::kRowsPerPass) {
      copy_chunk(weight_panel + column * kRowBytes,
                 get_row_address(source, min(column + copy_row, column_count - 1), 2 * stride), is_in_range);
    }
  }
  const char* source = get_row_address(p.x, channel, 2);
#pragma unroll
  for (int pass = 0; pass < kRowPasses; ++pass) {
    const int rows[4] = {input_rows[pass].x, input_rows[pass].y, input_rows[pass].z, input_rows[pass].w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      copy_chunk(stage + 4 * pass * T::kRowsPerPass * kRowBytes + get_chunk_offset(4 * copy_row + i, chunk),
                 get_row_address(source, rows[i], 2 * p.c_in), is_in_range && rows[i] >= 0);
    }
  }
}

// Adds the product of one stage of split_float32's slices, with the six terms that float32 can represent. Tensor cores
// truncate their sums, so the product starts from zero and from its smallest terms.
template <class T>
__device__ void multiply_float32(Accumulator<T>& total, Accumulator<T>& product, uint32_t stage) {
  static_assert(T::kRowBlocks == 1 && T::kPending == 0);
  product.begin_products();
  product.template multiply_slices<false, false, false>(stage, 0, 2);
  product.template multiply_slices<false, false>(stage, 2, 0);
  product.template multiply_slices<false, false>(stage, 1, 1);
  product.template multiply_slices<false, false>(stage, 0, 1);
  product.template multiply_slices<false, false>(stage, 1, 0);
  product.template multiply_slices<false, false>(stage, 0, 0);
  product.commit_products();
  product.template wait_for_products<0>();
#pragma unroll
  for (int i = 0; i < T::kColumns / 2; ++i) total.values[0][i] += product.values[0][i];
}

__device__ inline uint32_t add_pairs(uint32_t a, uint32_t b) {
  asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Writes a thread's part of one row, unless `row` is -1. Its columns are the pairs at `values[4 * j]`.
template <class T>
__device__ void store_row(const Convolution<float>& p, const float* values, int row, int first_column) {
#pragma unroll
  for (int j = 0; j < T::kColumns / 8; ++j) {
    const int column = first_column + Accumulator<T>::get_column(j);
    if (row < 0 || column >= p.c_out) continue;
    *reinterpret_cast<float2*>(p.out + int64_t(row) * p.c_out + column) = {values[4 * j], values[4 * j + 1]};
  }
}

template <class T>
__device__ void store_row(const Convolution<BFloat16>& p, const float* values, int row, int first_column) {
  constexpr int kVectors = T::kColumns / 32;
  const int column = first_column + threadIdx.x % 4 * 8;
  const int64_t offset = int64_t(row) * p.c_out + column;
  const int column_count = row < 0 ? 0 : p.c_out - column;
  constexpr int kBatch = kVectors > 4 ? kVectors / 2 : kVectors;  // residual vectors that are loaded before any is used
  uint4 residuals[kBatch];
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
#pragma unroll
    for (int i = v; v % kBatch == 0 && i < v + kBatch; ++i) {
      const bool has_residual = p.residual && 32 * i < column_count;
      residuals[i - v] = has_residual ? __ldg(reinterpret_cast<const uint4*>(p.residual + offset + 32 * i)) : uint4{};
    }
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = pack_bfloat16(values[16 * v + 4 * i], values[16 * v + 4 * i + 1]);
    transpose_row_words(pairs);
    const uint4 residual = residuals[v % kBatch];
    if (32 * v >= column_count) continue;
    *reinterpret_cast<uint4*>(p.out + offset + 32 * v) = {
        add_pairs(pairs[0], residual.x), add_pairs(pairs[1], residual.y), add_pairs(pairs[2], residual.z),
        add_pairs(pairs[3], residual.w)};
  }
}

template <class T>
__device__ void add_bias(Accumulator<T>& total, const float* bias, int first_column, int c_out) {
#pragma unroll
  for (int j = 0; j < T::kColumns / 8; ++j) {
    const float2 pair =
        __ldg(reinterpret_cast<const float2*>(bias + min(first_column + total.get_column(j), c_out - 2)));
#pragma unroll
    for (int i = 0; i < 4 * T::kRowBlocks; ++i) total.values[i / 4][4 * j + i % 4] += i % 2 ? pair.y : pair.x;
  }
}

#endif

template <class T, bool kTranspose, class Output>
__global__ __launch_bounds__(T::kThreads, T::kResident) void convolution_kernel(const Convolution<Output> p) {
#ifndef WITHOUT_WGMMA
  constexpr int kStageBytes = kConvolutionStageBytes<T, kTranspose>;
  extern __shared__ __align__(kAlignment) uint8_t shared[];
  __shared__ Pipeline<T> pipeline;
  __shared__ Position bounds[2];
  const int row_count = min(p.row_count, *p.limit);
  const int column_tiles = (p.c_out + T::kColumns - 1) / T::kColumns;
  const Schedule<T> schedule{p.masks, row_count, p.taps, p.c_in, column_tiles};
  if (threadIdx.x == 0) pipeline.initialize(0);
  schedule.find_bounds(bounds);
  const Position first = bounds[0], end = bounds[1];
  const int last_item = end.item - (end.step == 0);
  if (last_item < first.item) return;
  const auto load_mask = [&](int item) { return schedule.load_mask(schedule.get_row_tile(max(item, 0))); };
  const auto get_first_step = [&](int item) { return item == first.item ? first.step : 0; };
  const auto get_end_step = [&](int item, uint32_t mask) {
    return item == end.item ? end.step : schedule.count_steps(mask);
  };
  const uint32_t first_stage = get_shared_address(shared);
  const auto get_stage = [&](unsigned sequence) { return first_stage + sequence % T::kStages * kStageBytes; };
  unsigned sequence = 0;  // the number of stages so far
  uint32_t mask = load_mask(last_item), next_mask = load_mask(last_item - 1);

  if (threadIdx.x >= T::kConsumerThreads) {
    pipeline.start_producer();
    auto* indices = reinterpret_cast<ItemIndices<T>*>(shared + T::kStages * kStageBytes);
    load_indices(p, row_count, schedule.get_row_tile(last_item) * T::kRows, mask, indices[last_item % 2]);
    commit_copies();
    for (int item = last_item; item >= first.item; --item) {
      const uint32_t later_mask = load_mask(item - 2);
      commit_copies();  // the previous item's stages, which may stay in flight
      wait_for_copies<1>();
      synchronize_producers<T>();
      if (item > first.item) {
        load_indices(p, row_count, schedule.get_row_tile(item - 1) * T::kRows, next_mask, indices[(item - 1) % 2]);
      }
      commit_copies();
      const int first_column = schedule.get_first_column(item);
      const int end_step = get_end_step(item, mask);
      for (int step = get_first_step(item); step < end_step; ++step, ++sequence) {
        pipeline.wait_until_released(sequence);
        load_stage<T, kTranspose>(p, indices[item % 2], first_column, step * kPanelWidth, __popc(mask) * p.c_in,
                                  get_stage(sequence));
        pipeline.signal_after_copies(sequence);
      }
      mask = next_mask;
      next_mask = later_mask;
    }
    pipeline.finish_producer();
    return;
  }

  pipeline.start_consumer();
  const PartialSums<T> partial_sums{p.workspace};
  for (int item = last_item; item >= first.item; --item) {
    const int first_column = schedule.get_first_column(item);
    const unsigned first_sequence = sequence;
    const unsigned end_sequence = sequence + get_end_step(item, mask) - get_first_step(item);
    mask = next_mask;
    next_mask = load_mask(item - 2);
    Accumulator<T> total;
    int output_rows[2 * T::kRowBlocks];
#pragma unroll
    for (int i = 0; i < 2 * T::kRowBlocks; ++i) {
      const int row = schedule.get_row_tile(item) * T::kRows + total.get_row(i / 2, i % 2);
      output_rows[i] = row >= row_count ? -1 : p.order ? p.order[row] : row;
    }
    [[maybe_unused]] Accumulator<T> product;
    do {  // ptxas serializes the products if the final wait can follow the zeroing directly
      pipeline.wait_until_filled(sequence);
      if constexpr (std::is_same_v<Output, float>) {
        multiply_float32(total, product, get_stage(sequence));
      } else {
        total.template multiply_stage<false, kTranspose>(get_stage(sequence));
        total.template wait_for_products<T::kPending>();
      }
      if (sequence >= first_sequence + T::kPending) pipeline.release(sequence - T::kPending);
    } while (++sequence < end_sequence);
    total.template wait_for_products<0>();
    if (T::kPending) pipeline.release(sequence - 1);

    if (item == end.item) {
      partial_sums.publish(total, get_first_step(item) == 0);
      continue;
    }
    if (get_first_step(item) > 0) partial_sums.add_earlier_blocks(total);
    if (p.bias) add_bias(total, p.bias, first_column, p.c_out);
#pragma unroll
    for (int i = 0; i < 2 * T::kRowBlocks; ++i) {
      store_row<T>(p, total.values[i / 2] + i % 2 * 2, output_rows[i], first_column);
    }
  }
#endif
}

template <class T, bool kTranspose, class Output>
void launch_convolution(Context context, const Convolution<Output>& p, int64_t workspace_bytes) {
  const int64_t item_count = ceil_div(p.row_count, T::kRows) * ceil_div(p.c_out, T::kColumns);
  const int block_count = std::min<int64_t>(count_resident_blocks<T>(), item_count * kMaxBlocksPerItem);
  if (block_count * T::kWorkspaceBytes > workspace_bytes) throw std::invalid_argument("the workspace is too small");
  launch(context, convolution_kernel<T, kTranspose, Output>, block_count, T::kThreads,
         T::kStages * kConvolutionStageBytes<T, kTranspose> + 2 * sizeof(ItemIndices<T>), p);
}

// Writes each 16 floats as three slices of 16 bfloat16 whose sum is exact, and leaves a fourth slice unwritten.
inline void split_float32(Context context, const float* values, int64_t count, BFloat16* slices) {
  for_each(context, count / 8, LAMBDA(int64_t i) {
    columns::Vector remainder = columns::load(values + 8 * i);
    for (int slice = 0; slice < 3; ++slice) {
      columns::store(slices + i / 2 * kPanelWidth + 16 * slice + i % 2 * 8, remainder);
      for (int c = 0; c < 8; ++c) remainder[c] -= float(__nv_bfloat16(remainder[c]));
    }
  });
}

}  // namespace cuda_ops::cuda::warpgroup
