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
  Affine<float> affine = {value_at(matrix.scale, e.scale, index), static_cast<float>(e.stored_zero()), 0};
  if (matrix.offset)
    (e.offset == DType::kUInt8 ? affine.zero : affine.offset) = value_at(matrix.offset, e.offset, index);
  return affine;
}

inline Affine<float> sub_scaled_affine(const Weight& matrix, int64_t row, int64_t group) {
  const Encoding& e = *matrix.encoding;
  const int64_t super = row * e.row_super_scales() + group * e.group / kSuperColumns * (matrix.offset ? 2 : 1);
  const auto product = [&](const uint8_t* subs, int64_t index) {
    const int8_t byte = subs[row * e.row_scales() + (group >> e.has_nibble_scales())];
    return (e.has_nibble_scales() ? byte >> group % 2 * 4 & 15 : byte) *
           value_at(matrix.super_scale, DType::kFloat16, index);
  };
  return {product(matrix.scale, super), static_cast<float>(e.stored_zero()),
          matrix.offset ? product(matrix.offset, super + 1) : 0};
}

// One group of the rows of a panel.
using PanelAffine = Affine<Floats[kPanelVectors]>;

constexpr int64_t kGroupsAhead = 8;

template <DType Type>
INLINE void read_panel_values(const uint8_t* values, int64_t index, int64_t groups_ahead, Floats* to) {
  prefetch_soon(values + (index + groups_ahead * kPanelRows) * size_of(Type));
  UNROLL
  for (int v = 0; v < kPanelVectors; ++v) to[v] = load_as_floats<Type>(values + (index + v * kLanes) * size_of(Type));
}

// Multiplies a panel's sub-scales by their super-scales.
class SubScales {
 public:
  INLINE explicit SubScales(const Weight& matrix)
      : supers_(matrix.super_scale),
        row_scales_(matrix.encoding->row_scales()),
        row_supers_(matrix.encoding->row_super_scales()),
        super_shift_(matrix.encoding->group == 16 ? 4 : 3),
        has_offsets_(matrix.offset != nullptr),
        in_nibbles_(matrix.encoding->has_nibble_scales()) {}

  // `which` is 0 for scales and 1 for offsets.
  INLINE void read(const uint8_t* subs, int which, int64_t panel, int64_t group, int64_t ahead, Floats* to) const {
    const int64_t index = (panel * row_scales_ + (group >> in_nibbles_)) * kPanelRows;
    const int64_t super = panel * row_supers_ + (group >> super_shift_ << has_offsets_) + which;
    prefetch_soon(subs + index + ahead * kPanelRows);
    read_panel_values<DType::kFloat16>(supers_, super * kPanelRows, 4, to);
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Ints bytes = load_int8(subs + index + v * kLanes);
      to[v] *= to_floats(in_nibbles_ ? bytes >> int(group % 2 * 4) & 15 : bytes);
    }
  }

 private:
  const uint8_t* supers_;
  int64_t row_scales_, row_supers_;
  int super_shift_, has_offsets_, in_nibbles_;
};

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
  // A row-major grid of one column is laid out like panels, but has no padding.
  const bool like_panels = e.sharing == Sharing::kRow && e.groups == 1 && (panel + 1) * kPanelRows <= e.rows;
  if (!e.scales_in_panels() && !like_panels) return gather_panel_affine(matrix, panel, group, to);
  const auto read = [&](const uint8_t* values, DType type, Floats* into) __attribute__((always_inline)) {
    with_constant<DType::kFloat16, DType::kUInt8, DType::kFloat32, DType::kBFloat16, DType::kE8M0, DType::kE4M3>(
        type, [&](auto known) {
          read_panel_values<known>(values, (panel * e.groups + group) * kPanelRows, 4 * kGroupsAhead, into);
        });
  };
  UNROLL
  for (int v = 0; v < kPanelVectors; ++v) to.zero[v] = splat(e.stored_zero()), to.offset[v] = Floats{};
  if (e.has_sub_scales()) {
    const SubScales subs(matrix);
    subs.read(matrix.scale, 0, panel, group, 0, to.scale);
    if (matrix.offset) subs.read(matrix.offset, 1, panel, group, 0, to.offset);
    return;
  }
  read(matrix.scale, e.scale, to.scale);
  if (matrix.offset) read(matrix.offset, e.offset, e.offset == DType::kUInt8 ? to.zero : to.offset);
}

