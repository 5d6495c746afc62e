#include "quant_gmm.h"

#include <cstring>

#include "plan.h"
#include "threads.h"

namespace qruntime {

void quant_gmm(const Kernels& kernels, const GmmCall& call, const std::vector<RowGroup>& groups) {
  const int64_t used = rows_in(groups);
  const int64_t out_bytes = call.width * size_of(call.out_type);
  uint8_t* out = static_cast<uint8_t*>(call.out);
  std::memset(out + used * out_bytes, 0, (call.rows - used) * out_bytes);
  if (used == 0) return;

  // A run reads that many rows of the weight side by side. Where memory sets the pace, a few streams are faster.
  const int64_t matrices = groups.size(), run = used <= 8 * matrices ? 16 : 128;
  const Encoding weight = {{Kind::kInt, 8, DType::kInt8},
                           DType::kFloat32,
                           DType::kNone,
                           1,
                           call.width,
                           call.depth,
                           1,
                           call.depth,
                           1,
                           Sharing::kRow,
                           false,
                           false};
  const Plan plan = make_plan(kernels, weight, {DType::kInt8, DType::kInt8, call.depth, true}, run);
  const float unscaled = 1;
  PreparedRows prepared(plan, used);
  prepared.fill(kernels, call.x, used, &unscaled);

  const int threads = threads_for((0.1 * matrices + 0.01 * used) * call.depth * call.width);
  const int64_t fair_width = round_up(ceil_div(call.width * matrices, 2 * threads), kStripColumns);
  std::vector<GmmStrip> strips;
  for (const RowGroup& group : groups) {
    const int64_t end = group.first + group.count, parameters = group.matrix * call.width;
    for (int64_t first = group.first; first < end; first += kGmmStripRows) {
      const int64_t rows = std::min(kGmmStripRows, end - first);
      const int64_t width = std::min(kGmmStripRows / rows * kStripColumns, fair_width);
      for (int64_t column = 0; column < call.width; column += width) {
        strips.push_back({&plan, call.weight + parameters * call.depth, prepared.rows() + first, rows, column,
                          std::min(width, call.width - column), call.bias ? call.bias + parameters : nullptr,
                          call.scale + parameters, call.token_scale ? call.token_scale + first : nullptr,
                          call.activation, out + first * out_bytes, call.out_type});
      }
    }
  }
  parallel_for(threads, strips.size(), [&](int64_t task, int) { kernels.multiply_gmm_strip(strips[task]); });
}

}  // namespace qruntime
