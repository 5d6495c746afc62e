// linear and grouped_gemm, and the steps of them that moe and quant_gmm reuse.
#pragma once

#include <vector>

#include "buffer.h"
#include "kernels.h"

namespace qruntime {

// Consecutive rows of x that go to one matrix of a stack.
struct RowGroup {
  int64_t matrix, first, count;
};

// The groups that have rows. `counts` says whether the list holds counts or running totals.
std::vector<RowGroup> read_group_list(const int64_t* list, int64_t matrices, bool counts, int64_t rows);

// Rows of x in the form that a plan's kernels take.
class PreparedRows {
 public:
  PreparedRows(const Plan& plan, int64_t rows);

  // Fills the first `count` rows from x. `scales` are static scales, or null.
  void fill(const Kernels& kernels, const void* x, int64_t count, const float* scales);
  uint8_t* const* rows() const { return rows_.get(); }

 private:
  const Plan& plan_;
  Buffer<uint8_t> bytes_;
  Buffer<uint8_t*> rows_;
};

struct Output {
  void* values;  // [rows, N]
  DType type;
  const void* bias;  // [matrices, N], or null.
  DType bias_type;
};

// Writes the rows of the output that the groups cover.
void multiply(const Kernels& kernels, const Plan& plan, const Weight& weight, const uint8_t* const* x,
              const std::vector<RowGroup>& groups, const Output& output);

// Rows past the last group are zero. linear is the case of one group.
void grouped_gemm(const Kernels& kernels, const Plan& plan, const Weight& weight, const void* x, int64_t rows,
                  const float* input_scales, const std::vector<RowGroup>& groups, const Output& output);

}  // namespace qruntime
