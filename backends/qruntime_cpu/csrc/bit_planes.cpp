#include "bit_planes.h"

#include <cstring>

#include "buffer.h"
#include "layout.h"
#include "threads.h"

namespace qruntime {
namespace {

constexpr int64_t kTaskNumbers = 16384;  // At a byte each, they stay in the L1 cache.

constexpr uint64_t kOnes = 0x0101010101010101;

using Words = uint64_t __attribute__((vector_size(16)));

// Puts `Bits` from each byte of a plane into 8 / Bits numbers, `shift` bits up. It moves a `Word` at a time.
template <int Bits, class Word>
void add_runs(const uint8_t* plane, int64_t count, int64_t run, int shift, uint8_t* numbers) {
  constexpr uint64_t kMask = kOnes * ((1 << Bits) - 1);
  for (const uint8_t* end = numbers + count; numbers < end; numbers += 8 / Bits * run, plane += run) {
    for (int64_t at = 0; at < run; at += sizeof(Word)) {
      Word pieces, sum;
      std::memcpy(&pieces, plane + at, sizeof pieces);
#pragma GCC unroll 8
      for (int index = 0; index < 8 / Bits; ++index) {
        std::memcpy(&sum, numbers + index * run + at, sizeof sum);
        sum |= (pieces >> index * Bits & kMask) << shift;
        std::memcpy(numbers + index * run + at, &sum, sizeof sum);
      }
    }
  }
}

// The same for one bit and runs of one. Each byte of the word keeps its own bit, which a carry then lifts to the top.
void add_single_bits(const uint8_t* plane, int64_t count, int64_t, int shift, uint8_t* numbers) {
  for (int64_t at = 0; at < count; at += 8) {
    uint64_t sum;
    std::memcpy(&sum, numbers + at, 8);
    sum |= (((plane[at / 8] * kOnes & 0x8040201008040201) + 127 * kOnes) >> 7 & kOnes) << shift;
    std::memcpy(numbers + at, &sum, 8);
  }
}

template <int Bits>
auto adder_for(int64_t run) {
  return run % sizeof(Words) == 0 ? add_runs<Bits, Words>
         : run % 4 == 0           ? add_runs<Bits, uint32_t>
                                  : add_runs<Bits, uint8_t>;
}

auto adder_for(const BitPlane& plane) {
  if (plane.bits == 1) return plane.run == 1 ? add_single_bits : adder_for<1>(plane.run);
  return plane.bits == 2   ? adder_for<2>(plane.run)
         : plane.bits == 4 ? adder_for<4>(plane.run)
                           : adder_for<8>(plane.run);
}

}  // namespace

void read_bit_planes(const BitPlanes& layout, const uint8_t* blocks, int64_t block_count, int width, uint8_t* stream) {
  const int64_t count = layout.count, task_blocks = ceil_div(kTaskNumbers, count);
  const int threads = threads_for(0.2 * block_count * count);
  const ThreadBuffers<uint8_t> scratch(threads, task_blocks * count);

  parallel_for(threads, ceil_div(block_count, task_blocks), [&](int64_t task, int thread) {
    const int64_t first = task * task_blocks, own = std::min(task_blocks, block_count - first);
    uint8_t* numbers = scratch[thread];
    std::memset(numbers, 0, own * count);
    int shift = 0;
    for (const BitPlane& plane : layout.planes) {
      const auto add = adder_for(plane);
      const uint8_t* from = blocks + first * layout.block_bytes + plane.offset;
      for (int64_t block = 0; block < own; ++block)
        add(from + block * layout.block_bytes, count, plane.run, shift, numbers + block * count);
      shift += plane.bits;
    }
    pack_bits(numbers, own * count, width, stream + first * count / 8 * width);
  });
}

}  // namespace qruntime
