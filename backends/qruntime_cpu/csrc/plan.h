// Chooses the arithmetic for a pair of formats.
#pragma once

#include <optional>

#include "kernels.h"

namespace qruntime {

bool multiplies_bf16(const Kernels& kernels);

// `longest_run` is a further limit on `Plan::run`.
Plan make_plan(const Kernels& kernels, const Encoding& weight, const InputFormat& input, int64_t longest_run = 1024);

// For float x, if the integer kernels are the faster way: for few rows, they unpack four weights in the time of one.
std::optional<Plan> make_digit_plan(const Kernels& kernels, const Plan& in_float);

inline const Plan& plan_for(int64_t rows, const Plan& usual, const std::optional<Plan>& in_digits) {
  return in_digits && rows <= in_digits->digit_rows ? *in_digits : usual;
}

// Lays out a prepared row for the weight's columns, in whole units of bytes.
void size_rows(Plan& plan, int64_t unit);

}  // namespace qruntime
