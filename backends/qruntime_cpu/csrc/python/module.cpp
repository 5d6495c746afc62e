// qruntime_cpu._native. It uses only Python's limited API and reads tensors through data_ptr(), so one build serves
// every Python from 3.11 and every torch. It trusts its arguments: only this package calls it.
#include "python/arguments.h"
#include "python/images.h"
#include "python/program.h"

#include "bit_planes.h"
#include "conv.h"
#include "layout.h"
#include "moe.h"
#include "openmp.h"
#include "pages.h"
#include "quant_gmm.h"
#include "quantize.h"
#include "search.h"
#include "threads.h"

namespace qruntime {
namespace {

// Becomes a pointer to whichever function it initializes.
struct Address {
  int64_t number;

  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(number);
  }
};

PyObject* py_use_threads(Arguments& a) {
  const int limit = a.number<int>();
  use_thread_pool({Address{a.number()}, Address{a.number()}}, limit);
  return Py_NewRef(Py_None);
}

PyObject* py_use_openmp(Arguments& a) {
  const int limit = a.number<int>();
  use_thread_pool(pool_of({Address{a.number()}, Address{a.number()}, Address{a.number()}, Address{a.number()}}), limit);
  return Py_NewRef(Py_None);
}

PyObject* py_record_jobs(Arguments& a) {
  const std::vector<JobRecord> jobs = record_jobs(a.number<bool>());
  PyObject* list = PyList_New(jobs.size());
  for (size_t i = 0; list && i < jobs.size(); ++i) {
    const auto& [threads, tasks, estimate, nanoseconds] = jobs[i];
    PyList_SetItem(list, i, Py_BuildValue("iLdd", threads, static_cast<long long>(tasks), estimate, nanoseconds));
  }
  return list;
}

PyObject* py_choose_kernels(Arguments& a) {
  const Kernels& kernels = choose_kernels(a.text());
  return Py_BuildValue("sN", kernels.name, PyCapsule_New(const_cast<Kernels*>(&kernels), "kernels", nullptr));
}

PyObject* py_multiplies_bf16(Arguments& a) { return PyBool_FromLong(multiplies_bf16(a.kernels())); }

// glibc maps allocations of this size anew each time, so every page of them has yet to be faulted in.
constexpr int64_t kAlwaysFreshBytes = 32 << 20;

struct BoundMatmul {
  const Kernels& kernels;
  Plan plan;
  DType bias_type, out_type;
  bool counts;
  std::optional<Plan> in_digits = make_digit_plan(kernels, plan);
};

PyObject* py_plan_matmul(Arguments& a) {
  const Kernels& kernels = a.kernels();
  return owning_capsule(BoundMatmul{kernels, a.plan(kernels), a.number<DType>(), a.number<DType>(), a.number<bool>()},
                        "matmul");
}

PyObject* py_matmul(Arguments& a) {
  const auto& bound = a.capsule<BoundMatmul>("matmul");
  const int64_t rows = a.number();
  const void* x = a.memory();
  const Weight weight = a.parts(bound.plan.weight);
  const Values bias = {a.memory<uint8_t>(), bound.bias_type};
  const float* input_scales = a.memory<float>();
  const int64_t* list = a.memory<int64_t>();
  void* out = a.memory();
  const int64_t out_bytes = rows * bound.plan.weight.rows * size_of(bound.out_type);
  return without_gil([&] {
    if (out_bytes >= kAlwaysFreshBytes) prefer_huge_pages(out, out_bytes);
    const auto groups = read_group_list(list ? list : &rows, bound.plan.weight.matrices, bound.counts, rows);
    grouped_gemm(bound.kernels, plan_for(most_rows_in(groups), bound.plan, bound.in_digits), weight, x, rows,
                 input_scales, groups, {out, bound.out_type, bound.plan.weight.rows, bias});
  });
}

struct BoundMoe {
  const Kernels& kernels;
  Plan gate_up, down;
  Activation activation;
  DType bias_type, out_type;
  std::optional<Plan> in_digits[2] = {make_digit_plan(kernels, gate_up), make_digit_plan(kernels, down)};
};

PyObject* py_plan_moe(Arguments& a) {
  const Kernels& kernels = a.kernels();
  return owning_capsule(
      BoundMoe{kernels, a.plan(kernels), a.plan(kernels), a.number<Activation>(), a.number<DType>(), a.number<DType>()},
      "moe");
}

PyObject* py_moe(Arguments& a) {
  const auto& bound = a.capsule<BoundMoe>("moe");
  const auto stack = [&](const Plan& plan, const std::optional<Plan>& in_digits) {
    const Weight w = a.parts(plan.weight);
    Projection projection = {
        plan, w.data, w.scale, w.offset, w.global_scale, w.super_scale, {a.memory<uint8_t>(), bound.bias_type}};
    projection.in_digits = in_digits;
    return projection;
  };
  const Projection gate_up = stack(bound.gate_up, bound.in_digits[0]), down = stack(bound.down, bound.in_digits[1]);
  const MoeCall call = {a.memory(),        a.number(), a.number(),    a.memory<int64_t>(),
                        a.memory<float>(), a.memory(), bound.out_type};
  return without_gil([&] { moe(bound.kernels, gate_up, {bound.activation, Gating::kHalves, 0}, down, call); });
}

struct BoundConv {
  const Kernels& kernels;
  ConvPlan plan;
};

PyObject* py_plan_conv(Arguments& a) {
  const Kernels& kernels = a.kernels();
  return owning_capsule(BoundConv{kernels, read_conv_plan(kernels, a)}, "conv");
}

PyObject* py_conv(Arguments& a) {
  const auto& bound = a.capsule<BoundConv>("conv");
  const ConvCall call = {a.number(),
                         {a.number(), a.number(), a.number()},
                         {a.number(), a.number(), a.number()},
                         a.memory(),
                         a.number<bool>(),
                         a.parts(bound.plan.weight.weight),
                         a.values(),
                         {a.values(), a.values(), a.values(), a.values(), a.real()},
                         a.memory(),
                         a.number<Activation>(),
                         a.memory(),
                         a.number<bool>(),
                         {a.memory<float>(), a.memory<float>()}};
  return without_gil(
      [&] { with_team(threads_for_conv(bound.plan, call), [&] { conv(bound.kernels, bound.plan, call); }); });
}

PyObject* py_quant_gmm(Arguments& a) {
  const Kernels& kernels = a.kernels();
  const GmmCall call = {a.memory<int8_t>(), a.memory<int8_t>(),  a.number(),
                        a.number(),         a.number(),          a.memory<float>(),
                        a.memory<float>(),  a.memory<int32_t>(), a.number<Activation>(),
                        a.memory(),         a.number<DType>()};
  const int64_t* list = a.memory<int64_t>();
  const int64_t matrices = a.number();
  const bool counts = a.number<bool>();
  return without_gil([&] { quant_gmm(kernels, call, read_group_list(list, matrices, counts, call.rows)); });
}

PyObject* py_quantize(Arguments& a) {
  const Kernels& kernels = a.kernels();
  const void* x = a.memory();
  const DType type = a.number<DType>();
  const Encoding encoding = a.encoding();
  const WritableWeight to = a.parts<uint8_t>(encoding);
  const bool static_scale = a.number<bool>();
  prefer_huge_pages(to.data, encoding.matrices * encoding.matrix_bytes());
  return without_gil([&] { quantize(kernels, x, type, to, static_scale); });
}

PyObject* py_search_ranges(Arguments& a) {
  const Kernels& kernels = a.kernels();
  const void* x = a.memory();
  const DType type = a.number<DType>();
  const Encoding encoding = a.encoding();
  const WritableWeight to = a.parts<uint8_t>(encoding);
  const float *importance = a.memory<float>(), *moves = a.memory<float>();
  const std::vector<int64_t> sizes = a.list([](Arguments& items) { return items.number(); });
  const Search search = {&encoding, importance, moves, sizes.data(), int64_t(sizes.size()), a.memory<float>()};
  return without_gil([&] { search_ranges(kernels, search, x, type, to); });
}

PyObject* py_dequantize(Arguments& a) {
  const Kernels& kernels = a.kernels();
  const Encoding encoding = a.encoding();
  const Weight weight = a.parts(encoding);
  const int64_t matrix = a.number(), first = a.number(), count = a.number();
  void* out = a.memory();
  const DType type = a.number<DType>();
  return without_gil([&] { dequantize(kernels, weight, {matrix, first, count}, out, type); });
}

PyObject* py_read_bit_planes(Arguments& a) {
  const BitPlanes layout = {a.number(), a.number(), a.list([](Arguments& planes) {
                              Arguments f(planes.next());
                              return BitPlane{f.number(), f.number(), f.number()};
                            })};
  const uint8_t* blocks = a.memory<uint8_t>();
  const int64_t block_count = a.number();
  const int width = a.number<int>();
  uint8_t* stream = a.memory<uint8_t>();
  return without_gil([&] { read_bit_planes(layout, blocks, block_count, width, stream); });
}

PyObject* py_change_layout(Arguments& a) {
  const Encoding source = a.encoding();
  Encoding target = source;
  target.in_panels = !source.in_panels;
  const Weight from = a.parts(source);
  const WritableWeight to = a.parts<uint8_t>(target);
  prefer_huge_pages(to.data, target.matrices * target.matrix_bytes());
  return without_gil([&] { change_layout(from, to); });
}

template <PyObject* (*Function)(Arguments&)>
PyObject* call(PyObject*, PyObject* const* items, Py_ssize_t count) {
  try {
    Arguments arguments(items, count);
    return Function(arguments);
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::exception&) {
    PyErr_NoMemory();  // The standard library throws nothing else here.
  }
  return nullptr;
}

#define METHOD(name) \
  {#name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call<py_##name>)), METH_FASTCALL, nullptr}

PyMethodDef methods[] = {
    METHOD(use_threads),
    METHOD(use_openmp),
    METHOD(record_jobs),
    METHOD(choose_kernels),
    METHOD(multiplies_bf16),
    METHOD(plan_matmul),
    METHOD(matmul),
    METHOD(plan_moe),
    METHOD(moe),
    METHOD(load_plan),
    METHOD(run_plan),
    METHOD(plan_conv),
    METHOD(conv),
    METHOD(quant_gmm),
    METHOD(quantize),
    METHOD(search_ranges),
    METHOD(dequantize),
    METHOD(read_bit_planes),
    METHOD(change_layout),
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace qruntime

PyMODINIT_FUNC PyInit__native() {
  qruntime::data_ptr_name = PyUnicode_InternFromString("data_ptr");
  return qruntime::data_ptr_name ? PyModule_Create(&qruntime::definition) : nullptr;
}
