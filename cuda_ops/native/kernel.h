// The header of every kernel source: the launch context, a parallel loop for CPU and CUDA, and registration.
//
// A kernel is a function `void name(Context, ...)` in namespace cuda_ops::BACKEND whose other parameters
// are pointers and numbers. After REGISTER_KERNEL(name), Python calls it as `native.kernels.name(...)`
// with tensors in place of the pointers. Kernels allocate no device memory, and synchronize only to
// return a size.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __CUDACC__
#include <cuda_runtime.h>
#define BACKEND cuda
#define HD __host__ __device__ __forceinline__
#define LAMBDA [=] __device__
#else
#define BACKEND cpu
#define HD inline __attribute__((always_inline))
#define LAMBDA [=]
#endif

// Compiles a hot CPU function for several instruction sets; the loader picks the best one.
#if defined(__x86_64__) && defined(__linux__) && !defined(__clang__) && !defined(__CUDACC__)
#define SIMD_CLONES __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define SIMD_CLONES
#endif

namespace cuda_ops {

struct Context {
  int threads;   // CPU kernels: the number of OpenMP threads
  void* stream;  // CUDA kernels: the cudaStream_t to launch on
};

// Storage for torch.bfloat16. Arithmetic happens in float.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  HD BFloat16(float value) {
    uint32_t word;
    memcpy(&word, &value, 4);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  HD operator float() const {
    const uint32_t word = uint32_t(bits) << 16;
    float value;
    memcpy(&value, &word, 4);
    return value;
  }
};

HD int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Returns the first index in sorted `values[0, count)` whose element exceeds `value`. For an offset tensor
// and a row index, that is the row's batch index.
template <class Index = int64_t, class T>
HD Index upper_bound(const T* values, int64_t count, int64_t value) {
  Index low = 0;
  Index high = count;
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (values[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low;
}

namespace BACKEND {
#ifdef __CUDACC__

inline cudaStream_t get_stream(Context context) { return static_cast<cudaStream_t>(context.stream); }

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

template <class Body>
__global__ void for_each_kernel(int64_t count, Body body) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) body(i);
}

// Runs `body(i)`, written as `LAMBDA(int64_t i) {...}`, for every i in [0, count), in any order.
template <class Body>
void for_each(Context context, int64_t count, Body body) {
  if (count > 0) for_each_kernel<<<ceil_div(count, 256), 256, 0, get_stream(context)>>>(count, body);
}

#else

template <class Body>
void for_each(Context context, int64_t count, Body body) {
#pragma omp parallel for num_threads(context.threads) schedule(static) if (count >= 2048)
  for (int64_t i = 0; i < count; ++i) body(i);
}

#endif
}  // namespace BACKEND

namespace registry {

union Argument {
  void* pointer;
  int64_t integer;
  double real;
};

struct Kernel {
  std::string name;
  bool on_cuda;
  std::vector<std::string> parameters;  // "int", "float", "any" for void*, or a pointer's torch dtype
  int64_t (*call)(Context, const Argument*);
};

inline std::vector<Kernel>& get_kernels() {
  static std::vector<Kernel> kernels;
  return kernels;
}

template <class T>
const char* get_type_name() {
  using Element = std::remove_cv_t<std::remove_pointer_t<T>>;
  if constexpr (!std::is_pointer_v<T>) return std::is_integral_v<T> ? "int" : "float";
  else if constexpr (std::is_void_v<Element>) return "any";
  else if constexpr (std::is_same_v<Element, BFloat16>) return "bfloat16";
  else if constexpr (std::is_same_v<Element, bool>) return "bool";
  else if constexpr (std::is_floating_point_v<Element>) return sizeof(Element) == 4 ? "float32" : "float64";
  else {
    static_assert(std::is_integral_v<Element>, "take a pointer to numbers, and cast it inside the kernel");
    return sizeof(Element) == 1 ? "uint8" : sizeof(Element) == 2 ? "int16" : sizeof(Element) == 4 ? "int32" : "int64";
  }
}

template <class T>
T unpack_argument(Argument argument) {
  if constexpr (std::is_pointer_v<T>) return static_cast<T>(argument.pointer);
  else if constexpr (std::is_floating_point_v<T>) return static_cast<T>(argument.real);
  else if (static_cast<int64_t>(static_cast<T>(argument.integer)) == argument.integer) return argument.integer;
  else throw std::overflow_error(std::to_string(argument.integer) + " is too large for this kernel");
}

template <auto function>
struct Binding;

template <class Result, class... Parameters, Result (*function)(Context, Parameters...)>
struct Binding<function> {
  template <size_t... I>
  static int64_t apply(Context context, const Argument* arguments, std::index_sequence<I...>) {
    if constexpr (std::is_void_v<Result>) return function(context, unpack_argument<Parameters>(arguments[I])...), 0;
    else return function(context, unpack_argument<Parameters>(arguments[I])...);
  }
  static int64_t call(Context context, const Argument* arguments) {
    return apply(context, arguments, std::index_sequence_for<Parameters...>());
  }
  static bool register_kernel(const char* name, bool on_cuda) {
    get_kernels().push_back({name, on_cuda, {get_type_name<Parameters>()...}, &call});
    return true;
  }
};

// Makes `device` current, calls the kernel, and turns a failed launch into an exception.
int64_t call_on_device(int device, const Kernel& kernel, Context context, const Argument* arguments);

}  // namespace registry
}  // namespace cuda_ops

#ifdef __CUDACC__
#define CUDA_OPS_ON_CUDA true
#else
#define CUDA_OPS_ON_CUDA false
#endif
#define CUDA_OPS_JOIN(a, b) a##b
#define CUDA_OPS_UNIQUE(line) CUDA_OPS_JOIN(registered_, line)

// Functions registered under one name are overloads, chosen by device and by the tensors' dtypes. A kernel
// may return an integer, such as the size of the workspace that it needs.
#define REGISTER_OVERLOAD(name, ...)             \
  static const bool CUDA_OPS_UNIQUE(__LINE__) = \
      ::cuda_ops::registry::Binding<&__VA_ARGS__>::register_kernel(#name, CUDA_OPS_ON_CUDA)
#define REGISTER_KERNEL(name) REGISTER_OVERLOAD(name, name)
