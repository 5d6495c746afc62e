// Split-KV attention. Every query's positions are cut at fixed multiples, and the partial results are merged in
// order. So its bits depend neither on the batch nor on how the work is shared out.
#include <algorithm>
#include <limits>
#include <memory>
#include <numeric>

#include "executor/executor.h"

namespace qruntime {
namespace {

// Without a cache there are as many queries as keys, and no need of splits to keep the threads busy.
constexpr int64_t kCachedSplit = 2 * kPagePositions, kUncachedSplit = 16 * kPagePositions;
// With fewer pieces than this for each thread, their splits become tasks of their own, if their results fit.
constexpr int64_t kTasksPerThread = 8, kMostPartialFloats = 8 << 20;

// Queries that are the rows of one matmul: some of those that share a KV head of a sequence, by token and then by head.
struct Piece {
  int64_t sequence, kv_head, first, count;
  int64_t first_split, splits;
};

struct Task {
  int64_t piece, first_split, splits;
  int64_t partials;  // Where the piece's [splits][count] partial results lie, if tasks share it.
};

void prefetch(const void* floats, int64_t count) {
  for (int64_t i = 0; i < count; i += kLineBytes / sizeof(float))
    __builtin_prefetch(static_cast<const float*>(floats) + i);
}

class Attention {
 public:
  Attention(const AttentionStage& stage, const Step& step, const Rows& keys)
      : stage_(stage),
        step_(step),
        queries_(step.rows[stage.query_rows]),
        keys_(keys),
        group_(stage.heads / stage.kv_heads),
        is_cached_(stage.state >= 0),
        split_(is_cached_ ? kCachedSplit : kUncachedSplit),
        layout_{is_cached_ ? step.states[stage.state].type : stage.page_type, stage.key_dim, stage.value_dim},
        capacity_(is_cached_ ? step.states[stage.state].capacity : number_pages()),
        own_pages_(is_cached_ ? 0 : stage.kv_heads * capacity_ * layout_.bytes()) {
    require_of_batch(queries_.batch() == keys.batch());
    if (is_cached_) check_tables();
    if (stage.bias) spread_bias();
  }

  void store(const Row& row) const {
    const int64_t sequence = keys_.sequences[row.index], position = length(sequence) - keys_.starts[sequence + 1];
    for (int64_t head = 0; head < stage_.kv_heads; ++head) {
      step_.kernels.store_position(row.at(stage_.k) + head * stage_.key_dim, row.at(stage_.v) + head * stage_.value_dim,
                                   cache(sequence, head), position + row.index);
    }
  }

  void run() {
    double nanoseconds = 0;
    int64_t most_rows = 0, partial_floats = 0;
    cut_pieces();
    for (const Piece& piece : pieces_) {
      nanoseconds += (0.05 + 0.02 * piece.count) *
                     std::min(piece.splits * split_, round_up(length(piece.sequence), kPagePositions)) *
                     (stage_.key_dim + stage_.value_dim);
      most_rows = std::max(most_rows, piece.count);
      partial_floats += piece.splits * piece.count * layout_.partial_size();
    }
    const int threads = threads_for(nanoseconds);
    const bool is_few = threads > 1 && static_cast<int64_t>(pieces_.size()) < kTasksPerThread * threads;
    const bool shares = is_few && partial_floats <= kMostPartialFloats;
    const std::vector<Task> tasks = cut_tasks(shares ? ceil_div(4 * kTasksPerThread * threads, pieces_.size()) : 0);
    const Buffer<float> partials(shares ? partial_floats : 0);
    const ThreadBuffers<float> scratch(threads, shares ? 0 : 2 * most_rows * layout_.partial_size());
    const bool rounds = layout_.type == DType::kInt16;
    const ThreadBuffers<int16_t> rounded(threads, rounds ? most_rows * layout_.key_width() : 0);
    const auto done = std::make_unique<std::atomic<int64_t>[]>(shares ? pieces_.size() : 0);

    parallel_for(threads, tasks.size(), [&](int64_t index, int thread) {
      const Task& task = tasks[index];
      const Piece& piece = pieces_[task.piece];
      const int64_t size = piece.count * layout_.partial_size();
      float* sums = shares ? &partials[task.partials] : scratch[thread];
      Query queries[kQueryRows];
      describe(piece, queries);
      // A head is a few lines of each row, which the processor's own prefetcher does not follow.
      for (int64_t i = 0; i < piece.count; ++i) prefetch(queries[i].values, stage_.key_dim);
      for (int64_t i = 0; rounds && i < piece.count; ++i) {
        int16_t* to = rounded[thread] + i * layout_.key_width();
        queries[i].step = step_.kernels.round_query(static_cast<const float*>(queries[i].values), layout_, to);
        queries[i].values = to;
      }
      for (int64_t i = task.first_split; i < task.first_split + task.splits; ++i) {
        attend(piece, queries, piece.first_split + i, sums + (shares ? i : i > 0) * size);
        if (!shares && i) merge(piece, sums, sums + size);
      }
      if (shares) {  // Whoever is last merges them all.
        if (done[task.piece].fetch_add(task.splits, std::memory_order_acq_rel) + task.splits < piece.splits) return;
        for (int64_t i = 1; i < piece.splits; ++i) merge(piece, sums, sums + i * size);
      }
      finish(piece, sums);
    });
  }

