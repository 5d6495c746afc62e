// Attention of new tokens over a cache, in two steps: spans of positions on their own, and then their merging.
#pragma once

#include "buffer.h"
#include "kernels.h"

namespace qruntime {

// One layer's keys and values: [batch][KV head][tile].
struct Cache {
  uint8_t* memory;
  TileLayout layout;
  int64_t tiles;           // For each head.
  int64_t first_position;  // Of the first tile. A sliding window lets go of earlier ones.

  uint8_t* head(int64_t index) const { return memory + index * tiles * layout.bytes(); }
};

struct AttentionShape {
  int64_t heads, kv_heads, head_size;
  int64_t window;  // How many positions a token sees, its own included; 0 for all.
  bool causal;
};

struct AttentionCall {
  int64_t batch, tokens, past;
  const float* queries;  // [batch * tokens][query_stride], scaled so that scores are powers of two.
  int64_t query_stride;
  const uint8_t* mask;  // [batch][past + tokens], zero for padding; or null.
  const float* bias;    // [heads][tokens][past + tokens], added to the scores; or null.
  Cache cache;          // It holds the new tokens too.
};

class Attended {
 public:
  Attended(const Kernels& kernels, const AttentionShape& shape, const AttentionCall& call);

  // One token's [heads][head_size]. A sink is a score for each head that takes its share and gives no value.
  void merge(int64_t row, Values sinks, float* out) const;
  double nanoseconds_to_merge() const { return 0.15 * shape_.heads * spans_ * stride_; }

 private:
  void attend(const AttentionCall& call, int64_t task) const;

  const Kernels& kernels_;
  const AttentionShape shape_;
  const int64_t pieces_;          // Of the query rows of one KV head.
  const int64_t first_, length_;  // The positions that any query sees, from the start of a tile.
  const int64_t span_, spans_;
  const int64_t stride_;
  const Buffer<float> partials_;  // [row][head][span][stride_]
};

}  // namespace qruntime
