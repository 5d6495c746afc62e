// The bindings of the executor.
#pragma once

#include "python/arguments.h"

namespace qruntime {

PyObject* py_load_plan(Arguments& arguments);
PyObject* py_run_plan(Arguments& arguments);

}  // namespace qruntime
