// A chain of layers, applied to blocks of rows that stay in the cache. cpu.py describes the chain.
#include <atomic>

#include "cuda_ops/native/simd.h"

namespace cuda_ops::cpu {
namespace {

constexpr int kTileRows = 6;  // a register tile has two vectors of output channels for each
constexpr int kLinearBlockRows = 96;
constexpr int kConvolutionBlockRows = 384;  // a tap has an input for only some of them

struct Layer {
  const float* weight;  // (taps, panels, in_channels, 2 * lanes)
  const float* bias;    // (panels * 2 * lanes,)
  int in_channels, out_channels;
};

struct Norm {
  const float* weight;
  const float* bias;
  float eps;
};

// Leaves room for whole groups of vectors, and for rows to fall into different cache sets.
int64_t get_scratch_stride(int channels) { return 64 * ceil_div(channels, 64) + 16; }

template <int kLanes>
HD void normalize_row(const Norm& norm, const float* source, int channels, float* target) {
  using S = Simd<kLanes>;
  const int vector_end = channels / kLanes * kLanes;
  typename S::Floats sums = {}, squares = {};
  for (int c = 0; c < vector_end; c += kLanes) sums += S::load(source + c);
  float mean = S::sum(sums);
  for (int c = vector_end; c < channels; ++c) mean += source[c];
  mean /= channels;
  for (int c = 0; c < vector_end; c += kLanes) squares += (S::load(source + c) - mean) * (S::load(source + c) - mean);
  float variance = S::sum(squares);
  for (int c = vector_end; c < channels; ++c) variance += (source[c] - mean) * (source[c] - mean);
  const float scale = 1 / std::sqrt(variance / channels + norm.eps);
#pragma omp simd
  for (int c = 0; c < channels; ++c) target[c] = (source[c] - mean) * scale * norm.weight[c] + norm.bias[c];
}

// gelu(x) = max(x, 0) - |x| Q(|x|), where Q is the normal distribution's tail. The polynomial approximates
// log2(Q), so that the absolute error is below 1e-7.
template <int kLanes>
HD void apply_gelu(float* row, int channels) {
  using S = Simd<kLanes>;
  using Floats = typename S::Floats;
  constexpr int kCount = 4;
  const Floats zero = S::broadcast(0), limit = S::broadcast(6);
  for (float* x = row; x < row + channels; x += kCount * kLanes) {
    Floats magnitudes[kCount], tails[kCount];
    UNROLL for (int i = 0; i < kCount; ++i) {
      tails[i] = magnitudes[i] = S::min(limit, S::max(-S::load(x + i * kLanes), S::load(x + i * kLanes)));
    }
    S::evaluate_polynomial({6.46733977e-6f, -3.61839012e-5f, -0.000479465859f, 0.00747754678f, -0.0527529357f,
                            -0.459136262f, -1.15111166f, -1.f}, tails);
    S::exp2(tails);
    UNROLL for (int i = 0; i < kCount; ++i) {
      S::store(x + i * kLanes, S::max(zero, S::load(x + i * kLanes)) - magnitudes[i] * tails[i]);
    }
  }
}

// Adds `inputs[i]` times the weight of `tap` to `outputs[i]`. `count` is a multiple of kTileRows.
template <int kLanes>
HD void add_products(const Layer& layer, int tap, const float* const* inputs, float* const* outputs, int count) {
  using S = Simd<kLanes>;
  const int64_t panel_count = ceil_div(layer.out_channels, 2 * kLanes);
  const int depth = layer.in_channels;
  for (int panel = 0; panel < panel_count; ++panel) {
    const float* weight = layer.weight + (tap * panel_count + panel) * depth * 2 * kLanes;
    for (int first = 0; first < count; first += kTileRows) {
      typename S::Floats tile[kTileRows][2] = {};
      _Pragma("GCC unroll 4") for (int64_t c = 0; c < depth; ++c) {
        const auto low = S::load(weight + 2 * c * kLanes), high = S::load(weight + (2 * c + 1) * kLanes);
        UNROLL for (int row = 0; row < kTileRows; ++row) {
          tile[row][0] += inputs[first + row][c] * low;
          tile[row][1] += inputs[first + row][c] * high;
        }
      }
      UNROLL for (int row = 0; row < kTileRows; ++row) {
        float* target = outputs[first + row] + panel * 2 * kLanes;
        UNROLL for (int i = 0; i < 2; ++i) S::store(target + i * kLanes, S::load(target + i * kLanes) + tile[row][i]);
      }
    }
  }
}

// A task is one block of output rows.
struct ChainJob {
  const float* x;
  int64_t input_count, output_count;
  const int32_t* table;
  int taps;
  Norm input_norm;
  Layer first_layer;
  bool has_gelu;
  Layer second_layer;
  Norm output_norm;
  const float* residual;
  float* out;
  int block_rows;
  int64_t narrow_stride, hidden_stride;  // the narrow buffer holds the normalized input, then the second output
  std::atomic<bool>* has_invalid_index;

