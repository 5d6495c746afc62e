// Cross-attention is attention in a step of its own, whose tokens are those of the contexts.
#include "executor/executor.h"

namespace qruntime {

// Neighbours that share a context, as beams do, become one sequence, so that its keys and values are read once.
void AttentionStage::run_across(const Step& step) const {
  const Rows &queries = step.rows[query_rows], &contexts = step.rows[context_rows];
  require_of_batch(!step.tables.empty() && queries.batch() == contexts.batch());
  const auto& tables = step.tables.back();
  require_of_batch(static_cast<int64_t>(tables.size()) == queries.batch());

  std::vector<int64_t> lengths, counts;
  std::vector<std::vector<int32_t>> distinct;
  for (int64_t sequence = 0; sequence < queries.batch(); ++sequence) {
    if (!sequence || tables[sequence] != distinct.back() || contexts.count(sequence) != lengths.back()) {
      lengths.push_back(contexts.count(sequence)), counts.push_back(0), distinct.push_back(tables[sequence]);
    }
    counts.back() += queries.count(sequence);
  }
  const Step merged = {step.kernels,
                       {Rows(lengths), Rows(counts)},
                       std::vector<int64_t>(lengths.size()),
                       {distinct},
                       {},
                       {},
                       step.states,
                       step.buffers,
                       {}};
  AttentionStage plain = *this;
  plain.query_rows = 1, plain.context_rows = 0, plain.table = 0;
  plain.run(merged, {});
}

}  // namespace qruntime
