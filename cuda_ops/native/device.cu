#include "cuda_ops/native/kernel.h"

namespace cuda_ops::registry {

int64_t call_on_device(int device, const Kernel& kernel, Context context, const Argument* arguments) {
  struct DeviceGuard {
    int previous, current;
    explicit DeviceGuard(int device) : current(device) {
      cuda::check_cuda(cudaGetDevice(&previous));
      if (previous != current) cuda::check_cuda(cudaSetDevice(current));
    }
    ~DeviceGuard() {
      if (previous != current) cudaSetDevice(previous);
    }
  } guard(device);
  const int64_t result = kernel.call(context, arguments);
  cuda::check_cuda(cudaGetLastError());
  return result;
}

}  // namespace cuda_ops::registry
