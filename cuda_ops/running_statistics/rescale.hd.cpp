// `table` holds each layer's cumulative channel count, then each one's buffers, then each one's decay as a double.
// `values` is (2, channels), the recorded means and variances, and `counts` holds the recorded update counts.
#include "cuda_ops/native/kernel.h"

namespace cuda_ops::BACKEND {
namespace {

struct Buffers {
  float *mean, *variance;
  const int64_t* update_count;
};

// The buffers of one channel, whose index counts the channels of all layers.
HD Buffers get_channel_buffers(const int64_t* table, int layer_count, int layer, int64_t channel) {
  const Buffers buffers = reinterpret_cast<const Buffers*>(table + layer_count)[layer];
  const int64_t index = channel - (layer ? table[layer - 1] : 0);
  return {buffers.mean + index, buffers.variance + index, buffers.update_count};
}

}  // namespace

void record_running_statistics(Context context, const int64_t* table, int layer_count, int64_t channels, float* values,
                               int64_t* counts) {
  for_each(context, channels, LAMBDA(int64_t channel) {
    const int layer = upper_bound<int>(table, layer_count, channel);
    const Buffers buffers = get_channel_buffers(table, layer_count, layer, channel);
    values[channel] = *buffers.mean;
    values[channels + channel] = *buffers.variance;
    if (channel + 1 == table[layer]) counts[layer] = *buffers.update_count;
  });
}
REGISTER_KERNEL(record_running_statistics);

void rescale_running_statistics(Context context, const int64_t* table, int layer_count, int64_t channels,
                                const float* values, const int64_t* counts, double max_decay) {
  for_each(context, channels, LAMBDA(int64_t channel) {
    const int layer = upper_bound<int>(table, layer_count, channel);
    const Buffers buffers = get_channel_buffers(table, layer_count, layer, channel);
    const double decay = reinterpret_cast<const double*>(table + 4 * layer_count)[layer];
    if (decay <= max_decay) return;
    const double update_count = fmax(double(*buffers.update_count - counts[layer]), 1.0);
    const float factor = (1 - pow(max_decay, update_count)) / (1 - pow(decay, update_count));
    *buffers.mean = values[channel] + factor * (*buffers.mean - values[channel]);
    const float variance = values[channels + channel] + factor * (*buffers.variance - values[channels + channel]);
    *buffers.variance = variance < 0 ? 0 : variance;  // rounding errors are rescaled too
  });
}
REGISTER_KERNEL(rescale_running_statistics);

}  // namespace cuda_ops::BACKEND
