#include "plan.h"

#include "processor.h"

namespace qruntime {
namespace {

constexpr int64_t kShortestRun = 16;

// The greatest power of two, up to `limit`, at whose multiples alone the groups change.
int64_t aligned_run(int64_t group, int64_t columns, int64_t limit) {
  return group >= columns ? limit : std::min(limit, group & -group);
}

// Sets everything about integer arithmetic, or leaves the plan in float where the formats do not allow it.
void choose_integer_arithmetic(const Kernels& kernels, int64_t longest_run, Plan& plan) {
  const Encoding& weight = plan.weight;
  const Element element = weight.element;
  const int bits = element.integer_bits();
  if (plan.input.code != DType::kInt8 || !bits) return;

  Arithmetic arithmetic = Arithmetic::kDot;
  if (!kernels.has_dot && bits == 8) arithmetic = Arithmetic::kWide;
  if (!kernels.has_dot && bits <= 5) arithmetic = Arithmetic::kShort;
  const int half_range = element.table ? element.table->excess : 1 << (bits - 1);

  int64_t run = std::min(longest_run, kernels.chunk_words * word_columns(arithmetic));
  if (arithmetic == Arithmetic::kShort) {
    // Each of the two int16 sums takes half of a run's products. Only codes from outside can be -128.
    const int largest_input = plan.input.source == DType::kInt8 ? 128 : 127;
    while (run / 2 * half_range * largest_input > INT16_MAX) run /= 2;
  }
  // The panels of a strip take turns at each run, and memory is faster when it serves several streams at once.
  if (arithmetic == Arithmetic::kWide && weight.in_panels) run = std::min<int64_t>(run, 128);
  run = aligned_run(weight.group, weight.columns, aligned_run(plan.input.group, weight.columns, run));
  if (run < kShortestRun) return;

  plan.arithmetic = arithmetic;
  plan.run = run;
  plan.on_matrix_unit = kernels.matrix_run && run >= kernels.matrix_run;
  plan.center = element.table || element.code == DType::kInt8 ? weight.stored_zero() : half_range;
  plan.excess = bits < 8 || (kernels.unsigned_dot && (kernels.has_dot || weight.in_panels)) ? half_range : 0;
  // Offsets are multiplied by each run's sum anyway, so they may as well do the centring.
  if (kernels.has_dot && weight.in_panels && element.kind == Kind::kUInt && bits < 8) plan.center = plan.excess = 0;
}

// Staging costs a pass over the weights, which pays once enough rows share it. These crossings were measured with
// AVX2. That of VNNI, whose direct kernel for 8-bit weights runs at half its rate, comes from counting instructions.
int64_t direct_rows(const Kernels& kernels, const Plan& plan) {
  const Encoding& weight = plan.weight;
  // The direct kernel adds up the lanes of each output, which takes longer than a LoRA factor's few columns do.
  constexpr int64_t kNarrowColumns = 64;
  if (weight.transposed || (weight.element.code == DType::kFloat32 && weight.columns <= kNarrowColumns)) return 0;
  if (plan.arithmetic == Arithmetic::kFloat) {
    const int64_t unit = weight.in_panels ? kBlockColumns / 2 : kBlockColumns;
    if (aligned_run(weight.group, weight.columns, unit) < unit) return 0;
    return weight.in_panels ? 4 : weight.element.kind == Kind::kFloat ? 9 : 24;
  }
  if (plan.run < kBlockColumns) return weight.in_panels ? 3 : 0;
  if (weight.in_panels && plan.on_matrix_unit) return kFewestMatrixRows - 1;
  return weight.in_panels ? 12 : kernels.has_dot && kernels.unsigned_dot ? 4 : 33;
}

}  // namespace

bool multiplies_bf16(const Kernels& kernels) {
  static const bool processor_can = detect_features().avx512bf16;
  return kernels.has_bf16_tile && processor_can;
}

Plan make_plan(const Kernels& kernels, const Encoding& weight, const InputFormat& input, int64_t longest_run) {
  Plan plan = {weight, input, Arithmetic::kFloat, 0, 0, 0, 0, 0, 0};
  choose_integer_arithmetic(kernels, longest_run, plan);
  plan.direct_rows = direct_rows(kernels, plan);
  if (input.may_use_bf16 && input.code == DType::kNone && multiplies_bf16(kernels))
    plan.bf16_offset = round_up(weight.columns, kBlockColumns) * sizeof(float);
  size_rows(plan, kLineBytes);
  return plan;
}

std::optional<Plan> make_digit_plan(const Kernels& kernels, const Plan& in_float) {
  constexpr int64_t kFewestColumns = 256, kLongestRun = 256;
  const Encoding& e = in_float.weight;
  if (in_float.input.code != DType::kNone || !e.in_panels || e.columns < kFewestColumns) return {};
  Plan plan = make_plan(kernels, e, {DType::kInt8, DType::kInt8, e.columns, false}, kLongestRun);
  if (plan.run < kBlockColumns || plan.arithmetic == Arithmetic::kWide) return {};
  plan.input = in_float.input;
  plan.digit_rows = !kernels.has_dot ? 1 : plan.run >= 128 ? 16 : 2;  // Measured on Zen 4.
  // On AMX, four products of bytes take less time than one of floats.
  if (plan.on_matrix_unit && kernels.unsigned_dot && plan.run >= 64) plan.digit_rows = INT64_MAX;
  plan.row_bytes *= kDigits;
  return plan;
}

void size_rows(Plan& plan, int64_t unit) {
  const int64_t depth = round_up(plan.weight.columns, kBlockColumns);
  const int64_t runs = plan.run ? ceil_div(depth, plan.run) : 0;
  plan.runs_offset = depth * 4 / word_columns(plan.arithmetic) + plan.bf16_offset / 2;
  // An odd number of units spreads the rows of a tile over all the sets of a cache.
  plan.row_bytes = (ceil_div(plan.runs_offset + runs * sizeof(Run), unit) | 1) * unit;
}

}  // namespace qruntime
