// Convolutions as products whose rows of x are pointers to pixels, so the input is never unfolded.
#pragma once

#include "kernels.h"

namespace qruntime {

// Depth, height and width. Fewer axes have leading sizes of 1.
struct Axis {
  int64_t kernel, stride, dilation, padding;  // The padding is that before the input.
};

struct ConvPlan {
  Plan weight;  // [outputs, taps * channels], in panels, with integer arithmetic.
  Plan pixel;   // Prepares the channels of one group of one pixel.
  Axis axes[3];
  int64_t groups;
};

// The input's group is at most one group's channels. With several taps, those are a multiple of 16.
ConvPlan plan_conv(const Kernels& kernels, const Encoding& weight, const InputFormat& input, const Axis (&axes)[3],
                   int64_t groups);

struct BatchNorm {
  Values weight, bias, mean, variance;  // The first two may be null. Without a mean there is no norm.
  float epsilon;
};

// y = activation(norm(conv(x) + bias) + residual). All three tensors have the input's source type.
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
};

void conv(const Kernels& kernels, const ConvPlan& plan, const ConvCall& call);

}  // namespace qruntime
