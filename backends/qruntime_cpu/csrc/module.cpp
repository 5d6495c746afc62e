// qruntime_cpu._native. It uses only Python's limited API and reads tensors through data_ptr(), so one build serves
// every Python from 3.11 and every torch. It trusts its arguments: only this package calls it.
#include <Python.h>

#include <stdexcept>

#include "layout.h"
#include "moe.h"
#include "pages.h"
#include "plan.h"
#include "quant_gmm.h"
#include "quantize.h"
#include "threads.h"

namespace qruntime {
namespace {

struct PythonError {};  // The exception has been set already.

template <class T>
T* checked(T* result) {
  if (!result) throw PythonError();
  return result;
}

PyObject* data_ptr_name;

// Reads a call's arguments, or the items of a tuple, in order.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : items_(items), count_(count) {}
  explicit Arguments(PyObject* tuple) : tuple_(tuple), count_(PyTuple_Size(tuple)) {}

  PyObject* next() {
    if (index_ >= count_) throw std::invalid_argument("too few arguments");
    return items_ ? items_[index_++] : PyTuple_GetItem(tuple_, index_++);
  }

  template <class T = int64_t>
  T number() {
    const long long value = PyLong_AsLongLong(next());
    if (value == -1 && PyErr_Occurred()) throw PythonError();
    return static_cast<T>(value);
  }

  std::string text() { return checked(PyUnicode_AsUTF8AndSize(next(), nullptr)); }

  // A tensor's memory, or null for None.
  template <class T = void>
  T* memory() {
    PyObject* tensor = next();
    if (tensor == Py_None) return nullptr;
    PyObject* address = checked(PyObject_CallMethodObjArgs(tensor, data_ptr_name, nullptr));
    void* pointer = PyLong_AsVoidPtr(address);
    Py_DECREF(address);
    if (!pointer) throw std::invalid_argument("a tensor has no memory: its storage was freed, or is not real");
    return static_cast<T*>(pointer);
  }

  template <class Byte = const uint8_t>
  Parts<Byte> parts(const Encoding& e) {
    Arguments parts(next());
    return {&e, parts.memory<Byte>(), parts.memory<Byte>(), e.offset != DType::kNone ? parts.memory<Byte>() : nullptr,
            e.element.kind == Kind::kNVFP4 ? parts.memory<Byte>() : nullptr};
  }

  // These two come as tuples of their fields.
  Encoding encoding() {
    Arguments f(next());
    return {{f.number<Kind>(), f.number<int>(), f.number<DType>()},
            f.number<DType>(),
            f.number<DType>(),
            f.number(),
            f.number(),
            f.number(),
            f.number(),
            f.number(),
            f.number(),
            f.number<Sharing>(),
            f.number<bool>(),
            f.number<bool>()};
  }

  InputFormat input_format() {
    Arguments f(next());
    return {f.number<DType>(), f.number<DType>(), f.number(), f.number<bool>()};
  }

  Plan plan(const Kernels& kernels) {
    const Encoding weight = encoding();
    return make_plan(kernels, weight, input_format());
  }

  template <class T>
  const T& capsule(const char* name) {
    return *static_cast<const T*>(checked(PyCapsule_GetPointer(next(), name)));
  }

  const Kernels& kernels() { return capsule<Kernels>("kernels"); }

