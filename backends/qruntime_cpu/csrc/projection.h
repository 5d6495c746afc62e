// A whole linear layer: a product, with what may come before and after it.
#pragma once

#include <optional>

#include "plan.h"
#include "product.h"
#include "threads.h"

namespace qruntime {

// A trip through a format that the product kernels do not apply themselves, or whose scales span several rows.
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

// Projections of one input, whose outputs lie side by side.
struct Projections {
  const Projection* first;
  int count;

  Projections(const Projection& one) : first(&one), count(1) {}
  Projections(const std::vector<Projection>& all) : first(all.data()), count(all.size()) {}

  const Projection* begin() const { return first; }
  const Projection* end() const { return first + count; }
  int64_t outputs() const;
};

// Rows of x on their way to some projections. Those that prepare them alike share the work.
class Operand {
 public:
  // No matrix will get more than `tokens` of the rows.
  Operand(const Kernels& kernels, Projections projections, int64_t rows, int64_t tokens);

  // Takes the first `rows` rows from row(index, scratch), which gives a pointer to the row and may use `scratch` for
  // it. `nanoseconds` is about what that takes, and `matrices` is each row's matrix, or null for the first.
  template <class Row>
  void fill(int64_t rows, double nanoseconds, const int64_t* matrices, const Row& row) {
    const int threads = std::min<int64_t>(rows, threads_for(rows * (nanoseconds + 0.3 * columns_)));
    const int64_t stride = round_up(columns_, kBlockColumns);
    const ThreadBuffers<float> scratch(threads, 3 * stride);
    parallel_for(threads, rows, [&](int64_t index, int thread) {
      set(index, matrices ? matrices[index] : 0, row(index, scratch[thread]), scratch[thread] + stride, stride);
    });
    round_together(rows);
  }

  // out[rows of the groups][outputs] in fp32. Row i of it comes from row `picks[i]`, or row i if `picks` is null.
  void multiply(const std::vector<RowGroup>& groups, const int64_t* picks, float* out) const;

 private:
  struct Form {
    const Projection* projection;  // The first to take its rows in this form.
    PreparedRows prepared;
    Buffer<float> unrounded;  // For `input_rounding`.
  };

  const Plan& plan_of(const Projection& p) const { return plan_for(tokens_, p.plan, p.in_digits); }
  const Form* form_for(const Projection& projection) const;
  void set(int64_t row, int64_t matrix, const void* x, float* scratch, int64_t stride) const;
  void round_together(int64_t rows) const;
  void add_low_rank(const Projection& projection, const std::vector<RowGroup>& groups, float* out) const;

  const Kernels& kernels_;
  const Projections projections_;
  const int64_t columns_, tokens_;
  std::vector<Form> forms_;
};

}  // namespace qruntime
