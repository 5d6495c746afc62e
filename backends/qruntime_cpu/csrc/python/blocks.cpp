// Reads the nested tuples that blocks.py makes. Each holds the fields of a struct, in order.
#include "python/blocks.h"

#include <chrono>
#include <thread>

#include "transformer.h"

namespace qruntime {
namespace {

Norm read_norm(Arguments& a) {
  if (a.skip_none()) return {};
  Arguments f(a.next());
  return {f.number(), f.values(), f.values(), f.real(), f.real(), f.number<bool>()};
}

std::optional<Rounding> read_rounding(Arguments& a) {
  if (a.skip_none()) return {};
  Arguments f(a.next());
  return Rounding{f.encoding(), f.number(), f.memory()};
}

Residual read_residual(Arguments& a) {
  Arguments f(a.next());
  return {read_norm(f), read_norm(f), read_norm(f), f.real(), f.values()};
}

class ModelReader {
 public:
  explicit ModelReader(const Kernels& kernels) : kernels_(kernels) {}

  Transformer transformer(Arguments& a) const {
    Arguments f(a.next());
    return {f.number(),   f.list([&](Arguments& items) { return Embedding{projection(items), items.real()}; }),
            read_norm(f), f.list([&](Arguments& items) { return Block{attention(items), feed_forward(items)}; }),
            read_norm(f), optional_projection(f),
            f.real(),     f.real()};
  }

 private:
  Projection projection(Arguments& a) const {
    Arguments f(a.next());
    const bool quantized = f.number<bool>();
    const Encoding e = quantized ? f.encoding() : unquantized(f);
    const Weight w = quantized ? f.parts(e)
                               : Weight{nullptr, f.memory<uint8_t>(), reinterpret_cast<const uint8_t*>(&kUnitScale),
                                        nullptr, nullptr};
    const Plan plan = make_plan(kernels_, e, f.input_format());
    return {plan,
            w.data,
            w.scale,
            w.offset,
            w.global_scale,
            w.super_scale,
            f.values(),
            f.memory<float>(),
            f.values(),
            f.memory<int64_t>(),
            read_rounding(f),
            read_rounding(f),
            projections(f),
            make_digit_plan(kernels_, plan)};
  }

  static Encoding unquantized(Arguments& a) {
    Arguments f(a.next());
    const DType type = f.number<DType>();
    const int64_t matrices = f.number(), rows = f.number(), columns = f.number();
    return float_encoding(type, matrices, rows, columns, f.number<bool>());
  }

  std::optional<Projection> optional_projection(Arguments& a) const {
    return a.skip_none() ? std::nullopt : std::optional(projection(a));
  }

  std::vector<Projection> projections(Arguments& a) const {
    return a.list([&](Arguments& items) -> Projection { return projection(items); });
  }

  Attention attention(Arguments& a) const {
    Arguments f(a.next());
    return {read_residual(f), projections(f),
            projection(f),    {f.number(), f.number(), f.number(), f.number(), f.number<bool>()},
            f.real(),         f.real(),
            f.number(),       read_norm(f),
            read_norm(f),     f.values()};
  }

  FeedForward feed_forward(Arguments& a) const {
    Arguments f(a.next());
    return {
        read_residual(f),       projections(f), projection(f),   {f.number<Activation>(), f.number<Gating>(), f.real()},
        optional_projection(f), f.number(),     f.number<bool>()};
  }

  const Kernels& kernels_;
};

struct BoundModel {
  const Kernels& kernels;
  Transformer model;
};

// Lets Python's signal handlers run now and then, so that Ctrl-C ends a long step.
class SignalPoller {
 public:
  void operator()() {
    if (Clock::now() < due_ || std::this_thread::get_id() != caller_) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    const bool raised = PyErr_CheckSignals() != 0;
    PyGILState_Release(state);
    if (raised) throw PythonError();
    due_ = Clock::now() + kInterval;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};

  Clock::time_point due_ = Clock::now() + kInterval;
  std::thread::id caller_ = std::this_thread::get_id();
};

}  // namespace

PyObject* py_plan_blocks(Arguments& a) {
  const Kernels& kernels = a.kernels();
  return owning_capsule(BoundModel{kernels, ModelReader(kernels).transformer(a)}, "blocks");
}

PyObject* py_blocks(Arguments& a) {
  const auto& bound = a.capsule<BoundModel>("blocks");
  Arguments f(a.next());
  const DType cache_type = f.number<DType>();
  auto block = bound.model.blocks.begin();
  const auto read_cache = [&](Arguments& items) {
    return Cache{
        items.memory<uint8_t>(), {cache_type, block++->attention.shape.head_size}, items.number(), items.number()};
  };
  const Step step = {
      f.number(),
      f.number(),
      f.number(),
      f.number(),
      f.memory<float>(),
      f.list([](Arguments& items) { return items.memory<const int64_t>(); }),
      f.memory<int64_t>(),
      f.list([](Arguments& items) { return Rotary{items.memory<float>(), items.number(), items.real()}; }),
      f.memory<uint8_t>(),
      f.memory<float>(),
      f.list(read_cache),
      f.memory<float>(),
      SignalPoller()};
  return without_gil([&] { run_step(bound.kernels, bound.model, step); });
}

}  // namespace qruntime
