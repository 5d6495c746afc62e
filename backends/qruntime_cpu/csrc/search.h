// The range search of quantize_model: for each group, the scale and offset with the least weighted squared error.
// qruntime/_accuracy/search.py chooses the candidates, and has the same search in torch.
#pragma once

#include "kernels.h"

namespace qruntime {

// The kernel takes up to this many rows at once, one to a lane.
constexpr int64_t kSearchRows = 16;
// Table elements are rounded by look-up, in this many equal bins from their least value to their greatest.
constexpr int kTableBins = 1536;

struct Search {
  const Encoding* encoding;    // One matrix, whose rows have their own fp32 or bf16 scales.
  const float* importance;     // [columns], positive: the cost of a squared error in each.
  const float* moves;          // [candidates][2]: how far each end of the range moves inward, as a share of it.
  const int64_t* round_sizes;  // Each round takes the next so many moves, and starts from the best grid so far.
  int64_t rounds;
  const float* level_of_bin;  // [kTableBins] for a table element, and otherwise null.
};

// Fills the canonical weight `to` with the best grids for x, and the nearest codes.
void search_ranges(const Kernels& kernels, const Search& search, const void* x, DType type, const WritableWeight& to);

}  // namespace qruntime
