#include "executor/images.h"

#include <limits>

#include "dense_conv.h"
#include "executor/row_ops.h"

namespace qruntime {
namespace {

constexpr int64_t kTaskValues = 8192, kMostTaskPixels = 64, kSummedRows = 256;

Values as_values(const float* floats) { return {reinterpret_cast<const uint8_t*>(floats), DType::kFloat32}; }

// Calls point(first_row, count, sources, weights) for runs of output pixels, and blends what it points to.
template <class Point>
void blend(const ImageCall& call, Blend how, int64_t taps, const float* channel_weights, Point point) {
  const int64_t pixels = call.window.out_pixels(), images = call.window.images;
  const int64_t run = std::clamp<int64_t>(kTaskValues / call.channels, 1, std::min(kMostTaskPixels, kMostTaps / taps));
  const int64_t runs = ceil_div(pixels, run);
  const int threads = threads_for(images * pixels * call.channels * (0.1 + 0.03 * taps));
  parallel_for(threads, images * runs, [&](int64_t task, int) {
    const int64_t image = task / runs, first = task % runs * run, count = std::min(run, pixels - first);
    const float* sources[kMostTaps];
    float weights[kMostTaps];
    point(image * pixels + first, count, sources, weights);
    Epilogue own = call.epilogue;
    if (own.factor) own.factor += image * call.per_image;
    if (own.shift) own.shift += image * call.per_image;
    call.kernels.images->blend_pixels(
        {how, sources, channel_weights ? channel_weights : weights, taps, image * pixels + first, count}, own);
  });
}

void point_at_taps(const ImageCall& call, int64_t first, int64_t count, const float* padding, const float** to) {
  const Window w = call.window;
  const float* x = static_cast<const float*>(call.x);
  const int64_t channels = call.channels;
  w.for_each_line(first, count, [&](int64_t start, int64_t column) {
    for (int64_t tap = 0; tap < w.axes[2].kernel; ++tap, column += w.axes[2].dilation)
      *to++ = start >= 0 && w.is_inside(2, column) ? x + (start + column) * channels : padding;
  });
}

// A convolution's own factors and shifts, joined with those of the epilogue.
class JoinedAffine {
 public:
  JoinedAffine(const ImageCall& call, Values bias) : call_(call), width_(call.epilogue.width), memory_(2 * width_) {
    std::fill_n(factor(), width_, 1.0f);
    bias ? call.kernels.widen(bias.memory, bias.type, shift(), width_) : void(std::fill_n(shift(), width_, 0.0f));
  }

  float* factor() const { return memory_.get(); }
  float* shift() const { return memory_.get() + width_; }

  ImageCall joined() const {
    ImageCall call = call_;
    if (const float* outer = call.epilogue.factor) {
      call.kernels.scale_channels(factor(), as_values(outer), factor(), width_);
      call.kernels.scale_channels(shift(), as_values(outer), shift(), width_);
    }
    if (call.epilogue.shift) call.kernels.add_scaled(shift(), call.epilogue.shift, 1, shift(), width_);
    call.epilogue.factor = factor(), call.epilogue.shift = shift();
    return call;
  }

