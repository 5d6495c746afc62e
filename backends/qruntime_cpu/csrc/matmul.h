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

inline int64_t rows_in(const std::vector<RowGroup>& groups) {
  return groups.empty() ? 0 : groups.back().first + groups.back().count;
}

inline int64_t most_rows_in(const std::vector<RowGroup>& groups) {
  int64_t most = 0;
  for (const RowGroup& group : groups) most = std::max(most, group.count);
  return most;
}

// The groups that have rows. `counts` says whether the list holds counts or running totals.
std::vector<RowGroup> read_group_list(const int64_t* list, int64_t matrices, bool counts, int64_t rows);

// Calls function(first, rows, groups) for stretches of up to `limit` rows, whose groups count from their first.
// Taking many rows in such passes bounds the scratch memory, and keeps it in cache.
template <class Function>
void for_each_pass(const std::vector<RowGroup>& groups, int64_t limit, Function function) {
  std::vector<RowGroup> pass;
  int64_t first = 0, rows = 0;
  for (const RowGroup& group : groups) {
    for (int64_t i = 0, pieces = ceil_div(group.count, limit); i < pieces; ++i) {
      const int64_t count = group.count * (i + 1) / pieces - group.count * i / pieces;
      if (rows + count > limit) {
        function(first, rows, pass);
        first += rows, rows = 0;
        pass.clear();
      }
      pass.push_back({group.matrix, rows, count});
      rows += count;
    }
  }
  if (rows) function(first, rows, pass);
}

// Rows of x in the form that a plan's kernels take.
class PreparedRows {
 public:
  PreparedRows(const Plan& plan, int64_t rows);

  // Fills the first `count` rows from x. `scales` are theirs, or null to have each row measure its own.
  void fill(const Kernels& kernels, const void* x, int64_t count, const float* scales) const;
  uint8_t* const* rows() const { return rows_.get(); }

 private:
  const Plan& plan_;
  Buffer<uint8_t> bytes_;
  Buffer<uint8_t*> rows_;
};

// The dynamic scale that all of x shares.
float tensor_scale(const Kernels& kernels, const Plan& plan, const void* x, int64_t rows);

struct Output {
  void* values;  // [rows][stride]
  DType type;
  int64_t stride;
  Values bias;  // [matrices, N]
};

struct Matmul {
  const Plan* plan;
  Weight weight;
  const uint8_t* const* x;  // Prepared rows.
  Output output;
};

// Writes the rows of each output that the groups cover. The threads share out all the matmuls at once.
void multiply(const Kernels& kernels, const Matmul* matmuls, int count, const std::vector<RowGroup>& groups);

// The output is dense, and its rows past the last group are zero. linear is the case of one group.
void grouped_gemm(const Kernels& kernels, const Plan& plan, const Weight& weight, const void* x, int64_t rows,
                  const float* input_scales, const std::vector<RowGroup>& groups, const Output& output);

}  // namespace qruntime
