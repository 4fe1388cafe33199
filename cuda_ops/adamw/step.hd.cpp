#include "cuda_ops/native/kernel.h"

namespace cuda_ops::BACKEND {
namespace {

constexpr int kChunkSize = 4;

struct alignas(16) Chunk {
  float values[kChunkSize];
};

// The rows of the tables that __init__.py builds.
struct Slot {
  float *parameter, *exp_avg, *exp_avg_sq, *step;
  int64_t count, group_index;
};
struct Settings {
  double lr, beta1, beta2, eps, weight_decay;
};

// The coefficients of one tensor's update.
struct alignas(16) Update {
  float decay, beta1, weight1, beta2, weight2, step_size, bias_correction, eps;

  HD void apply(float grad, float& parameter, float& exp_avg, float& exp_avg_sq) const {
    exp_avg = beta1 * exp_avg + weight1 * grad;
    exp_avg_sq = beta2 * exp_avg_sq + weight2 * grad * grad;
    parameter -= decay * parameter;
    parameter -= step_size * exp_avg / (sqrtf(exp_avg_sq) * bias_correction + eps);
  }
};

HD Chunk& get_chunk(float* address) { return *reinterpret_cast<Chunk*>(address); }

}  // namespace

// `slot_table` holds each tensor's cumulative chunk count, followed by the slots. `step_table` holds each gradient's
// address, followed by each group's settings. `workspace` has room for one Update for each tensor.
void adamw_step(Context context, const int64_t* slot_table, const int64_t* step_table, int tensor_count,
                int64_t chunk_count, float* workspace) {
  const Slot* slots = reinterpret_cast<const Slot*>(slot_table + tensor_count);
  const Settings* groups = reinterpret_cast<const Settings*>(step_table + tensor_count);
  Update* updates = reinterpret_cast<Update*>(workspace);
  for_each(context, tensor_count, LAMBDA(int64_t index) {
    const Settings group = groups[slots[index].group_index];
    const double step = *slots[index].step += 1;
    updates[index] = {float(group.lr * group.weight_decay),
                      float(group.beta1),
                      float(1 - group.beta1),
                      float(group.beta2),
                      float(1 - group.beta2),
                      float(group.lr / (1 - pow(group.beta1, step))),
                      float(1 / sqrt(1 - pow(group.beta2, step))),
                      float(group.eps)};
  });
  for_each(context, chunk_count, LAMBDA(int64_t chunk) {
    const int index = upper_bound<int>(slot_table, tensor_count, chunk);
    const Slot slot = slots[index];
    const Update update = updates[index];
    const float* grads = reinterpret_cast<const float*>(step_table[index]);
    const int64_t start = (chunk - (index ? slot_table[index - 1] : 0)) * kChunkSize;
    const uintptr_t address_bits = uintptr_t(slot.parameter) | uintptr_t(slot.exp_avg) | uintptr_t(slot.exp_avg_sq);
    if (start + kChunkSize > slot.count || address_bits % sizeof(Chunk)) {
      for (int64_t i = start; i < start + kChunkSize && i < slot.count; ++i) {
        update.apply(grads[i], slot.parameter[i], slot.exp_avg[i], slot.exp_avg_sq[i]);
      }
      return;
    }
    Chunk parameter = get_chunk(slot.parameter + start);
    Chunk exp_avg = get_chunk(slot.exp_avg + start);
    Chunk exp_avg_sq = get_chunk(slot.exp_avg_sq + start);
    for (int i = 0; i < kChunkSize; ++i) {  // a gradient may be an unaligned view of a larger allocation
      update.apply(grads[start + i], parameter.values[i], exp_avg.values[i], exp_avg_sq.values[i]);
    }
    get_chunk(slot.parameter + start) = parameter;
    get_chunk(slot.exp_avg + start) = exp_avg;
    get_chunk(slot.exp_avg_sq + start) = exp_avg_sq;
  });
}
REGISTER_KERNEL(adamw_step);

}  // namespace cuda_ops::BACKEND