 private:
  int64_t length(int64_t sequence) const { return (is_cached_ ? step_.past[sequence] : 0) + keys_.count(sequence); }
  int64_t first_seen(int64_t position) const {
    return stage_.window ? std::max<int64_t>(position - stage_.window + 1, 0) : 0;
  }

  // Without a cache, the keys and values get pages for the time of this stage.
  int64_t number_pages() {
    for (int64_t sequence = 0; sequence < keys_.batch(); ++sequence) {
      first_pages_.push_back(own_table_.size());
      own_table_.resize(own_table_.size() + ceil_div(keys_.count(sequence), kPagePositions));
    }
    std::iota(own_table_.begin(), own_table_.end(), 0);
    return own_table_.size();
  }

  void check_tables() const {
    const size_t batch = keys_.batch();
    require_of_batch(stage_.table < static_cast<int64_t>(step_.tables.size()) && step_.past.size() == batch);
    const auto& tables = step_.tables[stage_.table];
    require_of_batch(tables.size() == batch);
    for (size_t sequence = 0; sequence < batch; ++sequence) {
      const int64_t end = ceil_div(length(sequence), kPagePositions), past = step_.past[sequence];
      require_of_batch(past >= 0 && end <= static_cast<int64_t>(tables[sequence].size()));
      require_of_batch(!(stage_.causal || stage_.window) || queries_.count(sequence) <= keys_.count(sequence));
      for (int64_t i = first_seen(past) / kPagePositions; keys_.count(sequence) && i < end; ++i) {
        require_of_batch(tables[sequence][i] > 0 && tables[sequence][i] < capacity_);
      }
    }
  }

  HeadCache cache(int64_t sequence, int64_t kv_head) const {
    uint8_t* memory = is_cached_ ? step_.states[stage_.state].memory : own_pages_.get();
    return {layout_, memory + kv_head * capacity_ * layout_.bytes(),
            is_cached_ ? step_.tables[stage_.table][sequence].data() : own_table_.data() + first_pages_[sequence]};
  }

  // As [heads][2 * reach_ + 1], so that each query finds the biases of its positions in a row.
  void spread_bias() {
    const int64_t rows = stage_.buckets.size();
    std::vector<float> table((1 + *std::max_element(stage_.buckets.begin(), stage_.buckets.end())) * stage_.heads);
    step_.kernels.widen(stage_.bias.memory, stage_.bias.type, table.data(), table.size());
    for (int64_t s = 0; s < keys_.batch(); ++s) reach_ = std::max({reach_, length(s), queries_.count(s)});
    for (int64_t head = 0; head < stage_.heads; ++head) {
      for (int64_t distance = -reach_; distance <= reach_; ++distance) {
        const int64_t bucket = stage_.buckets[std::clamp<int64_t>(distance + rows / 2, 0, rows - 1)];
        bias_.push_back(table[bucket * stage_.heads + head]);
      }
    }
  }

  int64_t row_of(const Piece& piece, int64_t i) const {
    return queries_.starts[piece.sequence] + (piece.first + i) / group_;
  }
  int64_t head_of(const Piece& piece, int64_t i) const { return piece.kv_head * group_ + (piece.first + i) % group_; }

  void describe(const Piece& piece, Query* queries) const {
    const int64_t total = length(piece.sequence);
    for (int64_t i = 0, row = row_of(piece, 0), head = head_of(piece, 0); i < piece.count; ++i) {
      const int64_t position = total - queries_.starts[piece.sequence + 1] + row;
      const int64_t ahead = stage_.ahead ? std::clamp<int64_t>(*step_.at<int64_t>(stage_.ahead, row), 0, total) : 0;
      const int64_t end = stage_.causal ? position + 1 + ahead : stage_.window ? position + stage_.window : total;
      queries[i] = {step_.at(stage_.q, row) + head * stage_.key_dim,
                    1,
                    stage_.bias ? &bias_[head * (2 * reach_ + 1) + reach_ - position] : nullptr,
                    first_seen(position),
                    std::min(end, total),
                    nullptr};
      if (++head == (piece.kv_head + 1) * group_) head -= group_, ++row;
    }
  }

  void cut_pieces() {
    for (int64_t sequence = 0; sequence < queries_.batch(); ++sequence) {
      const int64_t rows = queries_.count(sequence) * group_, count = ceil_div(rows, kQueryRows);
      const size_t first = pieces_.size();
      for (int64_t i = 0; i < count; ++i) {
        Piece piece = {sequence, 0, rows * i / count, rows * (i + 1) / count - rows * i / count, 0, 0};
        Query queries[kQueryRows];
        describe(piece, queries);
        int64_t end = 0;
        for (int64_t j = 0; j < piece.count; ++j) end = std::max(end, queries[j].end);
        piece.first_split = queries[0].begin / split_;
        piece.splits = std::max<int64_t>(ceil_div(end, split_) - piece.first_split, 1);
        pieces_.push_back(piece);
      }
      for (int64_t i = count; i < count * stage_.kv_heads; ++i) {
        pieces_.push_back(pieces_[first + i % count]);
        pieces_.back().kv_head = i / count;
      }
    }
  }

