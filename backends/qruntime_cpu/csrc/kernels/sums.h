// The sums that kernels hold in registers, and how integer ones become floats at the end of a run.
#pragma once

#include "kernels.h"
#include "processor.h"
#include "simd/simd.h"

namespace qruntime::ISA {

constexpr int kPanelVectors = kPanelRows / kLanes;
constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kStripVectors = kStripColumns / kLanes;
constexpr int kTilePanels = kTileColumns / kPanelRows;

// How far ahead to prefetch in each of four streams, and how much of its start. AVX2's is measured on Zen 3.
constexpr int64_t kStreamBytesAhead = kX86 && kLanes == 8 ? 1024 : 2048, kStreamStartBytes = 2048;
constexpr int64_t kFirstLevelBytesAhead = 1536;

// Into the second-level cache, which can wait for more lines at once than the first: a third faster on Zen 4.
INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 2); }

// For what a kernel of few rows will read within the next few kilobytes.
INLINE void prefetch_soon(const void* address) {
  kX86&& kStreamsToFirstLevel ? __builtin_prefetch(address) : prefetch_far(address);
}

INLINE void prefetch_streams(const uint8_t* first, int64_t stride, int streams) {
  for (int64_t i = 0; i < kStreamStartBytes; i += kLineBytes) {
    for (int stream = 0; stream < streams; ++stream) prefetch_far(first + stream * stride + i);
  }
}

// Adds to each lane's sum the products of its word of weights with the word `x`.
template <Arithmetic How>
INLINE Words multiply_add(Words sum, Words weights, Words x) {
#if QRUNTIME_X86
  // These sums wrap around. They start from `Run::start`, so they end on the true sums of centred codes, which fit.
  if (How == Arithmetic::kShort)
    return pinned((Words)((UnsignedShorts)sum + (UnsignedShorts)byte_products(weights, x)));
#endif
  if (How == Arithmetic::kWide) return pinned(dot_shorts(sum, weights, x));
  return pinned(dot_bytes(sum, weights, x));
}

// The same for several vectors of weights.
template <Arithmetic How, int Vectors>
INLINE void multiply_add(Words (&sums)[Vectors], const Words* weights, Words x) {
#if QRUNTIME_VECTOR_BITS == 256 && !QRUNTIME_VNNI && !QRUNTIME_EMULATED
  // Zen runs two products and then two additions 5% faster than the alternation that compilers choose.
#define MULTIPLY_ADD_PAIR(multiply, add)                                                               \
  asm volatile(multiply " %3, %4, %2; " multiply " %3, %5, %3; " add " %2, %0, %0; " add " %3, %1, %1" \
               : "+x"(sums[0]), "+x"(sums[1]), "=&x"(product), "+&x"(x)                                \
               : "x"(weights[0]), "x"(weights[1]))
  Words product;
  if (How == Arithmetic::kShort) MULTIPLY_ADD_PAIR("vpmaddubsw", "vpaddw");
  if (How == Arithmetic::kWide) MULTIPLY_ADD_PAIR("vpmaddwd", "vpaddd");
  if (How != Arithmetic::kDot) return;
#endif
  UNROLL
  for (int v = 0; v < Vectors; ++v) sums[v] = multiply_add<How>(sums[v], weights[v], x);
}

template <Arithmetic How>
INLINE Floats sum_to_floats(Words sum) {
#if QRUNTIME_X86
  if (How == Arithmetic::kShort) sum = short_products(sum, splat_word(0x10001));
#endif
  return to_floats((Ints)sum);
}

// A weight is `code * scale + offset`, and each lane has its own.
template <int Vectors>
struct Scales {
  Floats scale[Vectors], offset[Vectors];
};

// The integer sums of one run. `runs` is the offset of that run's `Run` in each prepared row.
template <Arithmetic How, int Rows, int Vectors>
class RunSums {
 public:
  INLINE RunSums(const uint8_t* const* x, int64_t runs, bool has_start = true) : x_(x), runs_(runs) {
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      UNROLL
      for (int v = 0; v < Vectors; ++v) sums_[r][v] = splat_word(has_start ? run(r).start : 0);
    }
  }

  // Multiplies by the word that is `offset` bytes into each row.
  INLINE void add(const Words* weights, int64_t offset) {
    UNROLL
    for (int r = 0; r < Rows; ++r) multiply_add<How>(sums_[r], weights, splat_word(load<uint32_t>(x_[r] + offset)));
  }

  // Adds sums that a matrix unit has made: [Rows][Vectors].
  INLINE void add_sums(const Words* sums) {
    UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) sums_[i / Vectors][i % Vectors] += sums[i];
  }

  // Each step goes over all the sums before the next begins, so that its operands are loaded once.
  // The two scales are applied in turn, since their product could leave the range of fp32.
  INLINE void add_to(Floats* totals, int64_t stride, const Scales<Vectors>& scales, bool asymmetric) const {
    Floats scaled[Rows][Vectors];
    UNROLL
    for (int v = 0; v < Vectors; ++v) {
      UNROLL
      for (int r = 0; r < Rows; ++r) scaled[r][v] = sum_to_floats<How>(sums_[r][v]) * scales.scale[v];
    }
    if (asymmetric) {
      UNROLL
      for (int r = 0; r < Rows; ++r) {
        UNROLL
        for (int v = 0; v < Vectors; ++v) scaled[r][v] = fma(scales.offset[v], splat(run(r).sum), scaled[r][v]);
      }
    }
    UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Floats scale = splat(run(r).scale);
      UNROLL
      for (int v = 0; v < Vectors; ++v) totals[r * stride + v] = fma(scaled[r][v], scale, totals[r * stride + v]);
    }
  }

 private:
  INLINE const Run& run(int row) const { return *reinterpret_cast<const Run*>(x_[row] + runs_); }

  const uint8_t* const* x_;
  int64_t runs_;
  Words sums_[Rows][Vectors];
};

// Reads ahead into the second-level cache at an even pace, so that memory is busy while the multipliers are.
class Prefetcher {
 public:
  Prefetcher(const void* from, int64_t bytes, int64_t calls)
      : next_(static_cast<const char*>(from)), step_(min(ceil_div(bytes, calls), kLineBytes)) {}

  INLINE void operator()() {
    prefetch_far(next_);
    next_ += step_;
  }

 private:
  const char* next_;
  int64_t step_;
};

// Cuts `count` into the fewest pieces of at most `limit`, all nearly equal, and calls function(first, size).
template <class Function>
INLINE void for_even_pieces(int count, int limit, Function function) {
  const int pieces = (count + limit - 1) / limit, size = count / pieces, larger = count % pieces;
  for (int piece = 0, first = 0; piece < pieces; first += size + (piece++ < larger)) {
    function(first, size + (piece < larger));
  }
}

}  // namespace qruntime::ISA
