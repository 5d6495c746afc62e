// Between Python's objects and C++, through the limited API alone.
#pragma once

#include <Python.h>

#include <array>
#include <map>
#include <memory>
#include <stdexcept>

#include "plan.h"

namespace qruntime {

struct PythonError {};  // The exception has been set already.

template <class T>
T* checked(T* result) {
  if (!result) throw PythonError();
  return result;
}

inline PyObject* data_ptr_name;

// Reads a call's arguments, or the items of a tuple, in order.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : items_(items), count_(count) {}
  explicit Arguments(PyObject* tuple) : tuple_(tuple), count_(PyTuple_Size(tuple)) {}

  bool has_more() const { return index_ < count_; }

  PyObject* next() {
    if (!has_more()) throw std::invalid_argument("too few arguments");
    return items_ ? items_[index_++] : PyTuple_GetItem(tuple_, index_++);
  }

  template <class T = int64_t>
  T number() {
    const long long value = PyLong_AsLongLong(next());
    if (value == -1 && PyErr_Occurred()) throw PythonError();
    return static_cast<T>(value);
  }

  float real() {
    const double value = PyFloat_AsDouble(next());
    if (value == -1 && PyErr_Occurred()) throw PythonError();
    return value;
  }

  // Says whether the next item is None, and passes over it if so.
  bool skip_none() { return next() == Py_None || (--index_, false); }

  // Calls read(items) until the next tuple is used up.
  template <class Read>
  auto list(Read read) {
    std::vector<decltype(read(*this))> all;
    for (Arguments items(next()); items.has_more();) all.push_back(read(items));
    return all;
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
    return {&e,
            parts.memory<Byte>(),
            parts.memory<Byte>(),
            e.offset != DType::kNone ? parts.memory<Byte>() : nullptr,
            e.has_global_scale ? parts.memory<Byte>() : nullptr,
            e.has_sub_scales() ? parts.memory<Byte>() : nullptr};
  }

  // A tuple of a tensor and its type, or None.
  Values values() {
    if (skip_none()) return {};
    Arguments f(next());
    return {f.memory<uint8_t>(), f.number<DType>()};
  }

  // Sixteen numbers, or None. Plans point to their tables, so each is kept for good. The GIL guards them.
  const Table* table() {
    if (skip_none()) return nullptr;
    static auto& tables = *new std::map<std::array<float, 16>, Table>;
    std::array<float, 16> values;
    Arguments items(next());
    for (float& value : values) value = items.real();
    return &tables.try_emplace(values, values.data()).first->second;
  }

  // These two come as tuples of their fields.
  Encoding encoding() {
    Arguments f(next());
    return {{f.number<Kind>(), f.number<int>(), f.number<DType>(), f.table()},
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
            f.number<bool>(),
            f.number<bool>()};
  }

  InputFormat input_format() {
    Arguments f(next());
    return {f.number<DType>(), f.number<DType>(), f.number(), f.number<bool>(), f.number(), f.number<bool>()};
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

}  // namespace qruntime
