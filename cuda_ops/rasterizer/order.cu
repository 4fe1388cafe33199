// Sorts the per-tile lists on the GPU. A block sorts one chunk of a list in shared memory, and the chunks of longer
// lists are then merged.
#include <algorithm>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <memory>

#include "cuda_ops/rasterizer/lists.h"

namespace cuda_ops::cuda {
namespace {

constexpr int THREADS = 128;
constexpr int MAX_ITEMS = 17;
constexpr int CHUNK_SIZE = THREADS * MAX_ITEMS;
constexpr int MERGE_WAYS = 16;  // runs that one pass merges

__global__ void __launch_bounds__(1024) scan_tile_counts(const TileLists lists, int32_t* starts, int64_t* entry_count) {
  using Scan = cub::BlockScan<int64_t, 1024, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  constexpr int ITEMS = 5;
  const int tile_count = lists.tile_count();
  int64_t prefix_sum = 0;
  int64_t large_prefix_sum = 0;
  int max_list_size = 0;
  for (int batch_start = 0; batch_start <= tile_count; batch_start += 1024 * ITEMS) {
    const int first = batch_start + threadIdx.x * ITEMS;
    int64_t sizes[ITEMS], large_counts[ITEMS], sum, large_sum;
    UNROLL
    for (int k = 0; k < ITEMS; ++k) {
      sizes[k] = first + k < tile_count ? lists.cursors[first + k] : 0;
      large_counts[k] = first + k <= tile_count ? lists.large_count_deltas[first + k] : 0;
    }
    Scan(storage).InclusiveSum(large_counts, large_counts, large_sum);
    __syncthreads();
    UNROLL
    for (int k = 0; k < ITEMS; ++k) {
      sizes[k] += large_prefix_sum + large_counts[k];
      max_list_size = max(max_list_size, int(sizes[k]));
    }
    Scan(storage).ExclusiveSum(sizes, sizes, sum);
    __syncthreads();
    UNROLL
    for (int k = 0; k < ITEMS; ++k) {
      if (first + k < tile_count) lists.cursors[first + k] = prefix_sum + sizes[k];
      if (first + k <= tile_count) starts[first + k] = prefix_sum + sizes[k];
    }
    prefix_sum += sum;
    large_prefix_sum += large_sum;
  }
  max_list_size = __reduce_max_sync(ALL_LANES, max_list_size);
  if (threadIdx.x % LANES == 0) atomicMax(lists.max_list_size, max_list_size);
  if (threadIdx.x == 0) *entry_count = prefix_sum;
}

// Returns a mapped host scalar, which the device writes asynchronously.
int64_t* get_pinned_scalar() {
  const auto allocate = [] {
    int64_t* scalar;
    check_cuda(cudaHostAlloc(&scalar, sizeof *scalar, cudaHostAllocPortable | cudaHostAllocMapped));
    return scalar;
  };
  thread_local const std::unique_ptr<int64_t, cudaError_t (*)(void*)> scalar(allocate(), cudaFreeHost);
  return scalar.get();
}

// The concatenated lists are divided into windows of CHUNK_SIZE entries. A list with several chunks contains the first
// entry of some window, and at most one chunk other than a list's first starts in each window.
struct SortParams {
  const int32_t* starts;
  int tile_count, entry_count, window_count;
  int32_t* window_tiles;  // the tile of each window's first entry
  uint32_t* entries;

