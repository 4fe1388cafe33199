// Hopper's warpgroup matrix product (wgmma) on bfloat16 operands that cp.async gathers into shared memory.
//
// An operand is made of panels: rows of 64 elements whose eight 16-byte chunks are permuted by the 128-byte swizzle.
// A panel's row is a row or column of the result, or, in a transposed operand, one index of the reduction.
#pragma once

#include <algorithm>

#include "cuda_ops/native/kernel.h"

#if defined(__CUDA_ARCH__) && !(defined(__CUDA_ARCH_FEAT_SM90_ALL) && CUDART_VERSION >= 12010)
#define WITHOUT_WGMMA  // the kernels are empty for other architectures
#endif

namespace cuda_ops::cuda::warpgroup {

constexpr int kPanelWidth = 64;
constexpr int kRowBytes = 2 * kPanelWidth;
constexpr int kPanelBytes = 64 * kRowBytes;
constexpr int kAlignment = 1024;  // the period of the swizzle

// A block's tile of the result and its pipeline. kProducers warpgroups fill kStages stages. Each of kConsumers
// warpgroups computes kRowBlocks blocks of 64 rows, and keeps kPending (0 or 1) stages' products in flight across a
// step. kResident blocks share a multiprocessor.
template <int kConsumers, int kRowBlocks_, int kColumns_, int kStages_, int kPending_, int kResident_, int kProducers>
struct Tile {
  static constexpr int kRowBlocks = kRowBlocks_, kColumns = kColumns_, kStages = kStages_, kPending = kPending_;
  static constexpr int kResident = kResident_;
  static constexpr int kConsumerThreads = 128 * kConsumers, kProducerThreads = 128 * kProducers;
  static constexpr int kThreads = kConsumerThreads + kProducerThreads;
  static constexpr int kRows = 64 * kConsumers * kRowBlocks;
  static constexpr int kColumnPanels = (kColumns + kPanelWidth - 1) / kPanelWidth;
  static constexpr int kRowsPerPass = kProducerThreads / 8;  // eight threads copy one row of a panel
  static constexpr int64_t kWorkspaceBytes = kRows * kColumns * sizeof(float) + 128;  // see PartialSums

  // Producers give registers to consumers whose accumulators would not fit otherwise.
  static constexpr int kRegisters = 65536 / (kThreads * kResident) / 8 * 8;
  static constexpr bool kMovesRegisters = kRegisters < kRowBlocks * kColumns / 2 + 48;
  static constexpr int kProducerRegisters = kRegisters >= 128 ? 88 : 48;
  static constexpr int kConsumerRegisters =
      (kRegisters + (kRegisters - kProducerRegisters) * kProducers / kConsumers) / 8 * 8;
};

// Divides a dividend below 2^32 / divisor by a divisor of at least 2.
struct Divider {
  uint32_t multiplier;

  HD explicit Divider(uint32_t divisor) : multiplier(0xffffffffu / divisor + 1) {}
  __device__ int divide(int dividend) const { return __umulhi(dividend, multiplier); }
};

#ifndef WITHOUT_WGMMA

__device__ inline uint32_t get_shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

__device__ inline uint32_t get_chunk_offset(int row, int chunk) { return row * kRowBytes + ((chunk ^ (row & 7)) << 4); }

// Copies 16 bytes, or writes zeros without reading `source`.
__device__ inline void copy_chunk(uint32_t destination, const void* source, bool is_present) {
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent; }"
               ::"r"(destination), "l"(source), "r"(int(is_present)));
}

// Returns `base + index * stride_bytes`, in one instruction.
__device__ inline const char* get_row_address(const void* base, int index, int stride_bytes) {
  const char* address;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(stride_bytes), "l"(base));
  return address;
}

__device__ inline void copy_index(int32_t* destination, const int32_t* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(get_shared_address(destination)), "l"(source));
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last kPending groups of this thread's copies.
template <int kPending>
__device__ void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory"); }

template <class T>
__device__ void synchronize_producers() { asm volatile("bar.sync 1, %0;" ::"n"(T::kProducerThreads) : "memory"); }

// Returns the sum of `value` over this lane and the lower ones.
__device__ inline int64_t scan_warp(int64_t value) {
  for (int distance = 1; distance < 32; distance *= 2) {
    const int64_t preceding = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value += preceding;
  }
  return value;
}

// The barriers by which producer warps pass stages to consumer warps, and get them back.
template <class T>
struct Pipeline {
  uint64_t filled[T::kStages], released[T::kStages];

  __device__ void initialize(int extra_arrivals) {
    for (int stage = 0; stage < T::kStages; ++stage) {
      initialize_barrier(filled + stage, T::kProducerThreads + extra_arrivals);
      initialize_barrier(released + stage, T::kConsumerThreads / 32);
    }
  }
  static __device__ void start_producer() {
    if constexpr (T::kMovesRegisters) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(T::kProducerRegisters));
  }
  static __device__ void start_consumer() {
    if constexpr (T::kMovesRegisters) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(T::kConsumerRegisters));
  }
  __device__ void wait_until_released(unsigned step) { wait(released + step % T::kStages, ~(step / T::kStages) & 1); }
  __device__ void signal_after_copies(unsigned step) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(get_shared_address(filled + step % T::kStages))
                 : "memory");
  }
  __device__ void signal_after_stores(unsigned step) { arrive(filled + step % T::kStages); }
  static __device__ void finish_producer() { asm volatile("cp.async.wait_all;" ::: "memory"); }
  __device__ void wait_until_filled(unsigned step) {
    wait(filled + step % T::kStages, step / T::kStages & 1);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __device__ void release(unsigned step) {
    if (threadIdx.x % 32 == 0) arrive(released + step % T::kStages);
  }

 private:
  static __device__ void initialize_barrier(uint64_t* barrier, int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(get_shared_address(barrier)), "r"(count) : "memory");
  }
  static __device__ void arrive(uint64_t* barrier) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(get_shared_address(barrier)) : "memory");
  }
  static __device__ void wait(uint64_t* barrier, uint32_t parity) {
    asm volatile("{ .reg .pred done; retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra retry; }"
                 ::"r"(get_shared_address(barrier)), "r"(parity) : "memory");
  }
};

