// Tries a matrix unit before it is trusted: a virtual machine may report one that it does not pass on faithfully.
#pragma once

#include "kernels.h"

namespace qruntime {

// Whether the matrix unit of `tried` gives the very bits of `trusted` on a few strips. It runs on the calling thread.
bool multiplies_alike(const Kernels& tried, const Kernels& trusted);

}  // namespace qruntime
