// The range search's inner loop. Each lane holds one row, so the sums over a group need no shuffles.
#pragma once

#include "../search.h"
#include "simd/simd.h"

namespace qruntime::ISA {

// A value is level * step + offset.
struct Grid {
  Floats step, offset;
};

// The level of each bin of a table element, which has at most 16 levels in rising order.
class LevelOfBin {
 public:
#if QRUNTIME_VECTOR_BITS == 512 && defined(__AVX512F__)
  explicit LevelOfBin(const float* levels) {
    if (!levels) return;
    Floats starts = splat(__builtin_inff());  // The first bin of each level.
    distinct_ = splat(levels[0]);
    for (int bin = 1, level = 0; bin < kTableBins && level < 15; ++bin) {
      if (levels[bin] != levels[bin - 1]) starts[++level] = bin, distinct_[level] = levels[bin];
    }
    for (int step = 0; step < 4; ++step) {
      for (int level = 0; level < 16; ++level) starts_ahead_[step][level] = starts[(level + (8 >> step)) % 16];
    }
  }

  // A binary search in registers is several times as fast as a gather.
  INLINE Floats operator()(Floats bin) const {
    Ints level = bin >= starts_ahead_[0][0] ? Ints{} + 8 : Ints{};
    for (int step = 1; step < 4; ++step) level = bin >= pick(starts_ahead_[step], level) ? level + (8 >> step) : level;
    return pick(distinct_, level);
  }

 private:
  static INLINE Floats pick(Floats from, Ints index) {
    return (Floats)_mm512_permutexvar_ps((__m512i)index, (__m512)from);
  }

  Floats distinct_{}, starts_ahead_[4]{};
#else
  explicit LevelOfBin(const float* levels) : levels_(levels) {}

  INLINE Floats operator()(Floats bin) const {
    const Floats clamped = min(splat(kTableBins - 1), max(Floats{}, bin));
    return gather(__builtin_convertvector(clamped, Ints), std::make_index_sequence<kLanes>());
  }

 private:
  template <size_t... Lane>
  INLINE Floats gather(Ints bins, std::index_sequence<Lane...>) const {
    return Floats{levels_[bins[Lane]]...};
  }

  const float* levels_;
#endif
};

// One group of kLanes rows. Its values are moved and scaled to lie within -1 and 1, so that their squares neither
// overflow nor vanish.
template <bool kIsTable>
class GroupSearch {
 public:
  INLINE GroupSearch(const Search& search, const LevelOfBin& table, Floats* values, const float* importance,
                     int64_t size)
      : search_(search),
        table_(table),
        values_(values),
        importance_(importance),
        size_(size),
        is_asymmetric_(search.encoding->element.kind == Kind::kUInt),
        is_bf16_(search.encoding->scale == DType::kBFloat16),
        least_(is_asymmetric_ ? 0 : max(search.encoding->element.least(), -127.0f)),
        greatest_(search.encoding->element.greatest()) {
    float total = 0;
    for (int64_t i = 0; i < size; ++i) total += importance[i];
    inverse_total_ = 1 / total;
    low_ = high_ = values[0];
    for (int64_t i = 0; i < size; ++i) {
      low_ = min(low_, values[i]);
      high_ = max(high_, values[i]);
      if (is_asymmetric_) centre_ = fma(splat(importance[i] * inverse_total_), values[i], centre_);
    }
    unit_ = max(max(high_ - centre_, centre_ - low_), splat(1e-37f));
    const Floats inverse_unit = 1 / unit_;
    for (int64_t i = 0; i < size; ++i) values[i] = (values[i] - centre_) * inverse_unit;
  }

  INLINE Grid best() const {
    const Grid plain = full_range();
    Grid found = plain;
    const float* moves = search_.moves;
    for (int64_t round = 0; round < search_.rounds; moves += 2 * search_.round_sizes[round++]) {
      found = best_move(found, moves, search_.round_sizes[round]);
    }
    const Ints is_better = error(found) < error(plain);
    return {is_better ? found.step : plain.step, is_better ? found.offset : plain.offset};
  }

 private:
  static INLINE Floats finite_or_zero(Floats v) { return v - v == 0 ? v : Floats{}; }

  // The nearest value that the scales' type holds, and the least one that is no less.
  INLINE Floats storable(Floats v) const {
    return is_bf16_ ? (Floats)(((Words)v + 0x7fff + ((Words)v >> 16 & 1)) & 0xffff0000) : v;
  }
  INLINE Floats storable_above(Floats v) const {
    return is_bf16_ ? (Floats)(((Words)v + ((Words)(v > 0) & 0xffff)) & 0xffff0000) : v;
  }

  // Plain rounding's grid.
  INLINE Grid full_range() const {
    if (!is_asymmetric_) return {storable_above(max(high_ / greatest_, low_ / least_)), Floats{}};
    const Floats offset = -storable_above(-low_);
    return {storable_above((high_ - offset) / greatest_), offset};
  }