  // Each piece becomes up to `shares` tasks, or with 0 one that merges as it goes.
  std::vector<Task> cut_tasks(int64_t shares) const {
    std::vector<Task> tasks;
    for (int64_t index = 0, partials = 0; index < static_cast<int64_t>(pieces_.size()); ++index) {
      const int64_t splits = pieces_[index].splits, count = std::clamp<int64_t>(shares, 1, splits);
      for (int64_t i = 0; i < count; ++i) {
        tasks.push_back({index, splits * i / count, splits * (i + 1) / count - splits * i / count, partials});
      }
      partials += splits * pieces_[index].count * layout_.partial_size();
    }
    return tasks;
  }

  void attend(const Piece& piece, const Query* whole, int64_t split, float* partials) const {
    Query queries[kQueryRows];
    for (int64_t i = 0; i < piece.count; ++i) {
      queries[i] = {whole[i].values,
                    whole[i].step,
                    whole[i].bias,
                    std::max(whole[i].begin, split * split_),
                    std::min(whole[i].end, (split + 1) * split_),
                    partials + i * layout_.partial_size()};
    }
    float biases[kQueryRows][kCachedSplit];
    if (stage_.blocks) hide_other_blocks(piece, split, queries, biases);
    const uint8_t* mask = stage_.key_mask ? step_.at<uint8_t>(stage_.key_mask, keys_.starts[piece.sequence]) : nullptr;
    step_.kernels.attend(queries, piece.count, stage_.scale, cache(piece.sequence, piece.kv_head), mask);
  }

  // Narrows each query to the stretch of the split that holds its blocks. A bias hides the gaps between those.
  void hide_other_blocks(const Piece& piece, int64_t split, Query* queries, float (*biases)[kCachedSplit]) const {
    const int64_t start = split * kCachedSplit, size = stage_.block_size, count = stage_.blocks.width;
    for (int64_t i = 0; i < piece.count; ++i) {
      Query& query = queries[i];
      if (i && row_of(piece, i) == row_of(piece, i - 1)) {
        query.bias = queries[i - 1].bias, query.begin = queries[i - 1].begin, query.end = queries[i - 1].end;
        continue;
      }
      const int64_t* blocks = step_.at<int64_t>(stage_.blocks, row_of(piece, i));
      int64_t begin = query.end, end = query.begin, shown = 0;
      std::fill_n(biases[i], kCachedSplit, -std::numeric_limits<float>::infinity());
      for (const int64_t* block = std::lower_bound(blocks, blocks + count, query.begin / size);
           block < blocks + count && *block >= 0 && *block < ceil_div(query.end, size); ++block) {
        const int64_t from = std::max(*block * size, query.begin), to = std::min((*block + 1) * size, query.end);
        if (from >= to) continue;
        std::fill(biases[i] + from - start, biases[i] + to - start, 0.f);
        begin = std::min(begin, from), end = std::max(end, to), shown += to - from;
      }
      query.begin = shown ? begin : start, query.end = shown ? end : start;
      query.bias = shown < query.end - query.begin ? biases[i] - start : nullptr;
    }
  }

  void merge(const Piece& piece, float* sums, const float* next) const {
    const int64_t size = layout_.partial_size();
    for (int64_t i = 0; i < piece.count; ++i) step_.kernels.merge_partial(sums + i * size, next + i * size, layout_);
  }

  void finish(const Piece& piece, const float* sums) const {
    for (int64_t i = 0, row = row_of(piece, 0), head = head_of(piece, 0); i < piece.count; ++i) {
      const float sink = stage_.sinks ? value_of(step_.kernels, stage_.sinks, head) : 0;
      step_.kernels.finish_partial(sums + i * layout_.partial_size(), layout_, stage_.sinks ? &sink : nullptr,
                                   step_.at(stage_.out, row) + head * stage_.value_dim);
      if (++head == (piece.kv_head + 1) * group_) head -= group_, ++row;
    }
  }

  const AttentionStage& stage_;
  const Step& step_;
  const Rows &queries_, &keys_;
  const int64_t group_;
  const bool is_cached_;
  const int64_t split_;
  const PageLayout layout_;
  std::vector<int32_t> own_table_, first_pages_;
  const int64_t capacity_;  // Pages for each KV head.
  const Buffer<uint8_t> own_pages_;
  int64_t reach_ = 0;
  std::vector<float> bias_;
  std::vector<Piece> pieces_;
};

}  // namespace

void AttentionStage::run(const Step& step, const Prologue& prologue) const {
  if (context_rows) return prologue.run(step), run_across(step);
  Attention attention(*this, step, k ? step.rows[prologue.rows] : step.tokens());
  prologue.run(step, 0, 0.7 * k.width, [&](const Row& row, float*) {
    if (k) attention.store(row);
  });
  if (step.rows[query_rows].total()) attention.run();
}

}  // namespace qruntime