 private:
  PyObject* const* items_ = nullptr;
  PyObject* tuple_ = nullptr;
  Py_ssize_t count_, index_ = 0;
};

template <class T>
PyObject* owning_capsule(const T& value, const char* name) {
  return PyCapsule_New(new T(value), name, [](PyObject* capsule) {
    delete static_cast<T*>(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
  });
}

template <class Function>
PyObject* without_gil(Function function) {
  {
    const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> restore(PyEval_SaveThread(), PyEval_RestoreThread);
    function();
  }
  return Py_NewRef(Py_None);
}

PyObject* py_use_threads(Arguments& a) {
  use_thread_pool({reinterpret_cast<decltype(ThreadPool::parallel_for)>(a.number()),
                   reinterpret_cast<decltype(ThreadPool::count_threads)>(a.number())});
  return Py_NewRef(Py_None);
}

PyObject* py_choose_kernels(Arguments& a) {
  const Kernels& kernels = choose_kernels(a.text());
  return Py_BuildValue("sN", kernels.name, PyCapsule_New(const_cast<Kernels*>(&kernels), "kernels", nullptr));
}

// glibc maps allocations of this size anew each time, so every page of them has yet to be faulted in.
constexpr int64_t kAlwaysFreshBytes = 32 << 20;

struct BoundProduct {
  const Kernels& kernels;
  Plan plan;
  DType bias_type, out_type;
  bool counts;
};

PyObject* py_plan_product(Arguments& a) {
  const Kernels& kernels = a.kernels();
  return owning_capsule(BoundProduct{kernels, a.plan(kernels), a.number<DType>(), a.number<DType>(), a.number<bool>()},
                        "product");
}

PyObject* py_product(Arguments& a) {
  const auto& bound = a.capsule<BoundProduct>("product");
  const int64_t rows = a.number();
  const void* x = a.memory();
  const Weight weight = a.parts(bound.plan.weight);
  const void* bias = a.memory();
  const float* input_scales = a.memory<float>();
  const int64_t* list = a.memory<int64_t>();
  void* out = a.memory();
  const int64_t out_bytes = rows * bound.plan.weight.rows * size_of(bound.out_type);
  return without_gil([&] {
    if (out_bytes >= kAlwaysFreshBytes) prefer_huge_pages(out, out_bytes);
    grouped_gemm(bound.kernels, bound.plan, weight, x, rows, input_scales,
                 read_group_list(list ? list : &rows, bound.plan.weight.matrices, bound.counts, rows),
                 {out, bound.out_type, bias, bound.bias_type});
  });
}

struct BoundMoe {
  const Kernels& kernels;
  MoePlan plan;
};

PyObject* py_plan_moe(Arguments& a) {
  const Kernels& kernels = a.kernels();
  const MoePlan plan = {a.plan(kernels), a.plan(kernels), a.number<Activation>(), a.number<DType>(), a.number<DType>()};
  return owning_capsule(BoundMoe{kernels, plan}, "moe");
}

PyObject* py_moe(Arguments& a) {
  const auto& bound = a.capsule<BoundMoe>("moe");
  const MoeCall call = {a.memory(),
                        a.number(),
                        a.number(),
                        a.parts(bound.plan.gate_up.weight),
                        a.parts(bound.plan.down.weight),
                        a.memory<int64_t>(),
                        a.memory<float>(),
                        a.memory(),
                        a.memory(),
                        a.memory()};
  return without_gil([&] { moe(bound.kernels, bound.plan, call); });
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

PyObject* py_dequantize(Arguments& a) {
  const Kernels& kernels = a.kernels();
  const Encoding encoding = a.encoding();
  const Weight weight = a.parts(encoding);
  const int64_t matrix = a.number(), first = a.number(), count = a.number();
  void* out = a.memory();
  const DType type = a.number<DType>();
  return without_gil([&] { dequantize(kernels, weight, {matrix, first, count}, out, type); });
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
  } catch (const std::exception&) {
    PyErr_NoMemory();  // The standard library throws nothing else here.
  }
  return nullptr;
}

#define METHOD(name) \
  {#name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call<py_##name>)), METH_FASTCALL, nullptr}

PyMethodDef methods[] = {
    METHOD(use_threads),
    METHOD(choose_kernels),
    METHOD(plan_product),
    METHOD(product),
    METHOD(plan_moe),
    METHOD(moe),
    METHOD(quant_gmm),
    METHOD(quantize),
    METHOD(dequantize),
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
