// What each instruction set provides. Kernels neither allocate nor schedule: their callers own memory and threads.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "encoding.h"

namespace qruntime {

// Numbered as in describe.py. Only `Kernels::gate` takes those after kSilu.
enum class Activation {
  kNone,
  kRelu,
  kGelu,
  kGeluTanh,
  kQuickGelu,
  kSilu,
  kRelu2,
  kSigmoid,
  kSoftplus,
  kTanh,
  kSignedSqrt,
  kRelu6,
  kHardsigmoid,
  kHardswish
};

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
  DType source;               // A float type, or `code` if x arrives quantized.
  DType code;                 // int8, an fp8 type, or kNone to leave x in float.
  int64_t group;              // No larger than a row.
  bool one_scale;             // For all rows.
  int64_t rotation = 0;       // The size of the blocks in which x is rotated first.
  bool may_use_bf16 = false;  // Whether a float x and the weights may both be rounded to bf16.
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
  // Above 0, a row of float x has its values once more from here on, in bf16, for staged strips of kFewestBf16Rows.
  int64_t bf16_offset = 0;

  // A table's values are multiplied as integers, whose unit goes into the scales of x.
  float input_factor() const { return run && weight.element.table ? weight.element.table->unit : 1; }

  // Whether one prepared row serves both plans.
  bool prepares_like(const Plan& other) const {
    const auto key = [](const Plan& p) {
      return std::tuple(p.input.source, p.input.code, p.input.group, p.input.one_scale, p.input.rotation, p.arithmetic,
                        p.run, p.excess, p.input_factor(), p.digit_rows > 0, p.bf16_offset);
    };
    return key(*this) == key(other);
  }
};

// The limits of a strip.
constexpr int64_t kStripRows = 288;
constexpr int64_t kStripColumns = 64;
constexpr int64_t kFewestMatrixRows = 9, kFewestBf16Rows = 17;

// What a convolution adds to a strip. Its x is then [taps][rows] pointers to pixels.
struct Convolved {
  const Plan* pixel;
  const float* factors;     // [N], applied before the bias; or null.
  const uint8_t* residual;  // Like an output with its channels last; or null.
  Activation activation;
  // If the output has its channels first, `out` is its start, and these say where the strip's rows lie in it.
  int64_t pixels, first_row;
};

// One thread's piece of a matmul: some rows of x, times the rows of one matrix that give `columns` outputs.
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

// (x - mean) / sqrt(variance + epsilon) * scale * (weight + weight_offset) + bias, over `size` values.
struct Norm {
  int64_t size;
  Values weight, bias;  // Of one type. Without a weight there is no bias.
  float epsilon, weight_offset, scale;
  bool centered;  // Otherwise the mean is taken as zero.
};

constexpr int64_t kPagePositions = 64, kHeadPadding = 16;
constexpr float kLog2E = 1.44269504f;

// One KV head's share of a page. It has keys [padded key_dim][kPagePositions], so that a vector holds scores; then
// values [kPagePositions][padded value_dim]; and unless it is fp32, an fp32 scale for each key and for each value.
// In int16, the two numbers that one instruction multiplies and adds lie together: keys are [padded key_dim / 2]
// [kPagePositions][2], and values [kPagePositions / 2][padded value_dim][2].
struct PageLayout {
  DType type;  // fp32, fp16, int16 or int8.
  int64_t key_dim, value_dim;

  int64_t key_width() const { return round_up(key_dim, kHeadPadding); }
  int64_t value_width() const { return round_up(value_dim, kHeadPadding); }
  int64_t values_offset() const { return key_width() * kPagePositions * size_of(type); }
  int64_t scales_offset() const { return values_offset() + value_width() * kPagePositions * size_of(type); }
  int64_t bytes() const { return scales_offset() + (type == DType::kFloat32 ? 0 : 2 * kPagePositions * sizeof(float)); }
  // Floats in a query's partial result: weighted sums of values, the greatest score, and the sum of the weights.
  int64_t partial_size() const { return value_width() + kHeadPadding; }
};

// One KV head of one sequence.
struct HeadCache {
  PageLayout layout;
  uint8_t* memory;       // [page][layout.bytes()]
  const int32_t* table;  // The page of each kPagePositions.

  uint8_t* page_of(int64_t position) const { return memory + table[position / kPagePositions] * layout.bytes(); }
};

