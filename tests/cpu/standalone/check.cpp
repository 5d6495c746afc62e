// Checks every instruction set in this build on random ragged problems, with no Python and no torch.
// Usage: check [ROUNDS [CHECK]]
#include <cstdio>

#include "conv_check.h"
#include "executor_check.h"
#include "harness.h"
#include "image_check.h"
#include "matrix_check.h"
#include "moe.h"
#include "plan.h"
#include "quant_gmm.h"
#include "quantize.h"
#include "threads.h"

namespace qruntime::check {
namespace {

std::vector<RowGroup> random_groups(int64_t matrices, int64_t rows) {
  std::vector<int64_t> ends(matrices);
  for (int64_t& end : ends) end = matrices == 1 ? rows : draw(0, rows);
  std::sort(ends.begin(), ends.end());
  return read_group_list(ends.data(), matrices, false, rows);
}

// Each row's matrix, or -1.
std::vector<int64_t> owners_of(const std::vector<RowGroup>& groups, int64_t rows) {
  std::vector<int64_t> owners(rows, -1);
  for (const RowGroup& group : groups) std::fill_n(&owners[group.first], group.count, group.matrix);
  return owners;
}

InputFormat random_input(int64_t columns, bool may_be_static) {
  DType code = pick({DType::kNone, DType::kNone, DType::kInt8, DType::kInt8, DType::kInt8, any_float8_type()});
  if (for_matrix_unit && draw(0, 3)) code = DType::kInt8;
  const bool special = may_be_static && code != DType::kNone, one_scale = special && draw(0, 5) == 0;
  const int64_t group =
      one_scale ? columns : std::min(columns, pick<int64_t>({24, 16, 32, 64, 64, 128, columns, columns}));
  current_case += " input " + std::to_string(int(code)) + " group " + std::to_string(group);
  return {special && draw(0, 3) == 0 ? code : any_float_type(), code, group, one_scale};
}

void check_dequantize(const Kernels& kernels) {
  Tensor canonical = random_tensor(random_encoding(draw(1, 2), any_width(), any_depth()));
  Tensor packed = as_kernels_take_it(canonical);
  require(!packed.e.in_panels || in_other_layout(packed) == canonical, "unpacking changed some bits");
  const int64_t rows = packed.e.matrices * packed.e.rows, columns = packed.e.columns;
  const DType type = any_float_type();
  const auto values_of = [&](Tensor& t) {
    return output_of(rows * columns, type,
                     [&](void* out) { dequantize(kernels, t.weight(), {0, 0, rows}, out, type); });
  };
  const Bytes values = values_of(canonical);
  require(values == values_of(packed), "the two layouts give different values");
  for (int64_t i = 0; i < rows * columns; ++i) {
    const auto [exact, size] = canonical.value(i / columns, i % columns);
    require_close(item(values, type, i), exact, 3 * kRounding * size, type, i);
  }
}

// The Python tests hold the scalar kernels to the reference backend's bits, and this holds the others to theirs.
void check_quantize(const Kernels& kernels) {
  Encoding e = random_encoding(draw(1, 2), any_width(), any_depth());
  if (e.has_sub_scales()) e.scale = DType::kFloat16;
  const bool static_scale = e.element.table == any_table(0) ? size_of(e.scale) > 1 : draw(0, 3) == 0;
  if (e.offset != DType::kNone) e.offset = e.scale;
  e.row_global_scale = false;
  const DType type = any_float_type();
  const Bytes x = random_items(type, e.matrices * e.rows * e.columns);
  Tensor found = random_tensor(e), expected = found;
  quantize(kernels, x.data(), type, found.writable(), static_scale);
  quantize(choose_kernels("scalar"), x.data(), type, expected.writable(), static_scale);
  require(found == expected, "the result differs from the scalar kernels'");
}

void check_matmul(const Kernels& kernels) {
  const bool extreme = draw(0, 4) == 0, tall = draw(0, 30) == 0;
  const int64_t rows = tall              ? pick({kStripRows, 4 * kStripRows}) + draw(0, 20)
                       : for_matrix_unit ? draw(12, 50)
                                         : pick<int64_t>({1, draw(2, 4), draw(5, 14), draw(13, 30)});
  const int64_t width = tall ? draw(1, 70) : any_width(), depth = tall ? draw(1, 70) : any_depth(),
                matrices = pick({1, 1, 3});
  const Tensor canonical = random_tensor(random_encoding(matrices, width, depth), extreme);
  Tensor packed = as_kernels_take_it(canonical);
  InputFormat input = random_input(depth, true);
  input.may_use_bf16 = !extreme && draw(0, 1);
  current_case += " rows " + std::to_string(rows);

  const Bytes x = random_items(input.source, rows * depth, extreme && input.source <= DType::kBFloat16, extreme);
  const bool has_scales = input.source == input.code || (input.code != DType::kNone && draw(0, 3) == 0);
  std::vector<float> scales(!has_scales ? 0 : input.one_scale ? 1 : rows * ceil_div(depth, input.group));
  for (float& scale : scales) scale = draw(10, 50) / 1000.0f;
  const DType out_type = pick({DType::kFloat32, any_float_type()}), bias_type = any_float_type();
  Bytes bias = random_items(bias_type, draw(0, 1) * matrices * width);
  const std::vector<RowGroup> groups = random_groups(matrices, rows);
  const Plan usual = make_plan(kernels, packed.e, input);
  const std::optional<Plan> in_digits = make_digit_plan(kernels, usual);
  const Plan& plan = plan_for(most_rows_in(groups), usual, in_digits);
  const Bytes y = output_of(rows * width, out_type, [&](void* out) {
    grouped_gemm(kernels, plan, packed.weight(), x.data(), rows, data_or_null(scales), groups,
                 {out, out_type, width, {data_or_null(bias), bias_type}});
  });

  const std::vector<double> values = rounded_input(x, depth, input, scales);
  const std::vector<int64_t> owners = owners_of(groups, rows);
  std::vector<Tensor::Value> weights(matrices * width * depth);
  for (size_t i = 0; i < weights.size(); ++i) weights[i] = canonical.value(i / depth, i % depth);
  for (int64_t i = 0; i < rows * width; ++i) {
    double exact = 0, size = 0;
    if (const int64_t owner = owners[i / width]; owner >= 0) {
      const int64_t row = owner * width + i % width;
      exact = bias.empty() ? 0 : item(bias, bias_type, row), size = std::abs(exact);
      const double* a = &values[i / width * depth];
      const Tensor::Value* b = &weights[row * depth];
      for (int64_t k = 0; k < depth; ++k) exact += a[k] * b[k].exact, size += std::abs(a[k]) * b[k].size;
    }
    // One rounding for each addition, and at most eight on the way to each term.
    const double to_bf16 = plan.bf16_offset && rows >= kFewestBf16Rows ? 0x1p-7 : 0;  // Of both operands.
    require_close(item(y, out_type, i), exact, ((depth + 8) * kRounding + to_bf16) * size, out_type, i);
  }
}

// One token at a time, from steps that the other checks cover. The two agree exactly where all rows take one kernel.
void check_moe(const Kernels& kernels) {
  const int64_t experts = 4, top_k = 2, tokens = draw(0, 9) ? draw(1, 20) : 700;
  const int64_t hidden = tokens > 20 ? 9 : any_width(), inner = tokens > 20 ? 5 : any_width();
  Tensor gate_up = as_kernels_take_it(random_tensor(random_encoding(experts, 2 * inner, hidden)));
  Tensor down = as_kernels_take_it(random_tensor(random_encoding(experts, hidden, inner)));
  const InputFormat input = random_input(hidden, false);
  const InputFormat gated = {DType::kFloat32, input.code, std::min(input.group, inner), false};
  Plan first_plan = make_plan(kernels, gate_up.e, input), second_plan = make_plan(kernels, down.e, gated);
  first_plan.direct_rows = second_plan.direct_rows = 0;
  const Activation activation = static_cast<Activation>(draw(1, 5));
  const DType bias_type = any_float_type();
  const Bytes x = random_items(input.source, tokens * hidden);
  const Bytes first_bias = random_items(bias_type, experts * 2 * inner),
              second_bias = random_items(bias_type, experts * hidden);
  std::vector<int64_t> ids(tokens * top_k);
  std::vector<float> weights(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = draw(0, 1) ? 1 : draw(-1, experts), weights[i] = draw(1, 9) / 10.0f;
  const Bytes y = output_of(tokens * hidden, DType::kFloat32, [&](void* out) {
    moe(kernels, projection_of(first_plan, gate_up, {first_bias.data(), bias_type}), {activation, Gating::kHalves, 0},
        projection_of(second_plan, down, {second_bias.data(), bias_type}),
        {x.data(), tokens, top_k, ids.data(), weights.data(), out, DType::kFloat32});
  });

  thread_count = 1;
  for (int64_t token = 0; token < tokens; token += 1 + tokens / 20) {
    std::vector<float> sums(hidden), first(2 * inner), second(hidden);
    for (int64_t slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
      if (ids[slot] < 0 || ids[slot] >= experts) continue;
      grouped_gemm(kernels, first_plan, gate_up.weight(), &x[token * hidden * size_of(input.source)], 1, nullptr,
                   {{ids[slot], 0, 1}}, {first.data(), DType::kFloat32, 2 * inner, {first_bias.data(), bias_type}});
      const std::vector<float> before = first;
      kernels.gate(activation, first.data(), &first[inner], first.data(), inner);
      for (int64_t i = 0; i < inner; ++i) {
        const double gate = before[i], up = before[inner + i];
        require_close(first[i], activated(activation, gate) * up, kActivationError * std::abs(gate * up),
                      DType::kFloat32, i);
      }
      grouped_gemm(kernels, second_plan, down.weight(), first.data(), 1, nullptr, {{ids[slot], 0, 1}},
                   {second.data(), DType::kFloat32, hidden, {second_bias.data(), bias_type}});
      for (int64_t i = 0; i < hidden; ++i) sums[i] += second[i] * weights[slot];
    }
    require(std::memcmp(sums.data(), &y[token * hidden * 4], hidden * 4) == 0,
            "the fused layer differs from its steps");
  }
}

void check_quant_gmm(const Kernels& kernels) {
  const int64_t matrices = pick({1, 3}), rows = pick<int64_t>({1, draw(2, 30), draw(2, 30), kGmmStripRows + 5});
  const int64_t width = any_width(), depth = rows > 30 ? draw(1, 150) : any_depth();
  const bool extreme = draw(0, 4) == 0;
  const Bytes x = random_items(DType::kInt8, rows * depth, false, extreme);
  const Bytes weight = random_items(DType::kInt8, matrices * depth * width, false, extreme);
  const int8_t *a = reinterpret_cast<const int8_t*>(x.data()), *b = reinterpret_cast<const int8_t*>(weight.data());
  std::vector<float> scale(matrices * width), token_scale(draw(0, 1) * rows);
  std::vector<int32_t> bias(draw(0, 1) * matrices * width);
  for (float& value : scale) value = draw(1, 100) / 1e5f;
  for (float& value : token_scale) value = draw(1, 20) / 10.0f;
  for (int32_t& value : bias) value = draw(-50000, 50000);
  const Activation activation = static_cast<Activation>(draw(0, 5));
  const DType type = pick({DType::kFloat16, DType::kBFloat16, DType::kInt8});
  const std::vector<RowGroup> groups = random_groups(matrices, rows);
  const Bytes y = output_of(rows * width, type, [&](void* out) {
    quant_gmm(
        kernels,
        {a, b, rows, depth, width, scale.data(), data_or_null(token_scale), data_or_null(bias), activation, out, type},
        groups);
  });

  const std::vector<int64_t> owners = owners_of(groups, rows);
  for (int64_t i = 0; i < rows * width; ++i) {
    double sum = 0;
    if (const int64_t row = i / width, owner = owners[row], column = owner * width + i % width; owner >= 0) {
      for (int64_t k = 0; k < depth; ++k) sum += a[row * depth + k] * b[(owner * depth + k) * width + i % width];
      sum = (sum + (bias.empty() ? 0 : bias[column])) * scale[column] * (token_scale.empty() ? 1 : token_scale[row]);
    }
    const double exact = activated(activation, sum), error = (4 * kRounding + kActivationError) * std::abs(sum);
    if (type == DType::kInt8) {
      require(std::abs(item(y, type, i) - std::clamp(exact, -128.0, 127.0)) <= 0.5 + error, "an int8 output is wrong");
    } else {
      require_close(item(y, type, i), exact, error, type, i);
    }
  }
}

struct Check {
  const char* name;
  void (*run)(const Kernels&);
  int per_round;
  int per_matrix_round = 0;  // A matrix unit shares all other kernels with the instruction set below it.
};

constexpr Check kChecks[] = {{"matmul", check_matmul, 8, 2},         {"dequantize", check_dequantize, 1},
                             {"quantize", check_quantize, 1},        {"moe", check_moe, 1},
                             {"quant_gmm", check_quant_gmm, 1},      {"conv", check_conv, 1, 1},
                             {"attention", check_attention, 1},      {"rotation", check_rotation, 1},
                             {"recurrence", check_recurrence, 1},    {"plan", check_plan, 1},
                             {"dense_conv", check_dense_conv, 1, 1}, {"blend", check_blend, 1}};

int count_failures(const Kernels& kernels, int rounds, const std::string& only) {
  int failures = 0, cases = 0, on_unit = 0;
  for_matrix_unit = kernels.matrix_run;
  for (const Check& check : kChecks) {
    if (!only.empty() && only != check.name) continue;
    for (int seed = 0; seed < rounds * (for_matrix_unit ? check.per_matrix_round : check.per_round); ++seed, ++cases) {
      generator.seed(seed);
      current_case = std::string(check.name) + " seed " + std::to_string(seed);
      try {
        for_matrix_unit ? void(on_unit += check_on_matrix_unit(kernels, check.run)) : check.run(kernels);
      } catch (const std::runtime_error& error) {
        if (++failures <= 10) std::printf("%s: %s: %s\n", kernels.name, current_case.c_str(), error.what());
      }
    }
  }
  std::printf("%s: %d of %d cases passed", kernels.name, cases - failures, cases);
  for_matrix_unit ? std::printf(", %d of them on the matrix unit\n", on_unit) : std::printf("\n");
  return failures;
}

}  // namespace
}  // namespace qruntime::check

int main(int count, char** arguments) {
  using namespace qruntime;
  use_thread_pool({check::run_on_new_threads, [](uint32_t* threads) { return *threads = check::thread_count, 0; }});
  int failures = 0;
  for (const Kernels* kernels : supported_kernels()) {
    failures +=
        check::count_failures(*kernels, count > 1 ? std::stoi(arguments[1]) : 100, count > 2 ? arguments[2] : "");
  }
  return failures != 0;
}
