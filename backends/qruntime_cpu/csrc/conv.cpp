#include "conv.h"

#include <utility>

#include "buffer.h"
#include "plan.h"
#include "threads.h"

namespace qruntime {
namespace {

constexpr int64_t kTasksPerThread = 4, kFewestRows = 48;

int64_t product_of(const int64_t (&sizes)[3]) { return sizes[0] * sizes[1] * sizes[2]; }

class Convolution {
 public:
  Convolution(const Kernels& kernels, const ConvPlan& plan, const ConvCall& call)
      : kernels_(kernels),
        plan_(plan),
        call_(call),
        channels_(plan.pixel.weight.columns),
        outputs_(plan.weight.weight.rows),
        taps_(plan.weight.weight.columns / channels_),
        pixels_(call.batch * product_of(call.in)),
        prepared_((plan.groups * pixels_ + 1) * plan.pixel.row_bytes),
        affine_(3 * outputs_) {}

  void run(int threads) {
    prepare();
    if (call_.norm.mean) {
      fold_batch_norm(kernels_, call_.norm, bias_, outputs_, &affine_[0], &affine_[outputs_]);
      factors_ = &affine_[0], bias_ = {reinterpret_cast<uint8_t*>(&affine_[outputs_]), DType::kFloat32};
    }
    if (call_.input.scale && call_.input.zero_code()) cancel_zero_point(threads);
    const int64_t rows = call_.batch * product_of(call_.out), group_outputs = outputs_ / plan_.groups;
    const int64_t strips = ceil_div(group_outputs, kStripColumns);
    int64_t blocks = ceil_div(rows, kStripRows);
    while (blocks * plan_.groups * strips < kTasksPerThread * threads && rows / blocks >= 2 * kFewestRows) blocks *= 2;

    // Each thread keeps the pointers of its last block: [taps][rows].
    const ThreadBuffers<const uint8_t*> pointers(threads, taps_ * kStripRows);
    const ThreadBuffers<int64_t> last_block(threads, 1);
    for (int thread = 0; thread < threads; ++thread) *last_block[thread] = -1;
    parallel_for(threads, plan_.groups * blocks * strips, [&](int64_t task, int thread) {
      const int64_t group = task / strips / blocks, block = task / strips % blocks,
                    column = task % strips * kStripColumns;
      const int64_t first = rows * block / blocks, count = rows * (block + 1) / blocks - first;
      if (std::exchange(*last_block[thread], task / strips) != task / strips)
        point(group, first, count, pointers[thread]);
      multiply(pointers[thread], first, count, group * group_outputs + column,
               std::min(kStripColumns, group_outputs - column));
    });
  }

 private:
  uint8_t* pixel(int64_t group, int64_t index) const {
    return &prepared_[(group * pixels_ + index) * plan_.pixel.row_bytes];
  }
  uint8_t* zeros() const { return pixel(plan_.groups, 0); }

  void prepare() const {
    const DType type = call_.x_has_codes ? DType::kInt8 : plan_.type;
    const int64_t image = product_of(call_.in), all_channels = plan_.groups * channels_, size = size_of(type);
    const int64_t runs = ceil_div(image, kGatheredPixels), depth = round_up(all_channels, kBlockColumns);
    const int threads = threads_for(0.3 * pixels_ * all_channels);
    const ThreadBuffers<float> scratch(threads, (kGatheredPixels + 2) * depth);
    Plan from_floats = plan_.pixel;
    from_floats.input.source = DType::kFloat32;
    const auto prepare_pixel = [&](const void* from, DType given, float* own, uint8_t* to) {
      if (!call_.input.scale)
        return kernels_.prepare_row(given == DType::kFloat32 ? from_floats : plan_.pixel, from, nullptr, own, to);
      if (given != DType::kInt8) {
        int8_t* codes = reinterpret_cast<int8_t*>(own + depth);
        kernels_.widen(from, given, own, channels_);
        kernels_.images->blend_pixels(
            {Blend::kCopy, &own, nullptr, 1, 0, 1},
            {channels_, nullptr, nullptr, nullptr, Activation::kNone, nullptr, {call_.input.into(codes)}});
        from = codes;
      }
      kernels_.prepare_row(plan_.pixel, from, call_.input.scale, own, to);
    };
    std::fill_n(scratch[0] + 2 * depth, depth, 0.0f);
    prepare_pixel(scratch[0] + 2 * depth, DType::kFloat32, scratch[0], zeros());

    parallel_for(threads, call_.batch * runs, [&](int64_t task, int thread) {
      const int64_t start = task / runs * image, first = task % runs * kGatheredPixels;
      const int64_t count = std::min(kGatheredPixels, image - first);
      const uint8_t* x = static_cast<const uint8_t*>(call_.x) + start * all_channels * size;
      float* gathered = scratch[thread] + 2 * depth;
      if (!call_.x_channels_last)
        kernels_.gather_pixels(x + first * size, type, image, all_channels, count, gathered, depth);
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t group = 0; group < plan_.groups; ++group) {
          uint8_t* to = pixel(group, start + first + i);
          call_.x_channels_last
              ? prepare_pixel(x + ((first + i) * all_channels + group * channels_) * size, type, scratch[thread], to)
              : prepare_pixel(gathered + i * depth + group * channels_, DType::kFloat32, scratch[thread], to);
        }
      }
    });
  }

