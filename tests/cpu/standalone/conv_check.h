// The check of convolutions.
#pragma once

#include "conv.h"
#include "harness.h"

namespace qruntime::check {

// The place of a pixel's channel in a tensor [batch][channels][pixels], or one with its channels last.
inline int64_t place_of(int64_t pixel, int64_t channel, int64_t pixels, int64_t channels, bool channels_last) {
  return channels_last ? pixel * channels + channel : (pixel / pixels * channels + channel) * pixels + pixel % pixels;
}

// Up to three axes, with a few hundred pixels.
inline Window random_window() {
  const int rank = draw(1, 3);
  Window w = {{{1, 1, 1, 0}, {1, 1, 1, 0}, {1, 1, 1, 0}}, draw(1, 2), {1, 1, 1}, {1, 1, 1}};
  for (int i = 3 - rank; i < 3; ++i) {
    const Axis a = w.axes[i] = {draw(1, rank == 3 ? 2 : 3), pick({1, 1, 2}), draw(1, 2), draw(0, 2)};
    w.in[i] = a.halo() + draw(1, rank == 1 ? 300 : rank == 2 ? 6 : 2);
    w.out[i] = (w.in[i] + 2 * a.padding - a.halo() - 1) / a.stride + 1;
  }
  return w;
}

// The row of the input that a tap of an output pixel reads, or -1 for padding.
inline int64_t source_of(const Window& w, int64_t pixel, int64_t tap) {
  int64_t source = pixel / w.out_pixels() * w.in_pixels(), step = 1;
  for (int axis = 2; axis >= 0; step *= w.in[axis], pixel /= w.out[axis], tap /= w.axes[axis--].kernel) {
    const Axis& a = w.axes[axis];
    const int64_t index = pixel % w.out[axis] * a.stride + tap % a.kernel * a.dilation - a.padding;
    if (index < 0 || index >= w.in[axis]) return -1;
    source += index * step;
  }
  return source;
}

inline void check_conv(const Kernels& kernels) {
  const Window w = random_window();
  const auto& axes = w.axes;
  ConvCall call = {w.images,
                   {w.in[0], w.in[1], w.in[2]},
                   {w.out[0], w.out[1], w.out[2]},
                   nullptr,
                   bool(draw(0, 1)),
                   {},
                   {},
                   {},
                   nullptr,
                   static_cast<Activation>(draw(0, 5)),
                   nullptr,
                   bool(draw(0, 1))};
  const int64_t taps = axes[0].kernel * axes[1].kernel * axes[2].kernel, groups = pick({1, 1, 2});
  const int64_t channels = taps == 1         ? draw(1, 100)
                           : for_matrix_unit ? pick({64, 64, 96, 192})
                                             : pick({16, 32, 48, 96});
  const int64_t outputs = groups == 1 ? draw(1, 70) : 32;
  const DType type = any_float_type();
  const InputFormat input = {type, DType::kInt8, std::min<int64_t>(channels, pick({for_matrix_unit ? 64 : 32, 1024})),
                             false};
  ConvPlan plan;
  do {
    plan = plan_conv(kernels, random_encoding(1, outputs, taps * channels), input, axes, groups);
  } while (plan.weight.arithmetic == Arithmetic::kFloat);
  Tensor canonical = random_tensor(plan.weight.weight), packed = in_other_layout(canonical);
  plan = plan_conv(kernels, packed.e, input, axes, groups);

  const int64_t in_pixels = call.in[0] * call.in[1] * call.in[2], out_pixels = call.out[0] * call.out[1] * call.out[2];
  const int64_t count = call.batch * out_pixels * outputs, all_channels = groups * channels;
  const Bytes by_pixel = random_items(type, call.batch * in_pixels * all_channels);
  Bytes x(by_pixel.size()), residual = random_items(type, draw(0, 1) * count),
                            bias = random_items(type, draw(0, 1) * outputs);
  Bytes statistics = random_items(type, draw(0, 1) * outputs, true);
  for (int64_t i = 0, size = size_of(type); i < call.batch * in_pixels * all_channels; ++i) {
    const int64_t place = place_of(i / all_channels, i % all_channels, in_pixels, all_channels, call.x_channels_last);
    std::memcpy(&x[place * size], &by_pixel[i * size], size);
  }
  const Values same = {data_or_null(statistics), type};
  call.x = x.data(), call.weight = packed.weight(), call.bias = {data_or_null(bias), type};
  call.norm = {same, same, same, same, 0.5f}, call.residual = data_or_null(residual);
  const Bytes y = output_of(count, type, [&](void* out) { call.y = out, conv(kernels, plan, call); });

  const std::vector<double> values = rounded_input(by_pixel, channels, input, {});
  for (int64_t i = draw(0, 4); i < count; i += 1 + count / 200 * 2) {
    const int64_t pixel = i / outputs, output = i % outputs, group = output / (outputs / groups);
    double exact = bias.empty() ? 0 : item(bias, type, output), size = std::abs(exact);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t source = source_of(w, pixel, tap);
      for (int64_t c = 0; source >= 0 && c < channels; ++c) {
        const double value = values[source * all_channels + group * channels + c];
        const Tensor::Value weight = canonical.value(output, tap * channels + c);
        exact += value * weight.exact, size += std::abs(value) * weight.size;
      }
    }
    if (same) {
      const double s = item(statistics, type, output), factor = s / std::sqrt(s + 0.5);
      exact = (exact - s) * factor + s, size = (size + s) * factor + s;
    }
    if (call.residual) exact += item(residual, type, i), size += std::abs(item(residual, type, i));
    const double error = 1.13 * (taps * channels + 16) * kRounding * size + kActivationError * std::abs(exact);
    const int64_t place = place_of(pixel, output, out_pixels, outputs, call.y_channels_last);
    require_close(item(y, type, place), activated(call.activation, exact), error, type, place);
  }
}

}  // namespace qruntime::check
