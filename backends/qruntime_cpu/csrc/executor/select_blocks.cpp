// The indexer of sparse attention: it scores a sequence's blocks of positions, and picks the best for each token.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "executor/executor.h"

namespace qruntime {
namespace {

constexpr int64_t kTokens = 8;  // Of a task. They share each page of keys while it is in the first-level cache.

// The indices of the `best` greatest scores, in ascending order. The earlier of two equal ones wins.
void find_best(const float* scores, int64_t count, int64_t best, float* scratch, int64_t* found) {
  std::copy_n(scores, count, scratch);
  std::nth_element(scratch, scratch + best - 1, scratch + count, std::greater<float>());
  const float least = scratch[best - 1];
  int64_t ties = std::count(scratch, scratch + best, least);
  for (int64_t i = 0; i < count; ++i) {
    if (scores[i] > least || (scores[i] == least && ties-- > 0)) *found++ = i;
  }
}

}  // namespace

void SelectBlocksStage::run(const Step& step, const Prologue& prologue) const {
  const Rows& tokens = step.tokens();
  const int64_t dim = k.width, heads = q.width / dim, best = out.width - 1;
  const int64_t page_keys = ceil_div(kPagePositions, block_size);
  require_of_batch(table < static_cast<int64_t>(step.tables.size()));
  const auto& tables = step.tables[table];
  require_of_batch(static_cast<int64_t>(tables.size()) == tokens.batch() && step.past.size() == tables.size());

  struct Task {
    int64_t sequence, first, end;
  };
  std::vector<Task> tasks;
  int64_t most_blocks = 0;
  for (int64_t sequence = 0; sequence < tokens.batch(); ++sequence) {
    const int64_t length = step.past[sequence] + tokens.count(sequence), end = tokens.starts[sequence + 1];
    require_of_batch(step.past[sequence] >= 0);
    require_of_batch(ceil_div(length, kPagePositions) <= static_cast<int64_t>(tables[sequence].size()));
    for (const int32_t page : tables[sequence]) require_of_batch(page > 0 && page < step.states[state].capacity);
    most_blocks = std::max(most_blocks, length / block_size);
    for (int64_t row = tokens.starts[sequence]; row < end; row += kTokens) {
      tasks.push_back({sequence, row, std::min(row + kTokens, end)});
    }
  }
  // How many tokens a row's sequence has, up to and with it.
  const auto length_at = [&](int64_t row) {
    return step.past[tokens.sequences[row]] + row - tokens.starts[tokens.sequences[row]] + 1;
  };
  const auto last_position = [&](int64_t block) { return (block + 1) * block_size - 1; };
  const auto key = [&](int64_t sequence, int64_t block) {
    const int64_t last = last_position(block), page = tables[sequence][last / kPagePositions];
    return reinterpret_cast<float*>(step.states[state].memory) +
           (page * page_keys + last % kPagePositions / block_size) * dim;
  };

  prologue.run(step, 0, 0.1 * dim, [&](const Row& row, float*) {
    const int64_t length = length_at(row.index);
    if (length % block_size) return;
    std::memcpy(key(tokens.sequences[row.index], length / block_size - 1), row.at(k), dim * sizeof(float));
  });

  const int64_t scored = most_blocks > best ? most_blocks : 0;
  const int threads = threads_for(tokens.total() * (0.05 * scored * q.width + out.width));
  const ThreadBuffers<float> scratch(threads, (kTokens + 1) * scored);
  parallel_for(threads, tasks.size(), [&](int64_t index, int thread) {
    const Task& task = tasks[index];
    const auto scores_of = [&](int64_t row) { return scratch[thread] + (1 + row - task.first) * scored; };
    const int64_t blocks = length_at(task.end - 1) / block_size;
    for (int64_t first = 0, end; blocks > best && first < blocks; first = end) {
      end = std::min((last_position(first) / kPagePositions + 1) * kPagePositions / block_size, blocks);
      for (int64_t row = task.first; row < task.end; ++row) {
        float *scores = scores_of(row) + first, dots[kPagePositions];
        std::fill_n(scores, end - first, 0.f);
        for (int64_t head = 0; head < heads; ++head) {
          step.kernels.dot_rows(step.at(q, row) + head * dim, key(task.sequence, first), end - first, dim, dots);
          for (int64_t i = 0; i < end - first; ++i) scores[i] += dots[i] > 0 ? dots[i] : 0;  // So none is NaN.
        }
      }
    }
    for (int64_t row = task.first; row < task.end; ++row) {
      int64_t* chosen = step.at<int64_t>(out, row);
      const int64_t complete = length_at(row) / block_size;
      if (complete <= best) {
        std::iota(chosen, chosen + best + 1, int64_t{0});
      } else {
        find_best(scores_of(row), complete, best, scratch[thread], chosen);
        chosen[best] = complete;
      }
    }
  });
}

}  // namespace qruntime
