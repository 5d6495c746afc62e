// Reads the ops on images, as conv.py and image_fields.py describe them.
#pragma once

#include "executor/images.h"
#include "python/arguments.h"

namespace qruntime {

inline Axis read_axis(Arguments& a) { return {a.number(), a.number(), a.number(), a.number()}; }

inline ConvPlan read_conv_plan(const Kernels& kernels, Arguments& a) {
  Arguments f(a.next());
  const Encoding weight = f.encoding();
  const InputFormat input = f.input_format();
  const Axis axes[3] = {read_axis(f), read_axis(f), read_axis(f)};
  return plan_conv(kernels, weight, input, axes, f.number());
}

inline Window read_window(Arguments& a) {
  Arguments f(a.next());
  return {{read_axis(f), read_axis(f), read_axis(f)},
          f.number(),
          {f.number(), f.number(), f.number()},
          {f.number(), f.number(), f.number()}};
}

inline StaticScale read_static_scale(Arguments& a) {
  Arguments f(a.next());
  return {f.memory<float>(), f.memory<float>()};
}

template <class Fields>
decltype(ImageStage::work) read_image_work(const Kernels& kernels, const Fields& f) {
  const std::string work = f.text("work");
  if (work == "copy") return CopyWork{};
  if (work == "pool") return PoolWork{f.flag("is_maximum"), f.flag("counts_padding")};
  if (work == "upsample") {
    const auto before = f.list("before", [](Arguments& a) { return a.list([](Arguments& b) { return b.number(); }); });
    const auto fractions = f.list("fractions", [](Arguments& a) { return a.list(std::mem_fn(&Arguments::real)); });
    return UpsampleWork{{before[0], before[1], before[2]}, {fractions[0], fractions[1], fractions[2]}};
  }
  const auto floats = [&](const char* name) { return f.with(name, [](Arguments& a) { return a.memory<float>(); }); };
  const StaticScale input = f.with("input", read_static_scale);
  if (work == "depthwise") return DepthwiseWork{floats("weights"), f.values("bias")};
  if (work == "dense") {
    const uint8_t* weights = f.with("weights", [](Arguments& a) { return a.memory<uint8_t>(); });
    return DenseWork{weights,          f.values("bias"), f.template number<int>("excess"),
                     floats("scales"), floats("sums"),   input};
  }
  const ConvPlan plan = f.with("plan", [&](Arguments& a) { return read_conv_plan(kernels, a); });
  return StripWork{plan, f.with("parts", [&](Arguments& a) { return a.parts(plan.weight.weight); }), f.values("bias"),
                   input};
}

template <class Fields>
ImageStage read_image_stage(const Kernels& kernels, const Fields& f) {
  const auto codes = [](Arguments& a) { return ImageStage::Codes{Fields::read_ref(a), read_static_scale(a)}; };
  return {f.with("window", read_window),
          f.ref("x"),
          f.ref("factor"),
          f.ref("shift"),
          f.ref("residual"),
          f.ref("floats"),
          f.number("width"),
          f.number("per_image"),
          f.template number<Activation>("function"),
          f.list("codes", codes),
          read_image_work(kernels, f)};
}

}  // namespace qruntime
