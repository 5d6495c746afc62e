// Reads the plan that plan_fields.py describes, in which each op is a dict of its fields, and the batch of each step.
#include "python/program.h"

#include <chrono>
#include <thread>

#include "executor/executor.h"
#include "python/images.h"

namespace qruntime {
namespace {

std::vector<int64_t> numbers(Arguments& a) {
  return a.list([](Arguments& items) { return items.number(); });
}

std::optional<Rounding> read_rounding(Arguments& a) {
  if (a.skip_none()) return {};
  Arguments f(a.next());
  return Rounding{f.encoding(), f.number(), f.memory()};
}

Encoding read_float_encoding(Arguments& a) {
  Arguments f(a.next());
  const DType type = f.number<DType>();
  const int64_t matrices = f.number(), rows = f.number(), columns = f.number();
  return float_encoding(type, matrices, rows, columns, f.number<bool>());
}

// From the tuple that plan_fields.py makes.
Projection read_projection(const Kernels& kernels, Arguments& a) {
  Arguments f(a.next());
  const bool quantized = f.number<bool>();
  const Encoding e = quantized ? f.encoding() : read_float_encoding(f);
  const Weight all =
      quantized ? f.parts(e) : Weight{&e, f.memory<uint8_t>(), reinterpret_cast<const uint8_t*>(&kUnitScale), {}, {}};
  const int64_t matrix = f.number();
  const Weight w = all.matrix(matrix);
  Plan plan = make_plan(kernels, e, f.input_format());
  const bool takes_one_kernel = f.number<bool>() && !quantized;
  if (takes_one_kernel && plan.direct_rows) plan.direct_rows = INT64_MAX;
  return {plan,
          w.data,
          w.scale,
          w.offset,
          w.global_scale,
          w.super_scale,
          f.values().from(matrix * e.rows),
          f.memory<float>(),
          f.values(),
          f.memory<int64_t>(),
          read_rounding(f),
          read_rounding(f),
          f.list([&](Arguments& items) -> Projection { return read_projection(kernels, items); }),
          make_digit_plan(kernels, plan)};
}

// A dict of fields, read by name.
class Fields {
 public:
  Fields(const Kernels& kernels, PyObject* dict) : kernels_(kernels), dict_(dict) {}

  const Kernels& kernels() const { return kernels_; }

  // Calls read(arguments) with the field as the one argument.
  template <class Read>
  auto with(const char* name, Read read) const {
    PyObject* field = PyDict_GetItemString(dict_, name);
    if (!field) throw std::invalid_argument(std::string("a plan lacks the field ") + name);
    Arguments one(&field, 1);
    return read(one);
  }

  template <class T = int64_t>
  T number(const char* name) const {
    return with(name, [](Arguments& a) { return a.skip_none() ? T{} : a.number<T>(); });
  }
  bool flag(const char* name) const { return number<bool>(name); }
  float real(const char* name) const { return with(name, std::mem_fn(&Arguments::real)); }
  std::string text(const char* name) const { return with(name, std::mem_fn(&Arguments::text)); }
  Values values(const char* name) const { return with(name, std::mem_fn(&Arguments::values)); }
  Projection projection(const char* name) const {
    return with(name, [&](Arguments& a) { return read_projection(kernels_, a); });
  }
  Ref ref(const char* name) const { return with(name, read_ref); }

  // Calls read(arguments) until the field's tuple is used up.
  template <class Read>
  auto list(const char* name, Read read) const {
    return with(name, [&](Arguments& a) { return a.list(read); });
  }

  // The same for a tuple of dicts.
  template <class Read>
  auto each(const char* name, Read read) const {
    return list(name, [&](Arguments& items) { return read(Fields(kernels_, items.next())); });
  }

  std::vector<Projection> projections(const char* name) const {
    return list(name, [&](Arguments& items) { return read_projection(kernels_, items); });
  }

  static Ref read_ref(Arguments& a) {
    if (a.skip_none()) return {};
    Arguments f(a.next());
    return {f.number(), f.number(), f.number(), f.number()};
  }