 private:
  const ImageCall& call_;
  const int64_t width_;
  const Buffer<float> memory_;
};

}  // namespace

void BatchNormOp::run(const Row& row) const {
  fold_batch_norm(row.step.kernels, norm, {}, factor.width, row.at(factor), row.at(shift));
}

void StatisticsStage::run(const Step& step, const Prologue& prologue) const {
  prologue.run(step);
  const int64_t width = x.width, chunks = ceil_div(pixels, kSummedRows);
  const Buffer<float> partial(images * chunks * 2 * width);
  // Distances are taken from an image's first pixel, so that a large mean does not drown the variance.
  const auto center = [&](int64_t image) { return groups ? step.at(x, image * pixels) : nullptr; };
  parallel_for(threads_for(0.1 * images * pixels * width), images * chunks, [&](int64_t task, int) {
    const int64_t image = task / chunks, first = task % chunks * kSummedRows;
    step.kernels.images->sum_columns(step.at(x, image * pixels + first), std::min(kSummedRows, pixels - first), width,
                                     center(image), &partial[task * 2 * width]);
  });

  for (int64_t image = 0; image < images; ++image) {
    float *sums = &partial[image * chunks * 2 * width], *factor = step.at(out, image),
          *shift = step.at(second_out, image);
    for (int64_t i = 1; i < chunks; ++i) step.kernels.add_scaled(sums, sums + i * 2 * width, 1, sums, 2 * width);
    if (!groups) {
      step.kernels.add_scaled(nullptr, sums, 1.0f / pixels, factor, width);
      continue;
    }
    weight ? step.kernels.widen(weight.memory, weight.type, factor, width) : void(std::fill_n(factor, width, 1.0f));
    bias ? step.kernels.widen(bias.memory, bias.type, shift, width) : void(std::fill_n(shift, width, 0.0f));
    const float* from = center(image);
    for (int64_t first = 0, size = width / groups; first < width; first += size) {
      double mean = 0, squares = 0;
      for (int64_t c = first; c < first + size; ++c) mean += (from[c] + double(sums[c]) / pixels) / size;
      for (int64_t c = first; c < first + size; ++c) {
        const double apart = from[c] - mean;
        squares += sums[width + c] + apart * (2.0 * sums[c] + apart * pixels);
      }
      const double inverse = 1 / std::sqrt(std::max(squares, 0.0) / (size * pixels) + epsilon);
      for (int64_t c = first; c < first + size; ++c) factor[c] *= inverse, shift[c] -= mean * factor[c];
    }
  }
}

void CopyWork::run(const ImageCall& call) const {
  blend(call, Blend::kCopy, 1, nullptr, [&](int64_t first, int64_t count, const float** sources, float*) {
    for (int64_t i = 0; i < count; ++i) sources[i] = static_cast<const float*>(call.x) + (first + i) * call.channels;
  });
}

void PoolWork::run(const ImageCall& call) const {
  const std::vector<float> padding(call.channels, is_maximum ? -std::numeric_limits<float>::infinity() : 0);
  const int64_t taps = call.window.taps();
  const auto point = [&](int64_t first, int64_t count, const float** sources, float* weights) {
    point_at_taps(call, first, count, padding.data(), sources);
    for (int64_t i = 0; !is_maximum && i < count * taps; i += taps) {
      const int64_t outside = counts_padding ? 0 : std::count(sources + i, sources + i + taps, padding.data());
      std::fill_n(weights + i, taps, 1.0f / (taps - outside));
    }
  };
  blend(call, is_maximum ? Blend::kMaximum : Blend::kWeighted, taps, nullptr, point);
}

void UpsampleWork::run(const ImageCall& call) const {
  const Window& w = call.window;
  int64_t taps = 1;
  for (const auto& along : fractions) taps *= along.empty() ? 1 : 2;
  const auto point = [&](int64_t first, int64_t count, const float** sources, float* weights) {
    for (int64_t row = first; row < first + count; ++row) {
      const int64_t place[3] = {row / w.out[2] / w.out[1] % w.out[0], row / w.out[2] % w.out[1], row % w.out[2]};
      for (int64_t tap = 0; tap < taps; ++tap) {
        int64_t source = row / w.out_pixels(), bits = tap;
        float weight = 1;
        for (int axis = 0; axis < 3; ++axis) {
          int64_t index = before[axis][place[axis]];
          if (!fractions[axis].empty()) {
            weight *= bits & 1 ? fractions[axis][place[axis]] : 1 - fractions[axis][place[axis]];
            index = std::min(index + (bits & 1), w.in[axis] - 1), bits >>= 1;
          }
          source = source * w.in[axis] + index;
        }
        *sources++ = static_cast<const float*>(call.x) + source * call.channels, *weights++ = weight;
      }
    }
  };
  blend(call, taps == 1 ? Blend::kCopy : Blend::kWeighted, taps, nullptr, point);
}

void DepthwiseWork::run(const ImageCall& call) const {
  const JoinedAffine affine(call, bias);
  const std::vector<float> zeros(call.channels);
  blend(affine.joined(), Blend::kDepthwise, call.window.taps(), weights,
        [&](int64_t first, int64_t count, const float** sources, float*) {
          point_at_taps(call, first, count, zeros.data(), sources);
        });
}

void DenseWork::run(const ImageCall& call) const {
  const JoinedAffine affine(call, bias);
  const Kernels& kernels = call.kernels;
  if (scales) {
    kernels.add_scaled(nullptr, scales, *input.scale, affine.factor(), call.epilogue.width);
    kernels.add_scaled(affine.shift(), sums, -*input.scale * input.zero_code(), affine.shift(), call.epilogue.width);
  }
  const bool has_tiles = kernels.matrix_run && kernels.unsigned_dot;  // Arm's matrix unit has no such kernel.
  const uint8_t padding = scales ? input.zero_code() : 0;
  dense_conv(kernels, {call.window, static_cast<const uint8_t*>(call.x), call.channels * (scales ? 1 : 4), !scales,
                       scales && has_tiles, padding, weights, excess, 0, nullptr, 0, affine.joined().epilogue});
}

void StripWork::run(const ImageCall& call) const {
  const JoinedAffine affine(call, bias);
  const Epilogue e = affine.joined().epilogue;
  const Window& w = call.window;
  Weight own = weight;
  own.encoding = &plan.weight.weight;
  conv(call.kernels, plan,
       {w.images,
        {w.in[0], w.in[1], w.in[2]},
        {w.out[0], w.out[1], w.out[2]},
        call.x,
        true,
        own,
        as_values(e.shift),
        {},
        e.residual,
        e.activation,
        e.floats,
        true,
        input,
        input.scale != nullptr,
        e.factor});
}

void ImageStage::run(const Step& step, const Prologue& prologue) const {
  prologue.run(step);
  const auto start = [&](const Ref& ref) { return ref ? step.at(ref, 0) : nullptr; };
  Epilogue epilogue = {width, start(factor), start(shift), start(residual), function, start(floats), {}};
  for (size_t i = 0; i < codes.size(); ++i) epilogue.codes[i] = codes[i].scale.into(step.at<int8_t>(codes[i].out, 0));
  const ImageCall call = {step.kernels, window, start(x), x.width, epilogue, per_image};
  std::visit([&](const auto& known) { known.run(call); }, work);
}

}  // namespace qruntime