  // The kernels take the codes for the values themselves. What an image of zeros then gives is taken off the bias.
  void cancel_zero_point(int threads) {
    float *shift = &affine_[outputs_], *excess = &affine_[2 * outputs_];
    const std::vector<const uint8_t*> x(taps_, zeros());
    const Convolved convolved = {&plan_.pixel, factors_, nullptr, Activation::kNone, 0, 0};
    parallel_for(threads, ceil_div(outputs_, kStripColumns), [&](int64_t strip, int) {
      const int64_t column = strip * kStripColumns;
      kernels_.multiply_strip({&plan_.weight,
                               call_.weight,
                               x.data(),
                               1,
                               column,
                               std::min(kStripColumns, outputs_ - column),
                               false,
                               call_.weight.data,
                               {},
                               reinterpret_cast<uint8_t*>(excess),
                               DType::kFloat32,
                               outputs_,
                               &convolved});
    });
    if (bias_) kernels_.widen(bias_.memory, bias_.type, shift, outputs_);
    kernels_.add_scaled(bias_ ? shift : nullptr, excess, -1, shift, outputs_);
    bias_ = {reinterpret_cast<uint8_t*>(shift), DType::kFloat32};
  }

  // For each tap and each of these outputs, the pixel that it reads. It takes a line of the output at a time.
  void point(int64_t group, int64_t first, int64_t count, const uint8_t** pointers) const {
    const auto& [deep, high, wide] = plan_.axes;
    const auto is_inside = [&](int axis, int64_t index) { return uint64_t(index) < uint64_t(call_.in[axis]); };
    const int64_t bytes = plan_.pixel.row_bytes;
    const uint8_t* padding = zeros();
    for (int64_t done = 0, length; done < count; done += length) {
      const int64_t line = (first + done) / call_.out[2], column = (first + done) % call_.out[2];
      const int64_t plane = line / call_.out[1], image = plane / call_.out[0];
      length = std::min(count - done, call_.out[2] - column);
      const uint8_t** to = pointers + done;
      for (int64_t a = 0; a < deep.kernel; ++a) {
        for (int64_t b = 0; b < high.kernel; ++b) {
          const int64_t z = deep.source(plane % call_.out[0], a), y = high.source(line % call_.out[1], b);
          const bool has_line = is_inside(0, z) && is_inside(1, y);
          const uint8_t* start =
              has_line ? pixel(group, ((image * call_.in[0] + z) * call_.in[1] + y) * call_.in[2]) : nullptr;
          for (int64_t c = 0; c < wide.kernel; ++c, to += count) {
            for (int64_t i = 0, x = wide.source(column, c); i < length; ++i, x += wide.stride) {
              to[i] = has_line && is_inside(2, x) ? start + x * bytes : padding;
            }
          }
        }
      }
    }
  }

  void multiply(const uint8_t* const* x, int64_t first, int64_t rows, int64_t column, int64_t columns) const {
    const Encoding& e = plan_.weight.weight;
    const DType type = plan_.type;
    const int64_t offset = first * outputs_ * size_of(type), next = column + columns < outputs_ ? column + columns : 0;
    const Convolved convolved = {&plan_.pixel,
                                 factors_,
                                 call_.residual ? static_cast<const uint8_t*>(call_.residual) + offset : nullptr,
                                 call_.activation,
                                 call_.y_channels_last ? 0 : product_of(call_.out),
                                 first};
    kernels_.multiply_strip({&plan_.weight, call_.weight, x, rows, column, columns, false,
                             call_.weight.data + next / kPanelRows * e.panel_bytes(), bias_,
                             static_cast<uint8_t*>(call_.y) + (call_.y_channels_last ? offset : 0), type, outputs_,
                             &convolved});
  }

  const Kernels& kernels_;
  const ConvPlan& plan_;
  const ConvCall& call_;
  const int64_t channels_, outputs_, taps_, pixels_;
  const Buffer<uint8_t> prepared_;  // [groups][pixels], and then one of zeros.
  const Buffer<float> affine_;
  const float* factors_ = call_.factors;
  Values bias_ = call_.bias;
};

}  // namespace

ConvPlan plan_conv(const Kernels& kernels, const Encoding& weight, const InputFormat& input, const Axis (&axes)[3],
                   int64_t groups) {
  const int64_t taps = axes[0].kernel * axes[1].kernel * axes[2].kernel, channels = weight.columns / taps;
  const InputFormat own = input.one_scale ? InputFormat{DType::kInt8, DType::kInt8, channels, true} : input;
  const Plan whole =
      taps == 1 ? make_plan(kernels, weight, own) : make_plan(kernels, weight, own, channels & -channels);
  Plan pixel = whole;
  pixel.weight.columns = channels;
  size_rows(pixel, 16);
  return {whole, pixel, {axes[0], axes[1], axes[2]}, groups, input.source};
}

void fold_batch_norm(const Kernels& kernels, const BatchNorm& norm, Values bias, int64_t count, float* factor,
                     float* shift) {
  const Buffer<float> other(count);
  const auto widened = [&](Values values, float* to) { kernels.widen(values.memory, values.type, to, count); };
  widened(norm.variance, factor);
  kernels.inverse_root(factor, count, norm.epsilon);
  if (norm.weight) kernels.scale_channels(factor, norm.weight, factor, count);
  if (bias) widened(bias, shift);
  widened(norm.mean, other.get());
  kernels.add_scaled(bias ? shift : nullptr, other.get(), -1, shift, count);
  kernels.scale_channels(shift, {reinterpret_cast<uint8_t*>(factor), DType::kFloat32}, shift, count);
  if (norm.bias) widened(norm.bias, other.get()), kernels.add_scaled(shift, other.get(), 1, shift, count);
}

int threads_for_conv(const ConvPlan& plan, const ConvCall& call) {
  const Encoding& e = plan.weight.weight;
  return threads_for(e.rows * e.columns * (0.03 + 0.005 * call.batch * product_of(call.out)));
}

void conv(const Kernels& kernels, const ConvPlan& plan, const ConvCall& call) {
  Convolution(kernels, plan, call).run(threads_for_conv(plan, call));
}

}  // namespace qruntime
