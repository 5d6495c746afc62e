#include "projection.h"

#include <cstring>

#include "quantize.h"

namespace qruntime {
namespace {

bool transform_alike(const Projection& a, const Projection& b) {
  if (!a.prepares_rows_alone() || !b.prepares_rows_alone()) return false;
  return a.input_scale && b.input_scale ? *a.input_scale == *b.input_scale : a.input_scale == b.input_scale;
}

// Replaces dense rows by what they come back as from the format.
void round_rows(const Kernels& kernels, const Rounding& rounding, float* values, int64_t rows) {
  Encoding e = rounding.encoding;
  e.rows = rows, e.block_rows = std::min(e.block_rows, rows);
  const int64_t scales = std::max<int64_t>(e.matrix_scales(), 1), scale_bytes = size_of(e.scale);
  const Buffer<uint8_t> codes(e.matrix_bytes()), scale(scales * scale_bytes), offset(scales * scale_bytes), overall(4);
  for (int64_t i = 0; rounding.scale && i < scales; ++i)
    std::memcpy(&scale[i * scale_bytes], rounding.scale, scale_bytes);
  const WritableWeight to = {&e, codes.get(), scale.get(), e.offset != DType::kNone ? offset.get() : nullptr,
                             e.has_global_scale ? overall.get() : nullptr};
  quantize(kernels, values, DType::kFloat32, to, rounding.scale);
  dequantize(kernels, {&e, to.data, to.scale, to.offset, to.global_scale}, {0, 0, rows}, values, DType::kFloat32);
}

void round_outputs(const Kernels& kernels, const Rounding& rounding, float* out, int64_t rows, int64_t stride) {
  const int64_t columns = rounding.encoding.columns;
  const Buffer<float> dense(rows * columns);
  for (int64_t row = 0; row < rows; ++row) std::copy_n(out + row * stride, columns, &dense[row * columns]);
  round_rows(kernels, rounding, dense.get(), rows);
  for (int64_t row = 0; row < rows; ++row) std::copy_n(&dense[row * columns], columns, out + row * stride);
}

}  // namespace

Operand::Operand(const Kernels& kernels, const Projection* projections, int count, int64_t rows, int64_t tokens)
    : kernels_(kernels), projections_(projections), columns_(projections->inputs()), tokens_(tokens) {
  const auto add_form = [&](const Projection& p) {
    if (!form_for(p)) forms_.push_back({&p, {plan_of(p), rows}, Buffer<float>(p.input_rounding ? rows * columns_ : 0)});
  };
  for (const Projection* p = projections; p < projections + count; ++p) {
    add_form(*p);
    if (!p->low_rank.empty()) add_form(p->low_rank[0]);
  }
}

const Operand::Form* Operand::form_for(const Projection& projection) const {
  for (const Form& form : forms_) {
    const Projection& first = *form.projection;
    if (&first == &projection) return &form;
    if (transform_alike(first, projection) && plan_of(first).prepares_like(plan_of(projection))) return &form;
  }
  return nullptr;
}

// Only x in fp32 may meet a transform or a rounding.
void Operand::set(int64_t row, int64_t matrix, const void* x, float* scratch) const {
  float *moved = scratch, *spare = scratch + scratch_floats() / 2;
  for (const Form& form : forms_) {
    const Projection& p = *form.projection;
    const float* values = static_cast<const float*>(x);
    if (p.channel_scale) {
      float* scaled = p.permutation ? spare : moved;
      kernels_.scale_channels(values, p.channel_scale.from(matrix * columns_), scaled, columns_);
      values = scaled;
    }
    if (p.permutation) {
      const int64_t* order = p.permutation + matrix * columns_;
      // The order has been checked, but could have been written to since.
      for (int64_t i = 0; i < columns_; ++i) moved[i] = values[std::min<uint64_t>(order[i], columns_ - 1)];
      values = moved;
    }
    if (p.input_rounding) {
      kernels_.rotate(values, &form.unrounded[row * columns_], columns_,
                      std::max<int64_t>(p.input_rounding->rotation, 1));
    } else {
      kernels_.prepare_row(plan_of(p), values, p.input_scale, spare, form.prepared.rows()[row]);
    }
  }
}

void Operand::finish_rows(int64_t rows) const {
  for (const Form& form : forms_) {
    const Projection& p = *form.projection;
    if (!p.input_rounding) continue;
    float scale = 0;
    if (p.plan.input.one_scale) {  // The kernels round to this format, once they have the scale.
      scale = tensor_scale(kernels_, p.plan, form.unrounded.get(), rows);
    } else {
      round_rows(kernels_, *p.input_rounding, form.unrounded.get(), rows);
    }
    form.prepared.fill(kernels_, form.unrounded.get(), rows, p.plan.input.one_scale ? &scale : nullptr);
  }
}

Matmul Operand::matmul(int index, Destination to) const {
  const Projection& p = projections_[index];
  return {&plan_of(p), p.weight(), form_for(p)->prepared.rows(), {to.values, DType::kFloat32, to.stride, p.bias}};
}

void Operand::finish_outputs(int index, const std::vector<RowGroup>& groups, Destination to) const {
  const Projection& p = projections_[index];
  if (!p.low_rank.empty()) add_low_rank(p, groups, to);
  if (p.output_rounding) round_outputs(kernels_, *p.output_rounding, to.values, rows_in(groups), to.stride);
}

void Operand::multiply(const std::vector<RowGroup>& groups, const int64_t* picks, float* out) const {
  const Destination to = {out, projections_->outputs()};
  const int64_t rows = picks ? rows_in(groups) : 0;
  const Buffer<const uint8_t*> picked(rows);
  Matmul part = matmul(0, to);
  for (int64_t row = 0; row < rows; ++row) picked[row] = part.x[picks[row]];
  if (picks) part.x = picked.get();
  qruntime::multiply(kernels_, &part, 1, groups);
  finish_outputs(0, groups, to);
}

void Operand::add_low_rank(const Projection& projection, const std::vector<RowGroup>& groups, Destination to) const {
  const Projection &down = projection.low_rank[0], &up = projection.low_rank[1];
  const int64_t rows = rows_in(groups), rank = down.outputs(), width = up.outputs();
  const Buffer<float> narrow(rows * rank), wide(rows * width);
  const Matmul first = {
      &down.plan, down.weight(), form_for(down)->prepared.rows(), {narrow.get(), DType::kFloat32, rank, {}}};
  qruntime::multiply(kernels_, &first, 1, groups);
  grouped_gemm(kernels_, up.plan, up.weight(), narrow.get(), rows, nullptr, groups,
               {wide.get(), DType::kFloat32, width, {}});
  for (int64_t row = 0; row < rows; ++row) {
    float* out = to.values + row * to.stride;
    kernels_.add_scaled(out, &wide[row * width], 1, out, width);
  }
}

}  // namespace qruntime
