// What one run of a plan works on: a ragged batch, its buffers, and the memory of its states.
#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "buffer.h"
#include "kernels.h"

namespace qruntime {

// Where a value lies. Offsets and strides are in bytes.
struct Ref {
  static constexpr int64_t kScratch = -1;  // In place of a buffer: one row, in the memory of the thread at work on it.

  int64_t buffer, offset, stride, width;

  explicit operator bool() const { return width; }  // An optional input that is absent has no width.
};

// One kind of rows, of which each sequence has some.
struct Rows {
  std::vector<int64_t> starts;     // For each sequence, and one more.
  std::vector<int32_t> sequences;  // For each row.

  explicit Rows(const std::vector<int64_t>& counts) : starts{0} {
    for (const int64_t count : counts) {
      sequences.insert(sequences.end(), count, starts.size() - 1);
      starts.push_back(sequences.size());
    }
  }

  int64_t total() const { return starts.back(); }
  int64_t batch() const { return starts.size() - 1; }
  int64_t count(int64_t sequence) const { return starts[sequence + 1] - starts[sequence]; }
};

// The pages or slots of one state.
struct StateMemory {
  uint8_t* memory;
  DType type;
  int64_t capacity;
};

// The fields from `rows` to `targets` are those of the Python class `Batch`, which explains them.
struct Step {
  const Kernels& kernels;
  std::vector<Rows> rows;  // The tokens come first.
  std::vector<int64_t> past;
  std::vector<std::vector<std::vector<int32_t>>> tables;
  std::vector<int64_t> sources, targets;
  std::vector<StateMemory> states;
  std::vector<uint8_t*> buffers;  // The caller gives those of the inputs and outputs.
  std::function<void()> poll;     // Called between stages. It may throw, to end the step.

  // A task may not throw, so one that meets an id outside an embedding leaves it here.
  mutable std::atomic<int64_t> bad_id = 0, bad_table_rows = 0;

  const Rows& tokens() const { return rows[0]; }

  template <class T = float>
  T* at(const Ref& ref, int64_t row) const {
    return reinterpret_cast<T*>(buffers[ref.buffer] + ref.offset + row * ref.stride);
  }
};

// One row, as the thread at work on it sees it.
struct Row {
  const Step& step;
  int64_t index;
  uint8_t* scratch;

  template <class T = float>
  T* at(const Ref& ref) const {
    if (!ref) return nullptr;
    return ref.buffer == Ref::kScratch ? reinterpret_cast<T*>(scratch + ref.offset) : step.at<T>(ref, index);
  }
};

}  // namespace qruntime
