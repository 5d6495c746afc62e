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
        affine_(call.norm.mean ? 3 * outputs_ : 0) {}

  void run(int threads) {
    prepare();
    if (call_.norm.mean) fold_norm();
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
    const DType type = plan_.pixel.input.source;
    const int64_t image = product_of(call_.in), all_channels = plan_.groups * channels_, size = size_of(type);
    const int64_t runs = ceil_div(image, kGatheredPixels), depth = round_up(all_channels, kBlockColumns);
    const int threads = threads_for(0.3 * pixels_ * all_channels);
    const ThreadBuffers<float> scratch(threads, (kGatheredPixels + 1) * depth);
    Plan from_floats = plan_.pixel;
    from_floats.input.source = DType::kFloat32;
    std::fill_n(scratch[0], depth, 0.0f);
    kernels_.prepare_row(from_floats, scratch[0], nullptr, scratch[0] + depth, zeros());

    parallel_for(threads, call_.batch * runs, [&](int64_t task, int thread) {
      const int64_t start = task / runs * image, first = task % runs * kGatheredPixels;
      const int64_t count = std::min(kGatheredPixels, image - first);
      const uint8_t* x = static_cast<const uint8_t*>(call_.x) + start * all_channels * size;
      float* gathered = scratch[thread] + depth;
      if (!call_.x_channels_last)
        kernels_.gather_pixels(x + first * size, type, image, all_channels, count, gathered, depth);
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t group = 0; group < plan_.groups; ++group) {
          uint8_t* to = pixel(group, start + first + i);
          if (call_.x_channels_last) {
            const uint8_t* from = x + ((first + i) * all_channels + group * channels_) * size;
            kernels_.prepare_row(plan_.pixel, from, nullptr, scratch[thread], to);
          } else {
            kernels_.prepare_row(from_floats, gathered + i * depth + group * channels_, nullptr, scratch[thread], to);
          }
        }
      }
    });
  }

  // Into a factor and a bias for each output. It is done at each call, so the norm may be written to in between.
  void fold_norm() const {
    const BatchNorm& norm = call_.norm;
    float *factor = affine_.get(), *shift = factor + outputs_, *other = shift + outputs_;
    const auto widened = [&](Values values, float* to) { kernels_.widen(values.memory, values.type, to, outputs_); };
    widened(norm.variance, factor);
    kernels_.inverse_root(factor, outputs_, norm.epsilon);
    if (norm.weight) kernels_.scale_channels(factor, norm.weight, factor, outputs_);
    call_.bias ? widened(call_.bias, shift) : void(std::fill_n(shift, outputs_, 0.0f));
    widened(norm.mean, other);
    kernels_.add_scaled(shift, other, -1, shift, outputs_);
    kernels_.scale_channels(shift, {reinterpret_cast<uint8_t*>(factor), DType::kFloat32}, shift, outputs_);
    if (norm.bias) widened(norm.bias, other), kernels_.add_scaled(shift, other, 1, shift, outputs_);
  }

  // For each tap and each of these outputs, the pixel that it reads. It takes a line of the output at a time.
  void point(int64_t group, int64_t first, int64_t count, const uint8_t** pointers) const {
    const auto& [deep, high, wide] = plan_.axes;
    const auto source = [](const Axis& axis, int64_t out, int64_t tap) {
      return out * axis.stride + tap * axis.dilation - axis.padding;
    };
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
          const int64_t z = source(deep, plane % call_.out[0], a), y = source(high, line % call_.out[1], b);
          const bool has_line = is_inside(0, z) && is_inside(1, y);
          const uint8_t* start =
              has_line ? pixel(group, ((image * call_.in[0] + z) * call_.in[1] + y) * call_.in[2]) : nullptr;
          for (int64_t c = 0; c < wide.kernel; ++c, to += count) {
            for (int64_t i = 0, x = source(wide, column, c); i < length; ++i, x += wide.stride) {
              to[i] = has_line && is_inside(2, x) ? start + x * bytes : padding;
            }
          }
        }
      }
    }
  }

  void multiply(const uint8_t* const* x, int64_t first, int64_t rows, int64_t column, int64_t columns) const {
    const Encoding& e = plan_.weight.weight;
    const DType type = plan_.pixel.input.source;
    const int64_t offset = first * outputs_ * size_of(type), next = column + columns < outputs_ ? column + columns : 0;
    const Convolved convolved = {&plan_.pixel,
                                 affine_.get(),
                                 call_.residual ? static_cast<const uint8_t*>(call_.residual) + offset : nullptr,
                                 call_.activation,
                                 call_.y_channels_last ? 0 : product_of(call_.out),
                                 first};
    const Values bias =
        call_.norm.mean ? Values{reinterpret_cast<uint8_t*>(&affine_[outputs_]), DType::kFloat32} : call_.bias;
    kernels_.multiply_strip({&plan_.weight, call_.weight, x, rows, column, columns, false,
                             call_.weight.data + next / kPanelRows * e.panel_bytes(), bias,
                             static_cast<uint8_t*>(call_.y) + (call_.y_channels_last ? offset : 0), type, outputs_,
                             &convolved});
  }

  const Kernels& kernels_;
  const ConvPlan& plan_;
  const ConvCall& call_;
  const int64_t channels_, outputs_, taps_, pixels_;
  const Buffer<uint8_t> prepared_;  // [groups][pixels], and then one of zeros.
  const Buffer<float> affine_;
};

}  // namespace

ConvPlan plan_conv(const Kernels& kernels, const Encoding& weight, const InputFormat& input, const Axis (&axes)[3],
                   int64_t groups) {
  const int64_t taps = axes[0].kernel * axes[1].kernel * axes[2].kernel, channels = weight.columns / taps;
  const Plan whole =
      taps == 1 ? make_plan(kernels, weight, input) : make_plan(kernels, weight, input, channels & -channels);
  Plan pixel = whole;
  pixel.weight.columns = channels;
  size_rows(pixel, 16);
  return {whole, pixel, {axes[0], axes[1], axes[2]}, groups};
}

void conv(const Kernels& kernels, const ConvPlan& plan, const ConvCall& call) {
  const Encoding& e = plan.weight.weight;
  const int threads = threads_for(e.rows * e.columns * (0.03 + 0.005 * call.batch * product_of(call.out)));
  with_team(threads, [&] { Convolution(kernels, plan, call).run(threads); });
}

}  // namespace qruntime