// The limit of one call of `attend`.
constexpr int64_t kQueryRows = 48;

// One head of one token.
struct Query {
  const void* values;  // fp32; or for int16 pages, what `round_query` wrote.
  float step;          // The unit of those.
  const float* bias;   // For each position, or null.
  int64_t begin, end;  // The positions that it sees.
  float* partial;
};

// A recurrent state lies as [head][block][key_dim][kStateColumns], so that a block stays in the first-level cache.
constexpr int64_t kStateColumns = 32;

// One token's inputs to one block of one head.
struct RecurrentToken {
  const float *q, *k, *v;
  float decay, beta;
  float* y;
  float* state;  // Where the block goes after this token. It may be where the block is.
};

constexpr int64_t kGatheredPixels = 16;

struct Kernels {
  const char* name;
  bool has_dot;          // Whether one instruction sums four byte products exactly.
  bool unsigned_dot;     // Whether byte products take their weights unsigned.
  int64_t tile_columns;  // Strips are a multiple of this wide.
  int64_t chunk_words;   // Words of x that are multiplied with one staged chunk of weights.
  int64_t matrix_run;    // The shortest run that goes to a matrix unit, or 0 to use none.
  bool has_bf16_tile;    // The processor may yet lack its instructions.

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

  // These may all work in place.
  // to = activation(gate) * up. `up` may be null.
  void (*gate)(Activation activation, const float* gate, const float* up, float* to, int64_t count);
  // to = base + values * factor. `base` may be null.
  void (*add_scaled)(const float* base, const float* values, float factor, float* to, int64_t count);
  void (*normalize)(const Norm& norm, const float* from, float* to);
  void (*scale_channels)(const float* from, Values scales, float* to, int64_t count);
  void (*rotate)(const float* from, float* to, int64_t count, int64_t block_size);

  // to[i] = the dot product of x with row i, where the rows are [count][width].
  void (*dot_rows)(const float* x, const float* rows, int64_t count, int64_t width, float* to);
  // values = 1 / sqrt(values + epsilon)
  void (*inverse_root)(float* values, int64_t count, float epsilon);
  // From [channels][stride] to fp32 [kGatheredPixels][to_stride], which has room for whole blocks of channels.
  void (*gather_pixels)(const void* from, DType type, int64_t stride, int64_t channels, int64_t pixels, float* to,
                        int64_t to_stride);

  // Values i and `pairs + i` of a head make a pair. The table has the cosines, and then the sines.
  void (*apply_rope)(const float* from, float* to, int64_t heads, int64_t head_dim, const float* table, int64_t pairs);
  void (*store_position)(const float* key, const float* value, const HeadCache& cache, int64_t position);
  // To `layout.key_width()` multiples of the step that it returns.
  float (*round_query)(const float* query, const PageLayout& layout, int16_t* to);
  // Writes each query's partial result. `mask` is zero for each hidden position, or null.
  void (*attend)(const Query* queries, int count, float scale, const HeadCache& cache, const uint8_t* mask);
  // Adds the partial result of the next positions to `sum`.
  void (*merge_partial)(float* sum, const float* next, const PageLayout& layout);
  // A sink is one more score, which takes its share of the softmax and gives no value. It may be null.
  void (*finish_partial)(const float* partial, const PageLayout& layout, const float* sink, float* out);

  // to = bias + the sum over the taps of rows[tap] * weights[tap], where the weights are [taps][stride].
  void (*convolve_row)(const float* const* rows, const float* weights, int64_t taps, int64_t stride, const float* bias,
                       float* to, int64_t count);
  // Takes one block of a state, which has `columns` in use, through some tokens.
  void (*recur)(const float* state, const RecurrentToken* tokens, int64_t count, int64_t key_dim, int64_t columns,
                bool delta);

  void (*search_rows)(const struct Search& search, const float* rows, float* scratch, float* steps, float* offsets);

  const struct ImageKernels* images;
};

// Every instruction set in this build that the processor can run, best first. A matrix unit has to pass its trial.
std::vector<const Kernels*> supported_kernels();

// The best one that needs no more than the instruction set `cap`, or the best of all if `cap` is empty.
// Throws std::invalid_argument for a name that is not known.
const Kernels& choose_kernels(const std::string& cap);

}  // namespace qruntime
