// Convolutions as matmuls whose rows of x are pointers to pixels, so the input is never unfolded.
#pragma once

#include "image_kernels.h"

namespace qruntime {

// The one scale of a layer's inputs, and the code that stands for zero. Both are null where each pixel has its own
// scale.
struct StaticScale {
  const float *scale, *zero_point;

  int zero_code() const { return *zero_point > 127 ? 127 : *zero_point > -128 ? std::lrint(*zero_point) : -128; }
  CodeOutput into(int8_t* codes) const { return {codes, 1 / *scale, static_cast<float>(zero_code())}; }
};

struct ConvPlan {
  Plan weight;  // [outputs, taps * channels], in panels, with integer arithmetic.
  Plan pixel;   // Prepares the channels of one group of one pixel.
  Axis axes[3];
  int64_t groups;
  DType type;  // Of the floats that it takes and gives.
};

// The input's group is at most one group's channels. With several taps, those are a multiple of 16.
// An input with `one_scale` has a static one.
ConvPlan plan_conv(const Kernels& kernels, const Encoding& weight, const InputFormat& input, const Axis (&axes)[3],
                   int64_t groups);

struct BatchNorm {
  Values weight, bias, mean, variance;  // The first two may be null. Without a mean there is no norm.
  float epsilon;
};

// Into a factor and a shift for each channel. It is done at each call, so the norm may be written to in between.
void fold_batch_norm(const Kernels& kernels, const BatchNorm& norm, Values bias, int64_t count, float* factor,
                     float* shift);

// y = activation(norm(conv(x) * factors + bias) + residual). All three tensors have the plan's type.
struct ConvCall {
  int64_t batch, in[3], out[3];
  const void* x;
  bool x_channels_last;
  Weight weight;
  Values bias;
  BatchNorm norm;
  const void* residual;  // Channels last, or null.
  Activation activation;
  void* y;
  bool y_channels_last;
  StaticScale input = {};
  bool x_has_codes = false;        // Whether x has been rounded at that scale already. It then has its channels last.
  const float* factors = nullptr;  // Only without a norm.
};

int threads_for_conv(const ConvPlan& plan, const ConvCall& call);
void conv(const Kernels& kernels, const ConvPlan& plan, const ConvCall& call);

}  // namespace qruntime