  // Writes `count` rows to `target`. Row i reads row i of `source`, or the rows in column i of `indices`.
  template <int kLanes>
  HD void apply_layer(const Layer& layer, const float* source, int64_t source_stride, const int32_t* indices,
                      int count, float* target, int64_t target_stride) const {
    using S = Simd<kLanes>;
    const int padded_channels = 2 * kLanes * ceil_div(layer.out_channels, 2 * kLanes);
    for (int row = 0; row <= count; ++row) {  // the extra row takes the products that fill the last tile
      float* values = target + row * target_stride;
      for (int c = 0; c < padded_channels; c += kLanes) S::store(values + c, S::load(layer.bias + c));
    }
    const float* inputs[kConvolutionBlockRows + kTileRows];
    float* outputs[kConvolutionBlockRows + kTileRows];
    for (int tap = 0; tap < (indices ? taps : 1); ++tap) {
      int pair_count = 0;
      for (int row = 0; row < count; ++row) {
        const int64_t index = indices ? indices[tap * output_count + row] : row;
        if (indices && index >= input_count) return has_invalid_index->store(true);
        inputs[pair_count] = source + std::max<int64_t>(index, 0) * source_stride;
        outputs[pair_count] = target + row * target_stride;
        pair_count += index >= 0;
      }
      for (; pair_count % kTileRows; ++pair_count) {
        inputs[pair_count] = inputs[0];
        outputs[pair_count] = target + count * target_stride;
      }
      add_products<kLanes>(layer, tap, inputs, outputs, pair_count);
    }
  }

  template <int kLanes>
  HD void run(int64_t task, float* scratch) const {
    const int64_t first_row = task * block_rows;
    const int count = std::min<int64_t>(block_rows, output_count - first_row);
    float* narrow = scratch;
    float* result = narrow + (block_rows + 1) * narrow_stride;
    int64_t stride = first_layer.in_channels;
    const float* source = table ? x : x + first_row * stride;
    if (input_norm.weight) {
      for (int row = 0; row < count; ++row) {
        normalize_row<kLanes>(input_norm, source + row * stride, stride, narrow + row * narrow_stride);
      }
      source = narrow;
      stride = narrow_stride;
    }
    apply_layer<kLanes>(first_layer, source, stride, table ? table + first_row : nullptr, count, result, hidden_stride);
    stride = hidden_stride;
    int channels = first_layer.out_channels;
    for (int row = 0; has_gelu && row < count; ++row) apply_gelu<kLanes>(result + row * stride, channels);
    if (second_layer.weight) {
      apply_layer<kLanes>(second_layer, result, stride, nullptr, count, narrow, narrow_stride);
      result = narrow;
      stride = narrow_stride;
      channels = second_layer.out_channels;
    }
    for (int row = 0; row < count; ++row) {
      float* values = result + row * stride;
      if (output_norm.weight) normalize_row<kLanes>(output_norm, values, channels, values);
      const int64_t start = (first_row + row) * channels;
#pragma omp simd
      for (int c = 0; c < channels; ++c) out[start + c] = residual ? residual[start + c] + values[c] : values[c];
    }
  }
};

}  // namespace

// A null pointer omits its step. `input_norm_weight` must be null if `table` is not.
void apply_layer_chain(Context context, int lanes, const float* x, int64_t input_count, int64_t output_count,
                       const int32_t* table, int taps, const float* input_norm_weight, const float* input_norm_bias,
                       float input_eps, const float* first_weight, const float* first_bias, int in_channels,
                       int hidden_channels, int has_gelu, const float* second_weight, const float* second_bias,
                       int out_channels, const float* output_norm_weight, const float* output_norm_bias,
                       float output_eps, const float* residual, float* out) {
  request_huge_pages(out, output_count * out_channels);
  std::atomic<bool> has_invalid_index = false;
  const int block_rows = table ? kConvolutionBlockRows : kLinearBlockRows;
  const ChainJob job{x, input_count, output_count, table, taps,
                     {input_norm_weight, input_norm_bias, input_eps},
                     {first_weight, first_bias, in_channels, hidden_channels}, has_gelu != 0,
                     {second_weight, second_bias, hidden_channels, out_channels},
                     {output_norm_weight, output_norm_bias, output_eps}, residual, out, block_rows,
                     get_scratch_stride(std::max(in_channels, second_weight ? out_channels : 0)),
                     get_scratch_stride(hidden_channels), &has_invalid_index};
  const int64_t scratch_size = (block_rows + 1) * (job.narrow_stride + job.hidden_stride);
  for_each_task(context, lanes, ceil_div(output_count, block_rows), scratch_size, job);
  if (has_invalid_index) throw std::out_of_range("the kernel map's table has an index past the last row of x");
}
REGISTER_KERNEL(apply_layer_chain);

}  // namespace cuda_ops::cpu
