#include "quantize.h"

#include <cmath>
#include <cstring>

#include "buffer.h"
#include "layout.h"
#include "threads.h"

namespace qruntime {
namespace {

// Unlike std::max and std::min, these keep a NaN from either side.
float greater(float a, float b) { return a > b || std::isnan(a) ? a : b; }
float lesser(float a, float b) { return a < b || std::isnan(a) ? a : b; }

// e8m0: the power of two that puts `absmax` in (3.5, 7], where e2m1's largest value, 6, is the nearest.
uint8_t power_of_two_scale(float absmax) {
  if (!std::isfinite(absmax)) return 255;
  int32_t bits;
  std::memcpy(&bits, &absmax, sizeof bits);
  return std::max((bits >> 23) - 2 + ((bits & 0x7fffff) > 0x600000), 0);
}

class Quantizer {
 public:
  Quantizer(const Kernels& kernels, const void* x, DType type, const WritableWeight& to)
      : kernels_(kernels),
        x_(static_cast<const uint8_t*>(x)),
        type_(type),
        to_(to),
        e_(*to.encoding),
        rows_(e_.matrices * e_.rows),
        threads_(std::min<int64_t>(rows_, threads_for(0.5 * rows_ * e_.columns))),
        values_(threads_, e_.columns),
        per_group_(threads_, 2 * e_.groups) {}

  // A band is the rows that share their scales.
  void choose_scales(bool static_scale) {
    const Buffer<float> low(rows_ * e_.groups), high(rows_ * e_.groups);
    parallel_for(threads_, rows_, [&](int64_t row, int thread) {
      kernels_.find_ranges(widened(row, thread), e_.columns, e_.group, &low[row * e_.groups], &high[row * e_.groups]);
    });
    if (to_.global_scale) {
      // Shared scales are finite only if their whole band is, so the bands are merged before this looks at them.
      float largest = 0;
      for (int64_t band = 0; band < bands(); ++band) {
        const int64_t first = merge_band(band, low.get(), high.get());
        for (int64_t i = first; i < first + e_.groups; ++i) {
          const float size = greater(std::abs(low[i]), std::abs(high[i]));
          if (std::isfinite(size)) largest = std::max(largest, size);
        }
      }
      set_global_scale(largest / (e_.element.greatest() * 448));
    }
    parallel_for(threads_, bands(), [&](int64_t band, int thread) {
      const int64_t first = merge_band(band, low.get(), high.get());
      choose_band(band * e_.groups, &low[first], &high[first], per_group_[thread], static_scale);
    });
  }

  void set_global_scale(float value) {
    global_scale_ = value;
    std::memcpy(to_.global_scale, &value, sizeof value);
  }

  void encode() {
    const int bits = e_.element.bits;
    const ThreadBuffers<uint8_t> codes(threads_, bits < 8 ? e_.columns : 0);
    parallel_for(threads_, rows_, [&](int64_t row, int thread) {
      const WritableWeight matrix = to_.matrix(row / e_.rows);
      const int64_t first = e_.first_scale(row % e_.rows);
      float *scale = per_group_[thread], *offset = matrix.offset ? scale + e_.groups : nullptr;
      kernels_.widen(matrix.scale + first * size_of(e_.scale), e_.scale, scale, e_.groups);
      if (offset) kernels_.widen(matrix.offset + first * size_of(e_.offset), e_.offset, offset, e_.groups);
      for (int64_t i = 0; to_.global_scale && i < e_.groups; ++i) scale[i] *= global_scale_;

      uint8_t* stored = to_.data + row * e_.row_bytes();
      kernels_.encode(widened(row, thread), e_.columns, e_.group, scale, offset, e_.element,
                      bits < 8 ? codes[thread] : stored);
      if (bits < 8) pack_bits(codes[thread], e_.columns, bits, stored);
    });
  }

 private:
  int64_t bands() const { return e_.one_scale() ? 1 : e_.matrices * ceil_div(e_.rows, e_.block_rows); }

  const float* widened(int64_t row, int thread) const {
    const uint8_t* source = x_ + row * e_.columns * size_of(type_);
    if (type_ == DType::kFloat32) return reinterpret_cast<const float*>(source);
    kernels_.widen(source, type_, values_[thread], e_.columns);
    return values_[thread];
  }

  // Widens the ranges of a band's first row to cover all its rows, and returns where they are.
  int64_t merge_band(int64_t band, float* low, float* high) const {
    const int64_t per_matrix = ceil_div(e_.rows, e_.block_rows), row = band % per_matrix * e_.block_rows;
    const int64_t count = e_.one_scale() ? rows_ : std::min(e_.block_rows, e_.rows - row);
    const int64_t first = (band / per_matrix * e_.rows + row) * e_.groups;
    for (int64_t other = 1; other < count; ++other) {
      for (int64_t i = first; i < first + e_.groups; ++i) {
        low[i] = lesser(low[i], low[i + other * e_.groups]);
        high[i] = greater(high[i], high[i + other * e_.groups]);
      }
    }
    return first;
  }

  // Stores a band's values rounded toward one infinity, so that the stored range still covers every weight.
  void store_outward(const float* values, bool up, uint8_t* to, float* stored) const {
    kernels_.narrow(values, to, e_.scale, e_.groups);
    kernels_.widen(to, e_.scale, stored, e_.groups);
    if (e_.scale == DType::kFloat32) return;
    uint16_t* bits = reinterpret_cast<uint16_t*>(to);
    for (int64_t i = 0; i < e_.groups; ++i) {
      const bool is_short = up ? stored[i] < values[i] : stored[i] > values[i];
      bits[i] += is_short * ((up ? values[i] > 0 : values[i] < 0) ? 1 : -1);  // One more is further from zero.
    }
    kernels_.widen(to, e_.scale, stored, e_.groups);
  }

