#include "executor/executor.h"

#include <string>

#include "pages.h"

namespace qruntime {

void run_plan(const ExecutionPlan& plan, Step& step) {
  const auto bytes_of = [&](const BufferShape& shape) {
    return round_up(step.rows[shape.rows].total() * shape.row_bytes, kLineBytes);
  };
  int64_t bytes = 0, most_rows = 0;
  for (const BufferShape& shape : plan.buffers) bytes += bytes_of(shape);
  for (const Rows& rows : step.rows) most_rows = std::max(most_rows, rows.total());
  const Buffer<uint8_t> arena(bytes);
  uint8_t* next = arena.get();
  prefer_huge_pages(next, bytes);
  for (const BufferShape& shape : plan.buffers) step.buffers.push_back(next), next += bytes_of(shape);

  with_team(threads_for(plan.weights * (0.03 + 0.01 * most_rows)), [&] {
    for (const Stage& stage : plan.stages) {
      if (step.poll) step.poll();
      std::visit([&](const auto& work) { work.run(step, stage.prologue); }, stage.work);
      if (const int64_t rows = step.bad_table_rows) {
        throw std::out_of_range("the id " + std::to_string(step.bad_id) + " is outside an embedding of " +
                                std::to_string(rows) + " rows");
      }
    }
  });
}

}  // namespace qruntime
