// The ops on one row. Each struct has the fields of the Python op of that name, which explains them.
#pragma once

#include <variant>

#include "executor/images.h"
#include "executor/step.h"
#include "projection.h"

namespace qruntime {

struct EmbeddingOp {
  Ref ids, out;
  Projection table;
  float scale;
  void run(const Row& row) const;
};

struct NormOp {
  Ref x, out;
  Norm norm;
  bool shares_weight;  // Whether every run of `norm.size` values has the same.
  void run(const Row& row) const;
};

struct AddOp {
  Ref x, y, out;
  float scale;
  void run(const Row& row) const;
};

struct MulOp {
  Ref x, y, out;
  void run(const Row& row) const;
};

struct DotOp {
  Ref x, y, out;
  void run(const Row& row) const;
};

struct AffineOp {
  Ref x, out;
  float scale;
  Values weight;
  int64_t weights;
  Values bias;
  void run(const Row& row) const;
};

struct ActivationOp {
  Ref x, up, out;
  Activation function;
  void run(const Row& row) const;
};

struct ClampOp {
  Ref x, out;
  float low, high;
  void run(const Row& row) const;
};

struct TakeOp {
  // `count` columns of x or of y, `step` apart.
  struct Columns {
    int64_t of_y, first, count, step;
  };
  Ref x, y, out;
  std::vector<Columns> columns;
  void run(const Row& row) const;
};

// It serves `keep_rows` too. Here and in the next op, a field that ends in `rows` is a kind of rows.
struct GatherRowsOp {
  Ref x, index, out;
  int64_t x_rows, out_rows, bytes;  // The last is the size of a row of x.
  bool from_end;
  void run(const Row& row) const;
};

struct ConcatRowsOp {
  Ref x, y, out;
  int64_t x_rows, y_rows, out_rows;
  void run(const Row& row) const;
};

struct RopeTableOp {
  Ref positions, out;
  Values frequencies;
  std::vector<int64_t> axes;
  float scale;
  void run(const Row& row) const;
};

struct RopeOp {
  Ref x, table, out;
  int64_t head_dim;
  void run(const Row& row) const;
};

constexpr int64_t kMostExperts = 4096;

struct RouteOp {
  Ref logits, ids, weights;
  bool is_softmax, renormalizes;
  float epsilon, scale;
  Values bias, expert_scales;
  int64_t groups, top_groups;
  void run(const Row& row) const;
};

using RowOp = std::variant<EmbeddingOp, NormOp, AddOp, MulOp, DotOp, AffineOp, ActivationOp, ClampOp, TakeOp,
                           GatherRowsOp, ConcatRowsOp, RopeTableOp, RopeOp, RouteOp, BatchNormOp>;

// The row ops that a stage starts with. A thread takes a row through them all, and through the stage's own preparation.
struct Prologue {
  std::vector<RowOp> ops;
  int64_t rows;  // Their kind.
  int64_t scratch_bytes;
  double nanoseconds;  // For a row.

  // Calls then(row, floats) for each row after its ops, with room for `floats`. That takes about `more_nanoseconds`.
  template <class Then>
  void run(const Step& step, int64_t floats, double more_nanoseconds, const Then& then) const {
    const int64_t count = step.rows[rows].total();
    const int threads = std::min<int64_t>(count, threads_for(count * (nanoseconds + more_nanoseconds)));
    const ThreadBuffers<uint8_t> scratch(threads, scratch_bytes + floats * sizeof(float));
    parallel_for(threads, count, [&](int64_t index, int thread) {
      const Row row = {step, index, scratch[thread]};
      for (const RowOp& op : ops) std::visit([&](const auto& known) { known.run(row); }, op);
      then(row, reinterpret_cast<float*>(row.scratch + scratch_bytes));
    });
  }

  void run(const Step& step) const {
    if (!ops.empty()) run(step, 0, 0, [](const Row&, float*) {});
  }
};

// One of a few values, such as a head's.
inline float value_of(const Kernels& kernels, Values values, int64_t index) {
  float value;
  kernels.widen(values.from(index).memory, values.type, &value, 1);
  return value;
}

}  // namespace qruntime