  // Overwrites `high` with the exact scales on the way.
  void choose_band(int64_t index, const float* low, float* high, float* scratch, bool static_scale) const {
    const Element element = e_.element;
    const float least = element.least(), greatest = element.greatest();
    uint8_t* scale = to_.scale + index * size_of(e_.scale);
    if (to_.offset) store_outward(low, false, to_.offset + index * size_of(e_.offset), scratch);
    if (static_scale) return;

    for (int64_t i = 0; i < e_.groups; ++i) {
      const float absmax = greater(std::abs(low[i]), std::abs(high[i]));
      if (element.kind == Kind::kUInt) {
        high[i] = (high[i] - scratch[i]) / greatest;
      } else if (e_.scale == DType::kE8M0) {
        scale[i] = power_of_two_scale(absmax);
      } else if (least != -greatest) {
        high[i] = std::abs(greater(high[i] / greatest, low[i] / least));
      } else {
        high[i] = e_.has_global_scale && !std::isfinite(absmax) ? NAN : absmax / greatest;
      }
    }
    if (e_.has_global_scale) {
      kernels_.encode(high, e_.groups, e_.groups, &global_scale_, nullptr, {Kind::kFloat, 8, DType::kE4M3}, scale);
    } else if (e_.scale != DType::kE8M0) {
      store_outward(high, true, scale, scratch);
    }
  }

  const Kernels& kernels_;
  const uint8_t* x_;
  const DType type_;
  const WritableWeight to_;
  const Encoding& e_;
  const int64_t rows_;  // Of all matrices.
  const int threads_;
  const ThreadBuffers<float> values_, per_group_;
  float global_scale_ = 1;
};

}  // namespace

void quantize(const Kernels& kernels, const void* x, DType type, const WritableWeight& to, bool static_scale) {
  Quantizer quantizer(kernels, x, type, to);
  if (!static_scale || to.offset) quantizer.choose_scales(static_scale);
  if (static_scale && to.global_scale) quantizer.set_global_scale(1);
  quantizer.encode();
}

void encode(const Kernels& kernels, const void* x, DType type, const WritableWeight& to) {
  Quantizer(kernels, x, type, to).encode();
}

void dequantize(const Kernels& kernels, const Weight& weight, RowRange range, void* out, DType type) {
  const Encoding& e = *weight.encoding;
  const int64_t first = range.first, count = std::min(range.count, e.rows), matrices = range.count / count;
  const int64_t task_rows = e.in_panels ? kPanelRows : 1, tasks = ceil_div(count, task_rows);
  const int threads = std::min<int64_t>(matrices * tasks, threads_for(0.3 * range.count * e.columns));
  const ThreadBuffers<float> values(threads, e.in_panels ? kPanelRows * kDequantizeColumns : e.columns);
  const ThreadBuffers<uint8_t> codes(threads, e.in_panels || e.element.bits == 8 ? 0 : e.columns);

  parallel_for(threads, matrices * tasks, [&](int64_t task, int thread) {
    const int64_t index = task / tasks, begin = first + task % tasks * task_rows;
    const Weight matrix = weight.matrix(range.matrix + index);
    const auto write = [&](float* from, int64_t row, int64_t column, int64_t columns) {
      if (matrix.global_scale) {
        const float factor = reinterpret_cast<const float*>(matrix.global_scale)[e.row_global_scale ? row : 0];
        for (int64_t i = 0; i < columns; ++i) from[i] *= factor;
      }
      const int64_t position = (index * count + row - first) * e.columns + column;
      kernels.narrow(from, static_cast<uint8_t*>(out) + position * size_of(type), type, columns);
    };

    if (!e.in_panels) {
      const uint8_t* stored = matrix.data + begin * e.row_bytes();
      if (e.element.bits < 8) unpack_bits(stored, e.columns, e.element.bits, codes[thread]);
      kernels.dequantize_row(matrix, begin, e.element.bits < 8 ? codes[thread] : stored, values[thread]);
      return write(values[thread], begin, 0, e.columns);
    }
    for (int64_t column = 0; column < e.columns; column += kDequantizeColumns) {
      kernels.dequantize_panel(matrix, begin / kPanelRows, column, values[thread]);
      for (int64_t row = begin; row < std::min(begin + kPanelRows, first + count); ++row) {
        write(values[thread] + (row - begin) * kDequantizeColumns, row, column,
              std::min(kDequantizeColumns, e.columns - column));
      }
    }
  });
}

void read_row(const Kernels& kernels, const Weight& matrix, int64_t row, float* to) {
  const Encoding& e = *matrix.encoding;
  if (!e.in_panels) kernels.dequantize_row(matrix, row, matrix.data + row * e.row_bytes(), to);
  alignas(kLineBytes) float values[kPanelRows][kDequantizeColumns];
  for (int64_t column = 0; e.in_panels && column < e.columns; column += kDequantizeColumns) {
    kernels.dequantize_panel(matrix, row / kPanelRows, column, values[0]);
    std::copy_n(values[row % kPanelRows], std::min(kDequantizeColumns, e.columns - column), to + column);
  }
  if (matrix.global_scale) {
    const float scale = reinterpret_cast<const float*>(matrix.global_scale)[e.row_global_scale ? row : 0];
    kernels.add_scaled(nullptr, to, scale, to, e.columns);
  }
}

}  // namespace qruntime
