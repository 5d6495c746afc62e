// Reads the scales and offsets of a weight, whatever their dtype and granularity.
#pragma once

#include "kernels/convert.h"
#include "kernels/sums.h"

namespace qruntime::ISA {

// A weight is `(stored code - zero) * scale + offset`.
template <class T>
struct Affine {
  T scale, zero, offset;
};

// From a row-major grid.
INLINE Affine<float> grid_affine(const Weight& matrix, int64_t index) {
  const Encoding& e = *matrix.encoding;
  Affine<float> affine = {value_at(matrix.scale, e.scale, index), static_cast<float>(e.element.stored_zero()), 0};
  if (matrix.offset)
    (e.offset == DType::kUInt8 ? affine.zero : affine.offset) = value_at(matrix.offset, e.offset, index);
  return affine;
}

// One group of the rows of a panel.
using PanelAffine = Affine<Floats[kPanelVectors]>;

constexpr int64_t kScalesAhead = 16 * kPanelRows;

INLINE void read_panel_values(const uint8_t* values, DType type, int64_t index, Floats* to) {
  with_constant<DType::kFloat16, DType::kE8M0, DType::kUInt8, DType::kFloat32, DType::kE4M3, DType::kBFloat16>(
      type, [&](auto known) __attribute__((always_inline)) {
        __builtin_prefetch(values + (index + kScalesAhead) * size_of(known));
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          to[v] = load_as_floats<known>(values + (index + v * kLanes) * size_of(known));
        }
      });
}

NOINLINE inline void gather_panel_affine(const Weight& matrix, int64_t panel, int64_t group, PanelAffine& to) {
  const Encoding& e = *matrix.encoding;
  const int64_t first = panel * kPanelRows, last = min(first + kPanelRows, e.rows) - 1;
  const bool shared = e.first_scale(first) == e.first_scale(last);
  for (int lane = 0; lane < (shared ? 1 : kPanelRows); ++lane) {
    const Affine<float> affine = grid_affine(matrix, e.first_scale(min(first + lane, last)) + group);
    for (int v = 0; shared && v < kPanelVectors; ++v) {
      to.scale[v] = splat(affine.scale), to.zero[v] = splat(affine.zero), to.offset[v] = splat(affine.offset);
    }
    if (shared) return;
    to.scale[lane / kLanes][lane % kLanes] = affine.scale;
    to.zero[lane / kLanes][lane % kLanes] = affine.zero;
    to.offset[lane / kLanes][lane % kLanes] = affine.offset;
  }
}

INLINE void read_panel_affine(const Weight& matrix, int64_t panel, int64_t group, PanelAffine& to) {
  const Encoding& e = *matrix.encoding;
  if (!e.scales_in_panels()) return gather_panel_affine(matrix, panel, group, to);
  const int64_t index = (panel * e.groups + group) * kPanelRows;
  UNROLL
  for (int v = 0; v < kPanelVectors; ++v) to.zero[v] = splat(e.element.stored_zero()), to.offset[v] = Floats{};
  read_panel_values(matrix.scale, e.scale, index, to.scale);
  if (matrix.offset) read_panel_values(matrix.offset, e.offset, index, e.offset == DType::kUInt8 ? to.zero : to.offset);
}

// Walks along the groups of some panels, and gives the `Scales` that go with `stored code - center`.
// Panels past the end of the matrix repeat the last.
template <int Panels>
class ScaleReader {
 public:
  using Result = Scales<Panels * kPanelVectors>;

  INLINE ScaleReader(const Weight& matrix, int64_t first_panel, int64_t column, int center)
      : matrix_(matrix), center_(center) {
    const Encoding& e = *matrix.encoding;
    shift_ = center - e.element.stored_zero();
    usual_ = e.scales_in_panels() && e.scale == DType::kBFloat16 && (!matrix.offset || e.offset == e.scale);
    group_ = column ? column / e.group : 0;
    next_column_ = group_ * e.group;
    for (int p = 0; p < Panels; ++p) panels_[p] = min(first_panel + p, e.panels() - 1);
  }

  // Brings `to` up to date for `column`, which may not skip a group. The padding belongs to the last group.
  INLINE void advance(int64_t column, Result& to) {
    if (column < next_column_) return;
    const Encoding& e = *matrix_.encoding;
    UNROLL
    for (int p = 0; p < Panels; ++p) {
      Floats *scale = to.scale + p * kPanelVectors, *offset = to.offset + p * kPanelVectors;
      if (__builtin_expect(usual_, 1)) {
        const int64_t index = (panels_[p] * e.groups + group_) * kPanelRows;
        Floats stored[kPanelVectors] = {};
        read_panel_values(matrix_.scale, DType::kBFloat16, index, scale);
        if (matrix_.offset) read_panel_values(matrix_.offset, DType::kBFloat16, index, stored);
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) offset[v] = fma(splat(shift_), scale[v], stored[v]);
      } else {
        Scales<kPanelVectors> read;
        read_any(matrix_, panels_[p], group_, center_, read);
        UNROLL
        for (int v = 0; v < kPanelVectors; ++v) scale[v] = read.scale[v], offset[v] = read.offset[v];
      }
    }
    next_column_ = ++group_ < e.groups ? next_column_ + e.group : INT64_MAX;
  }

 private:
  NOINLINE static void read_any(const Weight& matrix, int64_t panel, int64_t group, float center,
                                Scales<kPanelVectors>& to) {
    PanelAffine affine;
    read_panel_affine(matrix, panel, group, affine);
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      to.scale[v] = affine.scale[v];
      to.offset[v] = fma(center - affine.zero[v], affine.scale[v], affine.offset[v]);
    }
  }

  const Weight& matrix_;
  float center_, shift_;
  bool usual_;  // bf16 throughout, as `quantize` makes them.
  int64_t group_, next_column_;
  int64_t panels_[Panels];
};

}  // namespace qruntime::ISA
