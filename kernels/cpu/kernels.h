// The CPU kernels as plain functions on memory. Nothing here knows of MLX or Python.
//
// One rule holds for all of them: the operations that produce a row, and their order, depend on that
// row alone. Batch size, tiling, threads and a lossless change of weight format never move a bit (but see dots.h).
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "../metal/format_table.h"
#include "trellis.h"

namespace firewing {

using Index = std::ptrdiff_t;

enum class Activation { silu, sigmoid, softplus, exp, gelu_tanh, tanh, clamped_swiglu };

#define NAME(name, ...) name,
enum class Format { FIREWING_FORMATS(NAME, NAME) };
#undef NAME

// One line of the format table.
struct FormatInfo {
  const char* name;
  enum Values { floats, integers } values;
  Index weights, bytes;  // of a block
};

#define FORMAT(name, values, weights, bytes) {#name, FormatInfo::values, weights, bytes},
#define GGUF(name, type, weights, bytes) FORMAT(name, integers, weights, bytes)
inline constexpr FormatInfo kFormats[]{FIREWING_FORMATS(FORMAT, GGUF)};
#undef FORMAT
#undef GGUF

constexpr const FormatInfo& info_of(Format format) { return kFormats[int(format)]; }
constexpr bool is_plain(Format format) { return format == Format::f32 || format == Format::bf16 || format == Format::f16; }
constexpr bool is_quantized(Format format) { return info_of(format).values == FormatInfo::integers; }
static_assert(info_of(Format::trellis).weights == trellis::kBlock);

// Vector loads may run this far past a matrix, so its buffer must too.
constexpr Index kSlackBytes = 128;

// The lossless format, described in nbs/storage/formats/lossless.ipynb.
constexpr Index kLosslessHeaderBytes = 64, kLosslessBlock = info_of(Format::lossless).weights,
                kLosslessBlockBytes = info_of(Format::lossless).bytes;

// A row of a KV cache of 16 or 8 bits: its codes, padded to whole words, and a float32 scale for each group of them.
constexpr Index kKvGroup = 64;
constexpr Index kv_code_bytes(Index width, int bits) { return (width * bits + 31) / 32 * 4; }
constexpr Index kv_row_bytes(Index width, int bits) { return kv_code_bytes(width, bits) + (bits < 32) * 4 * ((width + kKvGroup - 1) / kKvGroup); }

// A code book, packed as nbs/ops/blocks.ipynb says: its levels, and then at most 2,048 entries of 16 bits.
constexpr Index kLevelBytes = 64, kCodeBookBytes = kLevelBytes + 2 * 2048;

// The weights that share a scale, in a microscaling format.
constexpr Index micro_group(Format format) { return format == Format::nvfp4 ? 16 : 32; }

// A weight matrix [rows, cols], in the format it has on disk.
struct Matrix {
  Format format;
  Index rows, cols;
  const uint8_t* data;
  const uint8_t* scales = nullptr;  // affine: [rows, cols / group]; fp8: one for each group x group block; microscaled: a byte each
  const uint8_t* biases = nullptr;  // affine
  Format scale_format = Format::bf16;
  int bits = 0, group = 0;  // trellis: the bits are those of eight weights
  Index exceptions = 0;  // lossless
  const uint8_t* code_book = nullptr;  // IQ1 to IQ3
};

struct Expert {
  Matrix gate, up, down;
  // What is added to the results of each, if it has data: one row of plain floats. If that is longer, every second one.
  Matrix gate_bias{}, up_bias{}, down_bias{};
};

struct AttentionShape {
  Index queries, heads, kv_heads, capacity, width;
  Index selected;  // listed keys per query; 0 when each query has a span
  int bits;        // of the KV cache
};

struct DeltaShape {
  Index rows, key_heads, value_heads, key_width, value_width;
};

// Every kernel, compiled for one instruction set. The notebooks under nbs/ops define what each computes.
// The inputs of a quantized matrix are rounded to so many `planes` of bytes, 1 or 2. With 0 they stay as they are.
struct Kernels {
  const char* name;
  void (*linear)(const float* x, Index rows, const Matrix& w, int planes, float* out);
  void (*linears)(const float* x, Index rows, const Matrix* const* matrices, Index count, int planes, float* const* outs);
  void (*add_scaled)(const float* a, const float* b, float factor, Index size, float* out);
  void (*matrix_rows)(const Matrix& w, const int32_t* ids, Index count, float* out);
  void (*expert_mlp)(const float* x, const std::vector<Expert>& experts, const int32_t* rows, const int32_t* chosen,
                     Index pairs, Activation gate, int planes, float* out);
  void (*mix)(const float* const* terms, const float* weights, Index rows, Index count, Index width, float* out);
  void (*route)(const float* logits, Index rows, Index experts, Index top, bool normalize, int32_t* indices,
                float* weights);
  void (*norm)(const float* x, Index groups, Index width, const float* gain, Index gain_size, float divisor, float eps,
               float* out);
  void (*activate)(const float* x, const float* factor, Index size, Activation kind, float* out);
  void (*row_dot)(const float* a, const float* b, Index rows, Index width, float* out);
  void (*rope)(const float* x, const float* cos, const float* sin, Index rows, Index heads, Index width, Index pairs,
               float* out);
  void (*attention)(const float* q, const uint8_t* keys, const uint8_t* values, const int32_t* visible, AttentionShape shape,
                    float scale, const float* sinks, float* out);
  void (*cache_rows)(const float* x, Index rows, Index heads, Index width, int bits, Index capacity, uint8_t* out);
  void (*select_keys)(const float* q, const float* blocks, Index rows, Index heads, Index width, Index first,
                      Index block_size, Index top, int32_t* out);
  void (*causal_conv)(const float* x, const float* taps, Index rows, Index width, Index count, Index dilation, float* out);
  void (*gated_delta)(const float* q, const float* k, const float* v, const float* decay, const float* beta,
                      const float* state, DeltaShape shape, float* out, float* new_state);
  void (*combine_rows)(const float* x, Index rows, const Matrix& w, float* out);
};

// The instruction sets this processor runs, fastest first. bf16dot, which rounds its inputs, comes after all others.
const std::vector<const Kernels*>& supported_kernels();

}  // namespace firewing