// Describes the 16 indices of the reduction from `16 * slice`.
template <bool kTransposed>
__device__ uint64_t make_descriptor(uint32_t address, int slice) {
  constexpr uint64_t kLeadingBytes = kTransposed ? kPanelBytes : 16;
  constexpr uint64_t kFields = uint64_t(1) << 62 | uint64_t(8 * kRowBytes >> 4) << 32 | kLeadingBytes >> 4 << 16;
  const uint32_t low = uint32_t(kFields) + ((address & 0x3ffff) >> 4) + slice * (kTransposed ? kRowBytes : 2);
  return kFields >> 32 << 32 | low;
}

#define WGMMA_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_16(i) WGMMA_4(i), WGMMA_4(i + 4), WGMMA_4(i + 8), WGMMA_4(i + 12)
#define WGMMA_32(i) WGMMA_16(i), WGMMA_16(i + 16)
#define WGMMA_N32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define WGMMA_N64 WGMMA_N32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define WGMMA_N96 WGMMA_N64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define WGMMA_N128 WGMMA_N96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA_N192                                                              \
  WGMMA_N128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
             ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define WGMMA_N256                                                                          \
  WGMMA_N192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
             ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA(n, inputs, ...)                                                                            \
  if constexpr (kColumns == n)                                                                           \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" WGMMA_N##n "}, " inputs ";" \
               : __VA_ARGS__                                                                             \
               : "l"(a), "l"(b), "n"(int(kAccumulate)), "n"(int(kTransposeA)), "n"(int(kTransposeB)))

// Starts d += a * b, or d = a * b, for a (64, 16) and a (16, kColumns) operand.
template <int kColumns, bool kTransposeA, bool kTransposeB, bool kAccumulate = true>
__device__ void multiply(float (&d)[kColumns / 2], uint64_t a, uint64_t b) {
  WGMMA(32, "%16, %17, %18, 1, 1, %19, %20", WGMMA_16(0));
  WGMMA(64, "%32, %33, %34, 1, 1, %35, %36", WGMMA_32(0));
  WGMMA(96, "%48, %49, %50, 1, 1, %51, %52", WGMMA_32(0), WGMMA_16(32));
  WGMMA(128, "%64, %65, %66, 1, 1, %67, %68", WGMMA_32(0), WGMMA_32(32));
  WGMMA(192, "%96, %97, %98, 1, 1, %99, %100", WGMMA_32(0), WGMMA_32(32), WGMMA_32(64));
  WGMMA(256, "%128, %129, %130, 1, 1, %131, %132", WGMMA_32(0), WGMMA_32(32), WGMMA_32(64), WGMMA_32(96));
}

// One thread's part of a tile. values[block][4 * j + 2 * h + i] is at get_row(block, h) and get_column(j) + i.
template <class T>
struct Accumulator {
  float values[T::kRowBlocks][T::kColumns / 2] = {};

  const int first_block = __shfl_sync(~0u, threadIdx.x / 128 * T::kRowBlocks, 0);  // marks it as uniform

  __device__ int get_row_block(int block) const { return first_block + block; }
  __device__ int get_row(int block, int half) const {
    return 64 * get_row_block(block) + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }
  static __device__ int get_column(int j) { return 8 * j + threadIdx.x % 4 * 2; }

  // Starts the product of one slice of each operand of a stage, which holds the panels of A and then those of B.
  template <bool kTransposeA, bool kTransposeB, bool kAccumulate = true>
  __device__ void multiply_slices(uint32_t stage, int a_slice, int b_slice) {
#pragma unroll
    for (int block = 0; block < T::kRowBlocks; ++block) {
      multiply<T::kColumns, kTransposeA, kTransposeB, kAccumulate>(
          values[block], make_descriptor<kTransposeA>(stage + get_row_block(block) * kPanelBytes, a_slice),
          make_descriptor<kTransposeB>(stage + T::kRows * kRowBytes, b_slice));
    }
  }
  __device__ void begin_products() {
    order_accesses();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  }
  __device__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

  template <bool kTransposeA, bool kTransposeB>
  __device__ void multiply_stage(uint32_t stage) {
    begin_products();
#pragma unroll
    for (int slice = 0; slice < 4; ++slice) multiply_slices<kTransposeA, kTransposeB>(stage, slice, slice);
    commit_products();
  }
  template <int kPending>
  __device__ void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
    order_accesses();
  }
  // Keeps the compiler from moving an access to the registers across this point.
  __device__ void order_accesses() {
#pragma unroll
    for (int block = 0; block < T::kRowBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < T::kColumns / 2; ++i) asm volatile("" : "+f"(values[block][i])::"memory");
    }
  }
};

#endif

template <class T>
int count_resident_blocks() {
  int device, multiprocessor_count;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&multiprocessor_count, cudaDevAttrMultiProcessorCount, device));
  return multiprocessor_count * T::kResident;
}

template <class Params>
void launch(Context context, void (*kernel)(Params), dim3 grid, int thread_count, int shared_bytes,
            const Params& params) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  kernel<<<grid, thread_count, shared_bytes, get_stream(context)>>>(params);
}

}  // namespace cuda_ops::cuda::warpgroup