  __device__ Range get_list(int tile) const { return {starts[tile], starts[tile + 1]}; }
};

template <int ITEMS>
using BlockSort = cub::BlockMergeSort<Key, THREADS, ITEMS>;

// Sorts `size` keys into `entries`, or in place if that is null. An odd ITEMS avoids bank conflicts.
template <int ITEMS>
__device__ __forceinline__ void sort_chunk(Key* keys, int size, uint32_t* entries, Key* shared) {
  Key thread_keys[ITEMS];
  UNROLL
  for (int k = 0; k < ITEMS; ++k) {
    const int i = k * THREADS + threadIdx.x;
    thread_keys[k] = i < size ? keys[i] : UINT64_MAX;
  }
  BlockSort<ITEMS>(*reinterpret_cast<typename BlockSort<ITEMS>::TempStorage*>(shared))
      .Sort(thread_keys, [](Key a, Key b) { return a < b; });
  __syncthreads();
  UNROLL
  for (int k = 0; k < ITEMS; ++k) shared[threadIdx.x * ITEMS + k] = thread_keys[k];
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += THREADS) {
    if (entries) entries[i] = shared[i];
    else keys[i] = shared[i];
  }
}

// One block per window sorts the non-first chunk that starts there, and one block per tile sorts its first chunk.
__global__ void __launch_bounds__(THREADS, 8) sort_chunks(const SortParams params, Key* keys) {
  __shared__ Key shared[sizeof(BlockSort<MAX_ITEMS>::TempStorage) / sizeof(Key)];
  int tile = int(blockIdx.x) - params.window_count;
  int chunk = 0;
  if (tile < 0) {
    const int window = blockIdx.x * CHUNK_SIZE;
    tile = upper_bound<uint32_t>(params.starts, params.tile_count, window) - 1;
    if (threadIdx.x == 0) params.window_tiles[blockIdx.x] = tile;
    chunk = ceil_div(window - params.starts[tile], CHUNK_SIZE);
    if (chunk == 0) return;
  }
  const Range list = params.get_list(tile);
  const int size = min(list.size() - chunk * CHUNK_SIZE, CHUNK_SIZE);
  if (size <= 0) return;
  keys += list.first + chunk * CHUNK_SIZE;
  uint32_t* entries = list.size() <= CHUNK_SIZE ? params.entries + list.first : nullptr;
  if (size <= THREADS) sort_chunk<1>(keys, size, entries, shared);
  else if (size <= 3 * THREADS) sort_chunk<3>(keys, size, entries, shared);
  else if (size <= 5 * THREADS) sort_chunk<5>(keys, size, entries, shared);
  else if (size <= 9 * THREADS) sort_chunk<9>(keys, size, entries, shared);
  else sort_chunk<MAX_ITEMS>(keys, size, entries, shared);
}

// Merges sorted runs of `run_size` keys, MERGE_WAYS at a time. Keys are unique, so a key's rank is the number of
// smaller keys in those runs. A list that this pass completes is written to `entries`.
__global__ void __launch_bounds__(256) merge_runs(const SortParams params, const int32_t* max_list_size,
                                                  uint32_t run_size, const Key* __restrict__ keys, Key* merged) {
  if (*max_list_size <= run_size) return;
  for (uint32_t i = blockIdx.x * blockDim.x + threadIdx.x; i < params.entry_count; i += gridDim.x * blockDim.x) {
    const int window = i / CHUNK_SIZE;
    Range list = params.get_list(params.window_tiles[window]);
    if (!list.contains(i) && window + 1 < params.window_count) list = params.get_list(params.window_tiles[window + 1]);
    if (!list.contains(i) || list.size() <= run_size) continue;

    const Key key = keys[i];
    const uint32_t run_index = (i - list.first) / run_size;
    const uint32_t run_first = list.first + run_index * run_size;
    const uint32_t group_first = run_first - run_index % MERGE_WAYS * run_size;
    uint32_t rank = group_first + (i - run_first);
    uint32_t first = group_first;
    for (int way = 0; way < MERGE_WAYS && first < list.end; ++way, first += run_size) {
      if (first != run_first) rank += upper_bound<uint32_t>(keys + first, min(run_size, list.end - first), key);
    }
    if (list.size() <= uint64_t(run_size) * MERGE_WAYS) params.entries[rank] = key;
    else merged[rank] = key;
  }
}

}  // namespace

int64_t compute_list_starts(Context context, const TileLists& lists, int32_t* starts, Context overlap_context,
                            const std::function<void()>& launch_overlapped_work) {
  cudaEvent_t event;
  check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  const std::unique_ptr<CUevent_st, cudaError_t (*)(cudaEvent_t)> event_guard(event, cudaEventDestroy);
  int64_t* entry_count = get_pinned_scalar();
  scan_tile_counts<<<1, 1024, 0, get_stream(context)>>>(lists, starts, entry_count);
  check_cuda(cudaEventRecord(event, get_stream(context)));
  if (overlap_context.stream != context.stream) check_cuda(cudaStreamWaitEvent(get_stream(overlap_context), event));
  launch_overlapped_work();
  check_cuda(cudaEventSynchronize(event));
  return *entry_count;
}

int64_t splat_get_scratch_size(Context, const void*, int64_t entry_count) {
  return 4 * entry_count + ceil_div(entry_count, CHUNK_SIZE);
}
REGISTER_KERNEL(splat_get_scratch_size);

void sort_lists(Context context, const TileLists& lists, const int32_t* starts, int entry_count, uint32_t* entries) {
  Key* keys = lists.keys;
  Key* buffer = keys + entry_count;
  const int window_count = ceil_div(entry_count, CHUNK_SIZE);
  const SortParams params{
      starts, lists.tile_count(), entry_count, window_count, reinterpret_cast<int32_t*>(buffer + entry_count), entries};
  sort_chunks<<<window_count + params.tile_count, THREADS, 0, get_stream(context)>>>(params, keys);
  // The host does not know the maximum list size. Passes that no list needs return immediately.
  for (int64_t run_size = CHUNK_SIZE, max_blocks = 8192; run_size < std::min(lists.count, entry_count);
       run_size *= MERGE_WAYS, max_blocks = 1024) {
    const int block_count = std::min(max_blocks, ceil_div(entry_count, 256));
    merge_runs<<<block_count, 256, 0, get_stream(context)>>>(params, lists.max_list_size, run_size, keys, buffer);
    std::swap(keys, buffer);
  }
}

}  // namespace cuda_ops::cuda