  // Calls add(value, importance, level - centre_level) for each column, and returns the centre's level. Levels that
  // are counted from there keep the sums of squares from cancelling.
  template <class Add>
  INLINE Floats for_each_level(Grid grid, Add add) const {
    const Floats inverse = finite_or_zero(1 / grid.step), slope = unit_ * inverse;
    if constexpr (kIsTable) {
      const float bins_per_level = kTableBins / (greatest_ - least_);
      const Floats to_bins = slope * bins_per_level, first_bin = splat(-least_ * bins_per_level);
      for (int64_t i = 0; i < size_; ++i) {
        add(values_[i], splat(importance_[i]), table_(fma(values_[i], to_bins, first_bin)));
      }
      return Floats{};
    } else {
      const Floats intercept = (centre_ - grid.offset) * inverse;
      const Floats centre_level = to_floats(round_to_ints(clamp(intercept, least_, greatest_)));
      const Floats rest = intercept - centre_level, least = least_ - centre_level, greatest = greatest_ - centre_level;
      for (int64_t i = 0; i < size_; ++i) {
        const Floats scaled = min(max(fma(values_[i], slope, rest), least), greatest);
        add(values_[i], splat(importance_[i]), to_floats(round_to_ints(scaled)));
      }
      return centre_level;
    }
  }

  // Each move gives levels, and those get their best step and offset by least squares.
  INLINE Grid best_move(Grid from, const float* moves, int64_t count) const {
    Grid found = from;
    Floats least_error = splat(__builtin_inff());
    for (const float* move = moves; move < moves + 2 * count; move += 2) {
      const Grid moved = {storable(from.step * (1 - move[0] - move[1])),
                          from.offset + from.step * (is_asymmetric_ ? move[0] * greatest_ : 0)};
      Floats sum{}, square{}, cross{};
      const Floats centre_level = for_each_level(moved, [&](Floats value, Floats importance, Floats level) {
        const Floats weighted = importance * level;
        sum += weighted;
        square = fma(weighted, level, square);
        cross = fma(weighted, value, cross);
      });
      const Floats mean = is_asymmetric_ ? sum * inverse_total_ : Floats{};
      square -= mean * sum;
      const Floats fitted = finite_or_zero(cross / square);
      const Floats step = storable((fitted * moved.step > 0 ? fitted : Floats{}) * unit_), slope = step / unit_;
      // The error, less the values' own squares, which all the candidates share.
      const Floats error = slope * (slope * square - 2 * cross);
      const Ints is_better = error < least_error;
      least_error = is_better ? error : least_error;
      found.step = is_better ? step : found.step;
      if (is_asymmetric_) found.offset = is_better ? storable(centre_ - step * (centre_level + mean)) : found.offset;
    }
    return found;
  }

  INLINE Floats error(Grid grid) const {
    const Floats slope = grid.step / unit_, intercept = (centre_ - grid.offset) * finite_or_zero(1 / grid.step);
    const Floats centre_level = kIsTable ? Floats{} : to_floats(round_to_ints(clamp(intercept, least_, greatest_)));
    const Floats shift = (grid.offset - centre_ + centre_level * grid.step) / unit_;
    Floats sum{};
    for_each_level(grid, [&](Floats value, Floats importance, Floats level) {
      const Floats miss = fma(level, slope, shift) - value;
      sum = fma(importance * miss, miss, sum);
    });
    return sum;
  }

  const Search& search_;
  const LevelOfBin& table_;
  const Floats* values_;
  const float* importance_;
  const int64_t size_;
  const bool is_asymmetric_, is_bf16_;
  const float least_, greatest_;
  float inverse_total_;
  Floats low_, high_, centre_{}, unit_;
};

// From rows [kSearchRows][columns] to steps and offsets [kSearchRows][groups]. `scratch` is aligned, and holds one
// group of all rows.
inline void search_rows(const Search& search, const float* rows, float* scratch, float* steps, float* offsets) {
  const Encoding& e = *search.encoding;
  Floats* values = reinterpret_cast<Floats*>(scratch);
  const LevelOfBin table(search.level_of_bin);
  for (int64_t row = 0; row < kSearchRows; row += kLanes) {
    for (int64_t group = 0; group < e.groups; ++group) {
      const int64_t first = group * e.group, size = min(e.group, e.columns - first);
      const float *from = rows + row * e.columns + first, *importance = search.importance + first;
      int64_t i = 0;
      for (Words four[4]; i + 4 <= size; i += 4) {
        load_transposed(reinterpret_cast<const uint32_t*>(from + i), e.columns, four);
        for (int j = 0; j < 4; ++j) values[i + j] = (Floats)four[j];
      }
      for (; i < size; ++i) {
        for (int lane = 0; lane < kLanes; ++lane) values[i][lane] = from[lane * e.columns + i];
      }
      const Grid grid = search.level_of_bin ? GroupSearch<true>(search, table, values, importance, size).best()
                                            : GroupSearch<false>(search, table, values, importance, size).best();
      for (int lane = 0; lane < kLanes; ++lane) {
        steps[(row + lane) * e.groups + group] = grid.step[lane];
        offsets[(row + lane) * e.groups + group] = grid.offset[lane];
      }
    }
  }
}

}  // namespace qruntime::ISA
