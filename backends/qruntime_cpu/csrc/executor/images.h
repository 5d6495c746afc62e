// The ops on images. image_fields.py explains their fields.
#pragma once

#include <variant>

#include "conv.h"
#include "executor/step.h"

namespace qruntime {

struct Prologue;

struct BatchNormOp {
  Ref factor, shift;
  BatchNorm norm;
  void run(const Row& row) const;
};

// The mean of each image, or with `groups` the factor and the shift of a group norm.
struct StatisticsStage {
  Ref x, out, second_out;
  int64_t images, pixels, groups;
  Values weight, bias;
  float epsilon;
  void run(const Step& step, const Prologue& prologue) const;
};

// Each kind of work takes x, and an epilogue whose factors and shifts are `per_image` floats further on for each image.
struct ImageCall {
  const Kernels& kernels;
  const Window& window;
  const void* x;
  int64_t channels;
  Epilogue epilogue;
  int64_t per_image;
};

struct CopyWork {
  void run(const ImageCall& call) const;
};

struct PoolWork {
  bool is_maximum, counts_padding;
  void run(const ImageCall& call) const;
};

struct UpsampleWork {
  std::vector<int64_t> before[3];
  std::vector<float> fractions[3];  // Empty for an axis along which nothing is interpolated.
  void run(const ImageCall& call) const;
};

struct DepthwiseWork {
  const float* weights;
  Values bias;
  void run(const ImageCall& call) const;
};

// In float if it has no `scales`.
struct DenseWork {
  const uint8_t* weights;
  Values bias;
  int excess;
  const float *scales, *sums;
  StaticScale input;
  void run(const ImageCall& call) const;
};

// On the matmul kernels, which take any format. It writes only floats.
struct StripWork {
  ConvPlan plan;
  Weight weight;  // Without its encoding, which is the plan's.
  Values bias;
  StaticScale input;
  void run(const ImageCall& call) const;
};

struct ImageStage {
  struct Codes {
    Ref out;
    StaticScale scale;
  };
  Window window;
  Ref x, factor, shift, residual, floats;
  int64_t width, per_image;
  Activation function;
  std::vector<Codes> codes;
  std::variant<CopyWork, PoolWork, UpsampleWork, DepthwiseWork, DenseWork, StripWork> work;
  void run(const Step& step, const Prologue& prologue) const;
};

}  // namespace qruntime
