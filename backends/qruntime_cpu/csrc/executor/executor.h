// The loop that runs a finished plan. planner.py has decided the stages, and where each value lies.
#pragma once

#include <stdexcept>

#include "executor/row_ops.h"
#include "moe.h"

namespace qruntime {

// Each kind of stage runs its prologue, and then its own parallel work. Its fields are those of the Python op.

struct RowStage {
  void run(const Step& step, const Prologue& prologue) const { prologue.run(step); }
};

// Linear layers that the threads share out together, such as q, k and v.
struct MatmulStage {
  struct Input {
    Ref x;
    std::vector<Projection> projections;
    std::vector<Ref> outs;
  };
  std::vector<Input> inputs;
  void run(const Step& step, const Prologue& prologue) const;
};

struct MoeStage {
  Ref x, ids, weights, out;
  Projection up, down;
  Gate gate;
  void run(const Step& step, const Prologue& prologue) const;
};

// Its prologue has the rows of the keys if there are any, and otherwise those of the queries.
struct AttentionStage {
  Ref q, k, v, ahead, key_mask, out;
  int64_t query_rows, context_rows;  // Their kinds. The second is 0 unless it is cross-attention.
  int64_t heads, kv_heads, key_dim, value_dim;
  float scale;
  bool causal;
  int64_t window;        // Or 0.
  int64_t state, table;  // Indices into the step's, or -1 without a cache.
  DType page_type;       // Of the keys and values, without a cache.
  Values sinks, bias;
  std::vector<int64_t> buckets;
  Ref blocks;
  int64_t block_size;
  void run(const Step& step, const Prologue& prologue) const;
  void run_across(const Step& step) const;
};

struct SelectBlocksStage {
  Ref q, k, out;
  int64_t block_size, state, table;
  void run(const Step& step, const Prologue& prologue) const;
};

struct CausalConvStage {
  Ref x, out;
  Values weight, bias;
  int64_t taps, dilation;
  Activation function;
  int64_t state, length;
  void run(const Step& step, const Prologue& prologue) const;
};

struct RecurrenceStage {
  Ref q, k, v, dt, beta, out;
  Values log_rate;
  int64_t state, key_dim;
  bool delta;
  void run(const Step& step, const Prologue& prologue) const;
};

struct Stage {
  Prologue prologue;
  std::variant<RowStage, MatmulStage, MoeStage, AttentionStage, SelectBlocksStage, CausalConvStage, RecurrenceStage,
               ImageStage, StatisticsStage>
      work;
};

struct BufferShape {
  int64_t rows, row_bytes;  // A kind of rows, and the size of one.
};

struct ExecutionPlan {
  std::vector<Stage> stages;
  std::vector<BufferShape> buffers;  // Those after the inputs and outputs.
  double weights;                    // How many a row meets, which says how many threads are worth waking.
};

// Throws std::out_of_range for an id that its table lacks, and std::invalid_argument for a batch that does not fit.
void run_plan(const ExecutionPlan& plan, Step& step);

inline void require_of_batch(bool holds) {
  if (!holds) throw std::invalid_argument("the batch does not fit the program, or its store");
}

}  // namespace qruntime
