// Chooses the arithmetic for a pair of formats.
#pragma once

#include "kernels.h"

namespace qruntime {

// `longest_run` is a further limit on `Plan::run`.
Plan make_plan(const Kernels& kernels, const Encoding& weight, const InputFormat& input, int64_t longest_run = 1024);

// Lays out a prepared row for the weight's columns, in whole units of bytes.
void size_rows(Plan& plan, int64_t unit);

}  // namespace qruntime
