#include "executor/executor.h"

namespace qruntime {

void MatmulStage::run(const Step& step, const Prologue& prologue) const {
  const int64_t rows = step.rows[prologue.rows].total();
  if (!rows) return;
  const auto for_each_projection = [&](auto function) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      for (size_t j = 0; j < inputs[i].outs.size(); ++j) {
        const Ref& out = inputs[i].outs[j];
        function(i, j, Destination{step.at(out, 0), out.stride / static_cast<int64_t>(sizeof(float))});
      }
    }
  };
  MemoryRange weights[kMostRanges];
  int count = 0;
  for_each_projection([&](int i, int j, Destination) {
    const Projection& p = inputs[i].projections[j];
    if (count < kMostRanges) weights[count] = {p.data, p.plan.weight.matrix_bytes()};
    ++count;
  });
  read_ahead(weights, std::min(count, kMostRanges));

  std::vector<Operand> operands;
  operands.reserve(inputs.size());
  int64_t scratch = 0, columns = 0;
  for (const Input& input : inputs) {
    operands.emplace_back(step.kernels, input.projections.data(), input.projections.size(), rows, rows);
    scratch = std::max(scratch, operands.back().scratch_floats()), columns += input.x.width;
  }
  prologue.run(step, scratch, 0.3 * columns, [&](const Row& row, float* floats) {
    for (size_t i = 0; i < inputs.size(); ++i) operands[i].set(row.index, 0, row.at(inputs[i].x), floats);
  });
  for (const Operand& operand : operands) operand.finish_rows(rows);

  const std::vector<RowGroup> all = {{0, 0, rows}};
  const Buffer<Matmul> matmuls(count);
  Matmul* next = matmuls.get();
  for_each_projection([&](int i, int j, Destination to) { *next++ = operands[i].matmul(j, to); });
  multiply(step.kernels, matmuls.get(), count, all);
  for_each_projection([&](int i, int j, Destination to) { operands[i].finish_outputs(j, all, to); });
}

void MoeStage::run(const Step& step, const Prologue& prologue) const {
  const int64_t rows = step.rows[prologue.rows].total();
  if (!rows) return;
  prologue.run(step);
  moe(step.kernels, up, gate, down,
      {step.at(x, 0), rows, ids.width, step.at<int64_t>(ids, 0), step.at(weights, 0), step.at(out, 0), DType::kFloat32,
       x.stride});
}

}  // namespace qruntime
