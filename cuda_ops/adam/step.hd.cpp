#include "cuda_ops/adam/adam.h"

namespace cuda_ops::BACKEND {
namespace {

struct AdamStepJob {
  static constexpr int CHUNK_SIZE = 512;
  struct Scratch {};
  GradientSink sink;
  const float* gradient;

  LANE_FUNCTION void operator()(int64_t first, int size, int lane, Scratch&) const {
    sink.write_gradient(first, size, lane, gradient + first);
  }
};

}  // namespace

void adam_step(Context context, int64_t count, float* tensor, SINK_PARAMETERS(tensor)) {
  AdamStepJob job{MAKE_SINK(tensor), tensor_grad};
  job.sink.grad = nullptr;
  for_each_chunk(context, count, job);
}
REGISTER_KERNEL(adam_step);

}  // namespace cuda_ops::BACKEND
