// What each instruction set provides. Kernels neither allocate nor schedule: their callers own memory and threads.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "encoding.h"

namespace qruntime {

// Numbered as in describe.py.
enum class Activation { kNone, kRelu, kGelu, kGeluTanh, kQuickGelu, kSilu };

// How products are summed. Each 32-bit lane belongs to one output, and takes one word of x at a step.
enum class Arithmetic {
  kFloat,  // One fp32 value.
  kDot,    // Four bytes, into an int32 sum.
  kShort,  // Four bytes, into two int16 sums. For narrow codes on x86 without VNNI.
  kWide,   // Two int16 values, into an int32 sum. For 8-bit codes there, whose byte products would saturate.
};

// Columns in a word of x.
constexpr int64_t word_columns(Arithmetic a) { return a == Arithmetic::kFloat ? 1 : a == Arithmetic::kWide ? 2 : 4; }

// What x is, and the format that it is rounded through.
struct InputFormat {
  DType source;          // A float type, or `code` if x arrives quantized.
  DType code;            // int8, an fp8 type, or kNone to leave x in float.
  int64_t group;         // No larger than a row.
  bool one_scale;        // For all rows.
  int64_t rotation = 0;  // The size of the blocks in which x is rotated first.
};

// A run is a stretch of a row of int8 inputs along which neither the input's scale nor the weight's changes.
struct Run {
  uint32_t start;  // The first value of the integer sums: it cancels `Plan::excess`.
  float scale;
  float sum;  // Of the codes.
};

// Along a run, a float is a 31-bit integer times one power of two, and so the sum of four signed bytes in base 256.
// Values within 2^-6 of the run's largest are exact, and the others are off by under 2^-30 of that largest.
constexpr int kDigits = 4;

// The decisions for one weight encoding and one input format.
struct Plan {
  Encoding weight;
  InputFormat input;
  Arithmetic arithmetic;
  int64_t run;          // Columns in a run: a power of two from 16.
  int center;           // Integer sums are those of `code - center`.
  int excess;           // The bytes that get multiplied are `code - center + excess`.
  int64_t direct_rows;  // Up to so many rows, weights go straight from memory to the multipliers.
  // A prepared row of x is its values, padded with zeros to a whole block, and then its runs.
  int64_t runs_offset, row_bytes;
  // Above 0, x is float, and each row is prepared as kDigits rows of int8. That pays for up to so many rows.
  int64_t digit_rows = 0;
  bool on_matrix_unit = false;  // Whether AMX or i8mm takes the staged strips that have kFewestMatrixRows.

  // A table's values are multiplied as integers, whose unit goes into the scales of x.
  float input_factor() const { return run && weight.element.table ? weight.element.table->unit : 1; }

  // Whether one prepared row serves both plans.
  bool prepares_like(const Plan& other) const {
    const auto key = [](const Plan& p) {
      return std::tuple(p.input.source, p.input.code, p.input.group, p.input.one_scale, p.input.rotation, p.arithmetic,
                        p.run, p.excess, p.input_factor(), p.digit_rows > 0);
    };
    return key(*this) == key(other);
  }
};

// The limits of a strip.
constexpr int64_t kStripRows = 288;
constexpr int64_t kStripColumns = 64;
constexpr int64_t kFewestMatrixRows = 12;

// What a convolution adds to a strip. Its x is then [taps][rows] pointers to pixels.
struct Convolved {
  const Plan* pixel;
  const float* factors;     // [N], applied before the bias; or null.
  const uint8_t* residual;  // Like an output with its channels last; or null.
  Activation activation;
  // If the output has its channels first, `out` is its start, and these say where the strip's rows lie in it.
  int64_t pixels, first_row;
};

// One thread's piece of a product: some rows of x, times the rows of one matrix that give `columns` outputs.
struct Strip {
  const Plan* plan;
  Weight matrix;
  const uint8_t* const* x;  // Prepared rows.
  int64_t rows;
  int64_t first_column, columns;
  bool direct;
  const uint8_t* next_codes;  // What this thread is likely to need next.
  Values bias;                // [N]
  uint8_t* out;               // [rows][out_stride]
  DType out_type;
  int64_t out_stride;
  const Convolved* convolved = nullptr;
};

constexpr int64_t kGmmStripRows = 96;
constexpr int64_t kGmmStripOutputs = kGmmStripRows * kStripColumns;

// The same for quant_gmm. `rows` times `columns`, rounded up to kStripColumns, is at most kGmmStripOutputs.
struct GmmStrip {
  const Plan* plan;
  const int8_t* matrix;  // [K, N]
  const uint8_t* const* x;
  int64_t rows;
  int64_t first_column, columns;
  const int32_t* bias;       // [N], or null.
  const float* scale;        // [N]
  const float* token_scale;  // [rows], or null.
  Activation activation;
  uint8_t* out;  // [rows, N]
  DType out_type;
};

// Columns that `dequantize_panel` takes at once.
constexpr int64_t kDequantizeColumns = 256;

// (x - mean) / sqrt(variance + epsilon) * (weight + weight_offset) + bias, over `size` values.
struct Norm {
  int64_t size;
  Values weight, bias;  // Of one type.
  float epsilon, weight_offset;
  bool centered;  // Otherwise the mean is taken as zero.

