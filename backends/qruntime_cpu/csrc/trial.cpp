#include "trial.h"

#include <random>

#include "plan.h"

namespace qruntime {
namespace {

struct Trial {
  int bits;
  bool in_panels;
  int64_t rows, columns, group;
};

// Whole tiles that are read in place; several runs and chunks; and ragged ends. With scales of one, every total is an
// exact integer, so that a sum which is off by one shows.
constexpr Trial kTrials[] = {{8, true, 32, 256, 256}, {4, true, 29, 576, 32}, {8, false, 13, 200, 200}};

std::vector<float> totals_of(const Kernels& kernels, const Trial& trial) {
  const auto [bits, in_panels, rows, columns, group] = trial;
  const Element element = {Kind::kInt, bits, DType::kInt8};
  const Encoding e = {element, DType::kFloat32, DType::kNone,  1,     kStripColumns, columns, 1,
                      group,   columns / group, Sharing::kRow, false, in_panels};
  const Plan plan = make_plan(kernels, e, {DType::kInt8, DType::kInt8, columns, false});

  std::minstd_rand random;
  const auto random_bytes = [&](int64_t count) {
    std::vector<uint8_t> bytes(count);
    for (uint8_t& byte : bytes) byte = random() >> 8;
    return bytes;
  };
  const std::vector<uint8_t> codes = random_bytes(e.matrix_bytes());
  const std::vector<float> ones(e.matrix_scales(), 1);
  std::vector<uint8_t> prepared(rows * plan.row_bytes);
  std::vector<const uint8_t*> x(rows);
  std::vector<float> scratch(round_up(columns, kBlockColumns)), totals(rows * kStripColumns);
  for (int64_t row = 0; row < rows; ++row) {
    kernels.prepare_row(plan, random_bytes(columns).data(), ones.data(), scratch.data(),
                        &prepared[row * plan.row_bytes]);
    x[row] = &prepared[row * plan.row_bytes];
  }
  const Weight weight = {&e, codes.data(), reinterpret_cast<const uint8_t*>(ones.data()), nullptr, nullptr};
  kernels.multiply_strip({&plan, weight, x.data(), rows, 0, kStripColumns, false, codes.data(), Values{},
                          reinterpret_cast<uint8_t*>(totals.data()), DType::kFloat32, kStripColumns});
  return totals;
}

}  // namespace

bool multiplies_alike(const Kernels& tried, const Kernels& trusted) {
  return std::all_of(std::begin(kTrials), std::end(kTrials),
                     [&](const Trial& trial) { return totals_of(tried, trial) == totals_of(trusted, trial); });
}

}  // namespace qruntime
