// A transformer's blocks in one call. These structs are the twins of those in qruntime.backend, which explain them.
#pragma once

#include <functional>

#include "attention.h"
#include "moe.h"

namespace qruntime {

// x = after_sum(x + scale * channel_scale * after(branch(before(x)))). A norm of size 0 is absent.
struct Residual {
  Norm before, after, after_sum;
  float scale;
  Values channel_scale;
};

struct Attention {
  Residual residual;
  std::vector<Projection> qkv;
  Projection output;
  AttentionShape shape;
  float scale, clip;
  int64_t rotary;  // An index into the call's, or -1.
  Norm query_norm, key_norm;
  Values sinks;
};

struct FeedForward {
  Residual residual;
  std::vector<Projection> up;
  Projection down;
  Gate gate;
  std::optional<Projection> router;
  int64_t top_k;
  bool renormalizes;
};

struct Block {
  Attention attention;
  FeedForward feed_forward;
};

struct Embedding {
  Projection table;
  float scale;
};

struct Transformer {
  int64_t width;
  std::vector<Embedding> embeddings;
  Norm first_norm;
  std::vector<Block> blocks;
  Norm last_norm;
  std::optional<Projection> head;
  float head_scale, head_cap;
};

struct Rotary {
  const float* frequencies;
  int64_t pairs;
  float scale;
};

struct Step {
  int64_t batch, tokens, past;
  int64_t kept;                     // How many of each sequence's last tokens get an output.
  const float* x;                   // [batch, tokens, width], or null for zeros.
  std::vector<const int64_t*> ids;  // For each embedding: [batch, tokens], or null to leave it out.
  const int64_t* positions;         // [batch, tokens], or null to count on from `past`.
  std::vector<Rotary> rotaries;
  const uint8_t* mask;
  const float* bias;
  std::vector<Cache> caches;  // For each block.
  float* out;                 // [batch, kept, the head's outputs or width]
  // Called between blocks. It may throw, to end the step.
  std::function<void()> poll;
};

// Throws std::out_of_range for an id that its table lacks.
void run_step(const Kernels& kernels, const Transformer& model, const Step& step);

}  // namespace qruntime
