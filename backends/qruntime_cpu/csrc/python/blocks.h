// The extension's two functions for a transformer's blocks.
#pragma once

#include "python/arguments.h"

namespace qruntime {

PyObject* py_plan_blocks(Arguments& a);
PyObject* py_blocks(Arguments& a);

}  // namespace qruntime