// Panels past the end of the matrix repeat the last.
NOINLINE inline void read_scales(const Weight& matrix, int64_t first_panel, int panels, int64_t group, float center,
                                 Scales<kStripVectors>& to) {
  Floats *scale = to.scale, *offset = to.offset;
  const int64_t last = matrix.encoding->panels() - 1;
  for (int64_t panel = first_panel; panel < first_panel + panels; ++panel) {
    PanelAffine affine;
    read_panel_affine(matrix, min(panel, last), group, affine);
    UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      *scale++ = affine.scale[v];
      *offset++ = fma(center - affine.zero[v], affine.scale[v], affine.offset[v]);
    }
  }
}

// Walks along the groups of up to a strip's panels, and gives the `Scales` that go with `stored code - center`.
// The usual ones are read where they are used: 16-bit floats, sub-scales, and the 8-bit floats of a `Table` element.
template <bool Table = false>
class ScaleReader {
 public:
  INLINE ScaleReader(const Weight& matrix, int64_t first_panel, int panels, int64_t column, int center)
      : matrix_(matrix), first_panel_(first_panel), panels_(panels), center_(center), subs_(matrix) {
    const Encoding& e = *matrix.encoding;
    const bool usual_types = (size_of(e.scale) == 2 || e.has_sub_scales() || (Table && size_of(e.scale) == 1)) &&
                             (!matrix.offset || e.offset == e.scale);
    usual_ = usual_types && e.scales_in_panels() && first_panel + panels <= e.panels();
    type_ = e.scale, groups_ = e.groups, scale_ = matrix.scale, offset_ = matrix.offset;
    shift_ = center - e.stored_zero();
    group_ = (column ? column / e.group : 0) - 1;
    next_column_ = (group_ + 1) * e.group;
  }

  // Moves to `column`, which may not skip a group, and says whether the group is new. Padding belongs to the last.
  INLINE bool advance(int64_t column, Scales<kStripVectors>& unusual) {
    if (column < next_column_) return false;
    next_column_ = ++group_ + 1 < groups_ ? next_column_ + matrix_.encoding->group : INT64_MAX;
    ahead_ = group_ + kGroupsAhead < groups_ ? kGroupsAhead : kGroupsAhead + (panels_ - 1) * groups_;
    if (__builtin_expect(!usual_, 0)) read_scales(matrix_, first_panel_, panels_, group_, center_, unusual);
    return true;
  }

  // Those of the panels from the `first` of this reader's. `unusual` is what `advance` was given.
  template <int Vectors>
  INLINE void get(int first, const Scales<kStripVectors>& unusual, Scales<Vectors>& to) const {
    if (__builtin_expect(!usual_, 0)) {
      UNROLL
      for (int v = 0; v < Vectors; ++v) {
        to.scale[v] = unusual.scale[first * kPanelVectors + v];
        to.offset[v] = unusual.offset[first * kPanelVectors + v];
      }
    } else if (Table && type_ == DType::kE8M0) {
      read<DType::kE8M0>(scale_, first, to.scale);
    } else if (Table && type_ == DType::kE4M3) {
      read<DType::kE4M3>(scale_, first, to.scale);
    } else if (type_ == DType::kBFloat16) {
      read_affine<DType::kBFloat16>(first, to);
    } else if (type_ == DType::kFloat16) {
      read_affine<DType::kFloat16>(first, to);
    } else {
      read_affine<DType::kInt8>(first, to);
    }
  }

 private:
  template <DType Type, int Vectors>
  INLINE void read_affine(int first, Scales<Vectors>& to) const {
    read<Type>(scale_, first, to.scale);
    Floats stored[Vectors] = {};
    if (!Table && offset_) read<Type>(offset_, first, stored, 1);
    UNROLL
    for (int v = 0; v < Vectors; ++v) to.offset[v] = fma(splat(shift_), to.scale[v], stored[v]);
  }

  template <DType Type, int Vectors>
  INLINE void read(const uint8_t* values, int first, Floats (&to)[Vectors], int which = 0) const {
    UNROLL
    for (int p = 0; p < Vectors / kPanelVectors; ++p) {
      const int64_t panel = first_panel_ + first + p;
      if constexpr (Type == DType::kInt8) {
        subs_.read(values, which, panel, group_, ahead_ + kGroupsAhead, to + p * kPanelVectors);
      } else {
        read_panel_values<Type>(values, (panel * groups_ + group_) * kPanelRows, ahead_, to + p * kPanelVectors);
      }
    }
  }

  const Weight& matrix_;
  int64_t first_panel_;
  int panels_;
  float center_, shift_;
  const SubScales subs_;
  bool usual_;
  DType type_;
  const uint8_t *scale_, *offset_;
  int64_t groups_, group_, next_column_, ahead_ = 0;
};

}  // namespace qruntime::ISA
