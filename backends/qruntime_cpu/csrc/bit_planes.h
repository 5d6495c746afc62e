// Reads the numbers in GGUF's blocks, whose bits are cut into planes. qruntime/_checkpoints/gguf/bit_planes.py has the
// definition.
#pragma once

#include <cstdint>
#include <vector>

namespace qruntime {

// From `offset` on, each `run` bytes of a block hold 8 / `bits` runs of pieces, the first in their lowest bits.
struct BitPlane {
  int64_t offset, bits, run;
};

struct BitPlanes {
  int64_t block_bytes;
  int64_t count;                 // The numbers in a block: a multiple of 8.
  std::vector<BitPlane> planes;  // Lowest bits first.
};

// Writes all the blocks' numbers as one canonical bit stream, with `width` bits for each.
void read_bit_planes(const BitPlanes& layout, const uint8_t* blocks, int64_t block_count, int width, uint8_t* stream);

}  // namespace qruntime