  explicit operator bool() const { return size; }
};

constexpr int64_t kTilePositions = 64, kHeadPadding = 16;
constexpr float kLog2E = 1.44269504f;

// The cache of one KV head is a sequence of tiles. Each has keys [padded size][kTilePositions], so that a vector holds
// scores; then values [kTilePositions][padded size]; and for int8, the fp32 scales of the keys and of the values.
struct TileLayout {
  DType type;
  int64_t head_size;

  int64_t padded_size() const { return round_up(head_size, kHeadPadding); }
  int64_t values_offset() const { return padded_size() * kTilePositions * size_of(type); }
  int64_t scales_offset() const { return 2 * values_offset(); }
  int64_t bytes() const { return scales_offset() + (type == DType::kInt8 ? 2 * kTilePositions * sizeof(float) : 0); }
  // Floats in a query's result for a span: weighted sums of values, the greatest score, and the sum of the weights.
  int64_t partial_size() const { return padded_size() + kHeadPadding; }
};

// The limits of one call of `attend`, and of `merge_spans`.
constexpr int64_t kQueryRows = 48, kMostSpans = 64;

// One head of one token. Positions count from the first tile.
struct Query {
  const float* values;
  const float* bias;   // For each position, or null.
  int64_t begin, end;  // The positions that it sees.
  float* partial;
};

constexpr int64_t kGatheredPixels = 16;

struct Kernels {
  const char* name;
  bool has_dot;          // Whether one instruction sums four byte products exactly.
  bool unsigned_dot;     // Whether byte products take their weights unsigned.
  int64_t tile_columns;  // Strips are a multiple of this wide.
  int64_t chunk_words;   // Words of x that are multiplied with one staged chunk of weights.
  int64_t matrix_run;    // The shortest run that goes to a matrix unit, or 0 to use none.

  void (*widen)(const void* from, DType type, float* to, int64_t count);
  void (*narrow)(const float* from, void* to, DType type, int64_t count);

  // The least and the greatest value of each group; both are NaN if any value is.
  void (*find_ranges)(const float* values, int64_t count, int64_t group, float* low, float* high);
  // One stored code to a byte: the nearest to (value - offset) / scale. `offset` may be null.
  void (*encode)(const float* values, int64_t count, int64_t group, const float* scale, const float* offset,
                 Element element, uint8_t* codes);
  // Row `row` of a canonical matrix, whose `codes` come one to a byte. These two leave out the global scale.
  void (*dequantize_row)(const Weight& matrix, int64_t row, const uint8_t* codes, float* to);
  // From `column` on, into [kPanelRows][kDequantizeColumns].
  void (*dequantize_panel)(const Weight& matrix, int64_t panel, int64_t column, float* to);

  // `scales` are the row's static scales, or null. `scratch` holds a row of floats, padded to a whole block.
  void (*prepare_row)(const Plan& plan, const void* x, const float* scales, float* scratch, uint8_t* prepared);
  void (*multiply_strip)(const Strip& strip);
  void (*multiply_gmm_strip)(const GmmStrip& strip);

  // gate = activation(gate) * up. `up` may be null.
  void (*gate)(Activation activation, float* gate, const float* up, int64_t count);
  // sums += values * factor
  void (*add_scaled)(float* sums, const float* values, float factor, int64_t count);
  // values *= factor, and then cap * tanh(values / cap) unless the cap is zero.
  void (*scale_and_cap)(float* values, int64_t count, float factor, float cap);

  // These three may work in place.
  void (*normalize)(const Norm& norm, const float* from, float* to);
  void (*scale_channels)(const float* from, Values scales, float* to, int64_t count);
  void (*rotate)(const float* from, float* to, int64_t count, int64_t block_size);

  // values = 1 / sqrt(values + epsilon)
  void (*inverse_root)(float* values, int64_t count, float epsilon);
  // From [channels][stride] to fp32 [kGatheredPixels][to_stride], which has room for whole blocks of channels.
  void (*gather_pixels)(const void* from, DType type, int64_t stride, int64_t channels, int64_t pixels, float* to,
                        int64_t to_stride);

  // The rotary embedding, then a factor. Values i and `pairs + i` of a head make a pair; `angles` has the cosines
  // first.
  void (*turn_heads)(float* values, int64_t heads, int64_t head_size, const float* angles, int64_t pairs, float factor);
  void (*store_position)(const float* key, const float* value, const TileLayout& layout, uint8_t* tiles,
                         int64_t position);
  // Scores are powers of two. `mask` is zero for padding, or null.
  void (*attend)(const Query* queries, int count, const TileLayout& layout, const uint8_t* tiles, const uint8_t* mask);
  // From [heads][spans] partial results to [heads][head_size].
  void (*merge_spans)(const float* partials, int64_t heads, int64_t spans, int64_t head_size, Values sinks, float* out);
};

// Every instruction set in this build that the processor can run, best first. A matrix unit has to pass its trial.
std::vector<const Kernels*> supported_kernels();

// The best one that needs no more than the instruction set `cap`, or the best of all if `cap` is empty.
// Throws std::invalid_argument for a name that is not known.
const Kernels& choose_kernels(const std::string& cap);

}  // namespace qruntime
