// A whole linear layer: a matmul, with what may come before and after it.
#pragma once

#include <optional>

#include "matmul.h"
#include "plan.h"
#include "threads.h"

namespace qruntime {

// A trip through a format that the matmul kernels do not apply themselves, or whose scales span several rows.
struct Rounding {
  Encoding encoding;  // Of a canonical matrix as tall as any: `round_rows` fits it to the rows at hand.
  int64_t rotation;   // Applied first, where the plan cannot do so after the rounding.
  const void* scale;  // One static scale, of the encoding's dtype; or null.
};

// y = weight * rotate((x * channel_scale)[permutation]) + bias + up * down * x. In a stack, each matrix has its own.
struct Projection {
  Plan plan;
  const uint8_t *data, *scale, *offset, *global_scale, *super_scale;
  Values bias = {};
  const float* input_scale = nullptr;  // One static scale, for a plan whose input has `one_scale`.
  Values channel_scale = {};
  const int64_t* permutation = nullptr;
  std::optional<Rounding> input_rounding = {}, output_rounding = {};
  std::vector<Projection> low_rank = {};  // Empty, or `down` and then `up`.
  std::optional<Plan> in_digits = {};

  Weight weight() const { return {&plan.weight, data, scale, offset, global_scale, super_scale}; }
  int64_t inputs() const { return plan.weight.columns; }
  int64_t outputs() const { return plan.weight.rows; }

  // Whether a row of x is prepared in the same way whichever matrix it goes to, and whatever rows come with it.
  bool prepares_rows_alone() const { return !channel_scale && !permutation && !input_rounding && low_rank.empty(); }
};

// Where a projection's results go: fp32 rows, `stride` floats apart.
struct Destination {
  float* values;
  int64_t stride;
};

// Rows of x on their way to some projections. Those that prepare them alike share the work.
class Operand {
 public:
  // No matrix will get more than `tokens` of the rows.
  Operand(const Kernels& kernels, const Projection* projections, int count, int64_t rows, int64_t tokens);

  int64_t scratch_floats() const { return 2 * round_up(columns_, kBlockColumns); }
  // Takes one row, for one matrix of a stack. Once all are set, call `finish_rows`.
  void set(int64_t row, int64_t matrix, const void* x, float* scratch) const;
  void finish_rows(int64_t rows) const;

  // Takes the first `rows` rows from row(index, scratch), which gives a pointer to the row and may use `scratch` for
  // it. `nanoseconds` is about what that takes, and `matrices` is each row's matrix, or null for the first.
  template <class Row>
  void fill(int64_t rows, double nanoseconds, const int64_t* matrices, const Row& row) const {
    const int threads = std::min<int64_t>(rows, threads_for(rows * (nanoseconds + 0.3 * columns_)));
    const ThreadBuffers<float> scratch(threads, scratch_floats() + columns_);
    parallel_for(threads, rows, [&](int64_t index, int thread) {
      set(index, matrices ? matrices[index] : 0, row(index, scratch[thread] + scratch_floats()), scratch[thread]);
    });
    finish_rows(rows);
  }

  // The matmul of one projection. Once it has been multiplied, call `finish_outputs`.
  Matmul matmul(int index, Destination to) const;
  void finish_outputs(int index, const std::vector<RowGroup>& groups, Destination to) const;

  // Both steps for the first projection. Row i of `out` comes from row `picks[i]`, or row i if `picks` is null.
  void multiply(const std::vector<RowGroup>& groups, const int64_t* picks, float* out) const;

 private:
  struct Form {
    const Projection* projection;  // The first to take its rows in this form.
    PreparedRows prepared;
    Buffer<float> unrounded;  // For `input_rounding`.
  };

  const Plan& plan_of(const Projection& p) const { return plan_for(tokens_, p.plan, p.in_digits); }
  const Form* form_for(const Projection& projection) const;
  void add_low_rank(const Projection& projection, const std::vector<RowGroup>& groups, Destination to) const;

  const Kernels& kernels_;
  const Projection* const projections_;
  const int64_t columns_, tokens_;
  std::vector<Form> forms_;
};

}  // namespace qruntime
