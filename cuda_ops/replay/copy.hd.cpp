#include "cuda_ops/native/kernel.h"

namespace cuda_ops::BACKEND {
namespace {

struct alignas(16) Chunk {
  uint32_t words[4];
};

// One row of the table that copies.py builds.
struct Copy {
  int64_t target, source, byte_count, fill;
};

}  // namespace

// `table` holds each copy's cumulative count of 16-byte chunks, followed by the copies. Each target address is relative
// to `target_base`. A copy without a source repeats the 32-bit value `fill`.
void copy_memory_ranges(Context context, const int64_t* table, int copy_count, int64_t chunk_count,
                        int64_t target_base) {
  for_each(context, chunk_count, LAMBDA(int64_t chunk) {
    const int index = upper_bound<int>(table, copy_count, chunk);
    const Copy copy = reinterpret_cast<const Copy*>(table + copy_count)[index];
    const int64_t start = (chunk - (index ? table[index - 1] : 0)) * sizeof(Chunk);
    const int64_t end = start + int64_t(sizeof(Chunk));
    uint8_t* target = reinterpret_cast<uint8_t*>(target_base + copy.target);
    const uint8_t* source = reinterpret_cast<const uint8_t*>(copy.source);
    const uint32_t fill = copy.fill;
    const int64_t address_bits = (target_base + copy.target) | copy.source;
    if (end <= copy.byte_count && address_bits % sizeof(Chunk) == 0) {
      Chunk value{{fill, fill, fill, fill}};
      if (source) value = *reinterpret_cast<const Chunk*>(source + start);
      *reinterpret_cast<Chunk*>(target + start) = value;
    } else if (end <= copy.byte_count && address_bits % 4 == 0) {
      for (int64_t i = start; i < end; i += 4) {
        *reinterpret_cast<uint32_t*>(target + i) = source ? *reinterpret_cast<const uint32_t*>(source + i) : fill;
      }
    } else {
      for (int64_t i = start; i < end && i < copy.byte_count; ++i) target[i] = source ? source[i] : fill >> i % 4 * 8;
    }
  });
}
REGISTER_KERNEL(copy_memory_ranges);

}  // namespace cuda_ops::BACKEND