 private:
  const Kernels& kernels_;
  PyObject* dict_;
};

RowOp read_row_op(const Fields& f) {
  const std::string op = f.text("op");
  const Ref out = f.ref("out");
  if (op == "embedding") return EmbeddingOp{f.ref("ids"), out, f.projection("table"), f.real("scale")};
  if (op == "rope_table") {
    return RopeTableOp{f.ref("positions"), out, f.values("frequencies"), f.with("axes", numbers), f.real("scale")};
  }
  if (op == "route") {
    return RouteOp{f.ref("logits"),           out,
                   f.ref("second_out"),       f.text("score") == "softmax",
                   f.flag("renormalizes"),    f.real("epsilon"),
                   f.real("scale"),           f.values("bias"),
                   f.values("expert_scales"), f.number("groups"),
                   f.number("top_groups")};
  }
  if (op == "batch_norm") {
    return BatchNormOp{
        out,
        f.ref("second_out"),
        {f.values("weight"), f.values("bias"), f.values("mean"), f.values("variance"), f.real("epsilon")}};
  }
  const Ref x = f.ref("x");
  if (op == "norm") {
    const Norm norm = {f.number("size"),        f.values("weight"), f.values("bias"),  f.real("epsilon"),
                       f.real("weight_offset"), f.real("scale"),    f.flag("centered")};
    return NormOp{x, out, norm, f.number("weight_size") == norm.size};
  }
  if (op == "add") return AddOp{x, f.ref("y"), out, f.real("scale")};
  if (op == "mul") return MulOp{x, f.ref("y"), out};
  if (op == "dot") return DotOp{x, f.ref("y"), out};
  if (op == "affine") {
    return AffineOp{x, out, f.real("scale"), f.values("weight"), f.number("weight_size"), f.values("bias")};
  }
  if (op == "activation") return ActivationOp{x, f.ref("up"), out, f.number<Activation>("function")};
  if (op == "clamp") return ClampOp{x, out, f.real("low"), f.real("high")};
  if (op == "take") {
    const auto columns = [](Arguments& a) { return TakeOp::Columns{a.number(), a.number(), a.number(), a.number()}; };
    return TakeOp{x, f.ref("y"), out, f.list("columns", columns)};
  }
  if (op == "keep_rows")
    return GatherRowsOp{x, {}, out, f.number("x_rows"), f.number("out_rows"), f.number("out_bytes"), true};
  if (op == "gather_rows") {
    const int64_t bytes = x.width * sizeof(float);
    return GatherRowsOp{x, f.ref("index"), out, f.number("x_rows"), f.number("out_rows"), bytes, f.flag("from_end")};
  }
  if (op == "concat_rows") {
    return ConcatRowsOp{x, f.ref("y"), out, f.number("x_rows"), f.number("y_rows"), f.number("out_rows")};
  }
  if (op == "rope") return RopeOp{x, f.ref("table"), out, f.number("head_dim")};
  throw std::invalid_argument("the CPU has no kernel for the op " + op);
}

decltype(Stage::work) read_work(const Fields& f) {
  const std::string op = f.text("op");
  if (op == "rows") return RowStage{};
  if (op == "linear") {
    return MatmulStage{f.each("inputs", [](const Fields& input) {
      return MatmulStage::Input{input.ref("x"), input.projections("projections"), input.list("outs", Fields::read_ref)};
    })};
  }
  const Ref out = f.ref("out");
  if (op == "image") return read_image_stage(f.kernels(), f);
  if (op == "mean") return StatisticsStage{f.ref("x"), out, out, f.number("images"), f.number("pixels"), 0, {}, {}, 0};
  if (op == "group_norm") {
    return StatisticsStage{f.ref("x"),          out,
                           f.ref("second_out"), f.number("images"),
                           f.number("pixels"),  f.number("groups"),
                           f.values("weight"),  f.values("bias"),
                           f.real("epsilon")};
  }
  if (op == "moe") {
    const Gate gate = {f.number<Activation>("function"), f.number<Gating>("gating"), f.real("limit")};
    return MoeStage{f.ref("x"), f.ref("ids"), f.ref("weights"), out, f.projection("up"), f.projection("down"), gate};
  }
  if (op == "attention") {
    return AttentionStage{f.ref("q"),
                          f.ref("k"),
                          f.ref("v"),
                          f.ref("ahead"),
                          f.ref("key_mask"),
                          out,
                          f.number("out_rows"),
                          f.number("context_rows"),
                          f.number("heads"),
                          f.number("kv_heads"),
                          f.number("key_dim"),
                          f.number("value_dim"),
                          f.real("scale"),
                          f.flag("causal"),
                          f.number("window"),
                          f.number("state"),
                          f.number("table"),
                          f.number<DType>("page_type"),
                          f.values("sinks"),
                          f.values("bias"),
                          f.with("buckets", numbers),
                          f.ref("blocks"),
                          f.number("block_size")};
  }
  if (op == "select_blocks") {
    return SelectBlocksStage{f.ref("q"), f.ref("k"), out, f.number("block_size"), f.number("state"), f.number("table")};
  }
  if (op == "causal_conv1d") {
    return CausalConvStage{f.ref("x"),
                           out,
                           f.values("weight"),
                           f.values("bias"),
                           f.number("weight_size") / out.width,
                           f.number("dilation"),
                           f.number<Activation>("function"),
                           f.number("state"),
                           f.number("length")};
  }
  if (op == "recurrence") {
    return RecurrenceStage{f.ref("q"), f.ref("k"),           f.ref("v"),        f.ref("dt"),         f.ref("beta"),
                           out,        f.values("log_rate"), f.number("state"), f.number("key_dim"), f.flag("delta")};
  }
  throw std::invalid_argument("the CPU has no kernel for the op " + op);
}

Stage read_stage(const Fields& f) {
  return {{f.each("prologue", read_row_op), f.number("rows"), f.number("scratch_bytes"), f.real("nanoseconds")},
          read_work(f)};
}

struct LoadedPlan {
  const Kernels& kernels;
  ExecutionPlan plan;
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

PyObject* py_load_plan(Arguments& a) {
  const Kernels& kernels = a.kernels();
  const Fields f(kernels, a.next());
  const auto buffer = [](Arguments& items) { return BufferShape{items.number(), items.number()}; };
  return owning_capsule(
      LoadedPlan{kernels, {f.each("stages", read_stage), f.list("buffers", buffer), f.real("weights")}}, "plan");
}

PyObject* py_run_plan(Arguments& a) {
  const auto& loaded = a.capsule<LoadedPlan>("plan");
  const auto table = [](Arguments& all) { return all.list([](Arguments& items) { return items.number<int32_t>(); }); };
  const auto state = [](Arguments& items) {
    return StateMemory{reinterpret_cast<uint8_t*>(items.number()), items.number<DType>(), items.number()};
  };
  Step step = {loaded.kernels, a.list([](Arguments& items) { return Rows(numbers(items)); }),
               numbers(a),     a.list([&](Arguments& items) { return items.list(table); }),
               numbers(a),     numbers(a),
               a.list(state),  a.list([](Arguments& items) { return items.memory<uint8_t>(); }),
               SignalPoller()};
  return without_gil([&] { run_plan(loaded.plan, step); });
}

}  // namespace qruntime
