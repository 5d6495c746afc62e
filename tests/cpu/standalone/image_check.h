// The checks of the ops on images. Every buffer has its exact size, so that a sanitizer sees any access beyond it.
#pragma once

#include "conv_check.h"
#include "executor/images.h"

namespace qruntime::check {

inline const float* as_floats(const Bytes& bytes) {
  return bytes.empty() ? nullptr : reinterpret_cast<const float*>(bytes.data());
}

// Runs the work with a random epilogue. exact(pixel, column) gives a sum, and the total size of its terms.
template <class Work, class Exact>
void check_image_work(const Kernels& kernels, const Window& w, const Bytes& x, int64_t channels, int64_t width,
                      int64_t terms, const Work& work, Exact exact) {
  constexpr DType kFloat = DType::kFloat32;
  const int64_t count = w.images * w.out_pixels() * width;
  const Bytes factor = random_items(kFloat, draw(0, 1) * width), shift = random_items(kFloat, draw(0, 1) * width);
  const Bytes residual = random_items(kFloat, draw(0, 1) * count);
  const auto activation = static_cast<Activation>(draw(0, 5));
  std::vector<int8_t> codes(count);
  const CodeOutput coded = {codes.data(), pick({0.25f, 16.0f}), static_cast<float>(draw(-128, 127))};
  const Bytes y = output_of(count, kFloat, [&](void* out) {
    const Epilogue epilogue = {width,      as_floats(factor),        as_floats(shift), as_floats(residual),
                               activation, static_cast<float*>(out), {coded}};
    work.run({kernels, w, x.data(), channels, epilogue, 0});
  });

  for (int64_t i = draw(0, 4); i < count; i += 1 + count / 200 * 2) {
    auto [sum, size] = exact(i / width, i % width);
    if (!factor.empty()) sum *= item(factor, kFloat, i % width), size *= std::abs(item(factor, kFloat, i % width));
    if (!shift.empty()) sum += item(shift, kFloat, i % width), size += std::abs(item(shift, kFloat, i % width));
    if (!residual.empty()) sum += item(residual, kFloat, i), size += std::abs(item(residual, kFloat, i));
    const double error = 1.13 * (terms + 8) * kRounding * size + kActivationError * std::abs(sum);
    require_close(item(y, kFloat, i), activated(activation, sum), error, kFloat, i);
    const double level = std::clamp(item(y, kFloat, i) * coded.inverse_scale + coded.zero_point, -128.0, 127.0);
    require(std::abs(codes[i] - level) <= 0.5 + 256 * kRounding, "a code is not the nearest to its float");
  }
}

inline void check_dense_conv(const Kernels& kernels) {
  const Window w = random_window();
  const bool in_float = !for_matrix_unit && !draw(0, 2);
  const DType type = in_float ? DType::kFloat32 : DType::kInt8;
  const int64_t channels = pick<int64_t>({draw(1, 40), 64, 128}), width = any_width(), depth = w.taps() * channels;
  const int64_t size = size_of(type), row_bytes = round_up(depth * size, kLineBytes);
  const Bytes x = random_items(type, w.images * w.in_pixels() * channels);

  // As image_fields.py lays them out. Without a dot product, the weights have 7 bits.
  const int bits = kernels.unsigned_dot && !kernels.has_dot ? 7 : 8;
  const int excess = in_float || !kernels.unsigned_dot ? 0 : 1 << (bits - 1);
  Bytes matrix = random_items(type, width * depth), panels(round_up(width, kPanelRows) * row_bytes);
  std::vector<float> scales(width, 0x1p-10f), sums(width);
  for (int64_t i = 0; i < width * depth * size; ++i) {
    const int64_t row = i / (depth * size), byte = i % (depth * size);
    if (!in_float)
      matrix[i] = static_cast<int8_t>(matrix[i]) >> (8 - bits), sums[row] += item(matrix, type, i) * scales[row];
    panels[row / kPanelRows * kPanelRows * row_bytes + (byte / 4 * kPanelRows + row % kPanelRows) * 4 + byte % 4] =
        matrix[i] + excess;
  }
  const float scale = 0x1p-6f, zero_point = in_float ? 0 : draw(-128, 127);
  const DenseWork work = {panels.data(),        {}, excess, in_float ? nullptr : scales.data(), sums.data(),
                          {&scale, &zero_point}};
  check_image_work(kernels, w, x, channels, width, in_float ? depth : 1, work, [&](int64_t pixel, int64_t output) {
    double sum = 0, total = 0;
    for (int64_t k = 0; k < depth; ++k) {
      const int64_t source = source_of(w, pixel, k / channels);
      const double value = source < 0 ? zero_point : item(x, type, source * channels + k % channels);
      const double weight = item(matrix, type, output * depth + k) * (in_float ? 1 : scale * scales[output]);
      sum += (value - zero_point) * weight, total += (std::abs(value) + std::abs(zero_point)) * std::abs(weight);
    }
    return std::pair(sum, total);
  });
}

// Depthwise convolutions and mean pools.
inline void check_blend(const Kernels& kernels) {
  const Window w = random_window();
  const int64_t width = any_width(), taps = w.taps();
  const Bytes x = random_items(DType::kFloat32, w.images * w.in_pixels() * width);
  const Bytes weights = random_items(DType::kFloat32, draw(0, 1) * taps * width);
  const auto exact = [&](int64_t pixel, int64_t channel) {
    double sum = 0, total = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      const int64_t source = source_of(w, pixel, tap);
      const double weight = weights.empty() ? 1.0 / taps : as_floats(weights)[tap * width + channel];
      const double term = source < 0 ? 0 : as_floats(x)[source * width + channel] * weight;
      sum += term, total += std::abs(term);
    }
    return std::pair(sum, total);
  };
  weights.empty() ? check_image_work(kernels, w, x, width, width, taps, PoolWork{false, true}, exact)
                  : check_image_work(kernels, w, x, width, width, taps, DepthwiseWork{as_floats(weights), {}}, exact);
}

}  // namespace qruntime::check
