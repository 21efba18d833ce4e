// What the Metal kernels share. MLX puts this before each kernel, whose signature it writes itself.
//
// A step is 8 neighbouring weights of a row, widened to float32. A SIMD group owns kRows rows, and its lanes take
// their steps in turn. So the order of a sum depends on the row's length alone: not on the batch, and not on whether
// the weights are BF16 or its lossless form.
//
// The code is C++14 without `bfloat`, atomics or threadgroup memory. Indices have 32 bits, which is enough for a
// buffer under 2 GiB. Nothing is loaded in units above 4 bytes, since that is all the alignment a slot promises.
namespace firewing {

#ifndef UNROLL
#define UNROLL _Pragma("clang loop unroll(full)")
#endif

enum : uint { kLanes = 32, kStep = 8, kRows = 4, kNowhere = 0xFFFFFFFFu };

// A kind is format + 32 * bits + 2048 * (the format of its scales).
enum : int {
  kF32, kBf16, kF16, kLossless, kAffine, kFp8, kTrellis, kMxfp4, kMxfp4Interleaved,
  kMxfp4Gguf, kQ8_0, kQ4_0, kQ5_0, kQ5_1, kQ4K, kQ5K, kQ6K, kIq4Nl, kIq4Xs, kNoMatrix
};

// A matrix, from its six-word place: rows, columns, log2 of the group, and the byte offsets of three parts.
struct Weights {
  uint rows, cols, group_shift;
  const device uint8_t* data;
  const device uint8_t* scales;
  const device uint8_t* biases;
};

inline Weights weights_at(const device uint8_t* bytes, const device uint* place) {
  return Weights{place[0], place[1], place[2], bytes + place[3], bytes + place[4], bytes + place[5]};
}

inline const device uint* words_at(const device uint8_t* bytes) { return reinterpret_cast<const device uint*>(bytes); }

template <int FORMAT>
inline float from_16_bits(uint bits) {
  return FORMAT == kBf16 ? as_type<float>(bits << 16) : float(as_type<half>(ushort(bits)));
}

template <int FORMAT>
inline float scale_at(const device uint8_t* part, uint i) {
  if (FORMAT == kF32) return as_type<float>(words_at(part)[i]);
  return from_16_bits<FORMAT>(reinterpret_cast<const device ushort*>(part)[i]);
}

inline float from_e4m3(uint code) {
  const uint size = code & 0x7Fu;
  const float value = size < 8u ? float(size) / 512.0f : as_type<float>(size == 0x7Fu ? 0x7FC00000u : (size + 960u) << 20);
  return (code & 0x80u) != 0u ? -value : value;
}

// The lossless form lists its exceptions by ascending position. A cursor is the next one that a lane will meet.
struct Cursor {
  uint index, position;
};

inline uint exception_count(Weights w) { return words_at(w.data)[4]; }
inline const device uint8_t* exception_list(Weights w) { return w.data + 64u + w.rows * (w.cols / 64u * 96u); }

inline Cursor cursor_at(Weights w, uint index) {
  return Cursor{index, index < exception_count(w) ? uint(words_at(exception_list(w))[index]) : uint(kNowhere)};
}

template <int KIND>
inline Cursor first_cursor(Weights w, uint position) {
  if (KIND != kLossless) return Cursor{0u, kNowhere};
  uint low = 0u, high = exception_count(w);
  while (low < high) {
    const uint middle = (low + high) / 2u;
    if (words_at(exception_list(w))[middle] < position) low = middle + 1u; else high = middle;
  }
  return cursor_at(w, low);
}

inline void lossless_step(Weights w, uint position, thread Cursor& cursor, thread float* values) {
  const device uint* table = words_at(w.data);
  const device uint* block = table + 16u + position / 64u * 24u;
  const uint step = position / 8u % 8u, stored = step % 4u * 2u + step / 4u;
  const uint t0 = table[0], t1 = table[1], t2 = table[2], t3 = table[3];
  uint highs[kStep];
  UNROLL for (uint i = 0; i < kStep; ++i) {
    const uint code = block[16u + stored % 4u * 2u + i / 4u] >> (i % 4u * 8u + stored / 4u * 4u);
    const uint four = (code & 8u) != 0u ? ((code & 4u) != 0u ? t3 : t2) : ((code & 4u) != 0u ? t1 : t0);
    highs[i] = four >> (code % 4u * 8u);
  }
  for (; cursor.position < position + kStep; cursor = cursor_at(w, cursor.index + 1u)) {
    const uint high = exception_list(w)[4u * exception_count(w) + cursor.index];
    UNROLL for (uint i = 0; i < kStep; ++i) highs[i] = cursor.position == position + i ? high : highs[i];
  }
  UNROLL for (uint i = 0; i < kStep; ++i)
    values[i] = as_type<float>(highs[i] << 24 | (block[stored * 2u + i / 4u] >> (i % 4u * 8u) & 255u) << 16);
}

inline uint bits_at(const device uint* words, uint bit) { return words[bit / 32u] >> bit % 32u | words[bit / 32u + 1u] << 1 << (31u - bit % 32u); }

// Code i of a step, in a little-endian bit stream.
template <uint BITS>
inline uint code_at(const device uint8_t* step, uint i) {
  const uint bit = i * BITS, mask = (1u << BITS) - 1u;
  if (BITS % 4u == 0u) return words_at(step)[bit / 32u] >> (bit % 32u) & mask;
  const uint spill = bit % 8u + BITS > 8u ? uint(step[bit / 8u + 1u]) << 8 : 0u;
  return (uint(step[bit / 8u]) | spill) >> (bit % 8u) & mask;
}

// In the form's own coordinates: the caller rotates the input or the result. A step's windows lie within 64 bits.
template <uint EIGHTHS>
inline void trellis_step(Weights w, uint row, uint col, thread float* values) {
  const uint first = row * (2u + w.cols / 64u * EIGHTHS), inside = first % 4u * 8u;
  const device uint* words = words_at(w.data) + first / 4u;
  const float scale = from_16_bits<kBf16>(bits_at(words, inside));
  const uint start = inside + 4u + col / kStep * EIGHTHS, low = bits_at(words, start), high = bits_at(words, start + 32u);
  UNROLL for (uint i = 0; i < kStep; ++i) {
    const uint bit = (i + 1u) * EIGHTHS / 8u;
    const uint window = bit < 32u ? low >> bit % 32u | high << 1 << (31u - bit % 32u) : high >> bit % 32u;
    const uint mixed = (window & 0xFFFu) * 0x74D192D7u ^ 0x80808080u, pairs = (mixed & 0x00FF00FFu) + (mixed >> 8 & 0x00FF00FFu);
    values[i] = (float((pairs + (pairs >> 16)) & 0xFFFFu) - 512.0f) * scale;
  }
}

// The low nibble of `code`, placed in a half so that the one subnormal value comes out right too.
inline float from_e2m1(uint code) { return from_16_bits<kF16>((code & 7u) << 9 | (code & 8u) << 12) * 16384.0f; }

// IQ4's sixteen levels, each plus 128.
inline float uneven(uint code) {
  const uint four = (code & 8u) != 0u ? ((code & 4u) != 0u ? 0xF1D9C5B5u : 0xA6998D81u) : ((code & 4u) != 0u ? 0x766A5D4Fu : 0x3F2D1801u);
  return float(four >> code % 4u * 8u & 255u) - 128.0f;
}

// Four bytes, loaded in the widest units that blocks of SIZE bytes are aligned to.
template <uint SIZE>
inline uint four_at(const device uint8_t* at) {
  if (SIZE % 4u == 0u) return words_at(at)[0];
  if (SIZE % 2u != 0u) return uint(at[0]) | uint(at[1]) << 8 | uint(at[2]) << 16 | uint(at[3]) << 24;
  const device ushort* halves = reinterpret_cast<const device ushort*>(at);
  return uint(halves[0]) | uint(halves[1]) << 16;
}

// Where a step of a GGUF block lies, and what it is multiplied by. nbs/ops/blocks.ipynb has the layouts.
// Its codes are in the eight bytes at `low`, from bit `low_shift` up, and their upper bits, if any, likewise at `high`.
struct BlockStep {
  uint low, low_shift, high, high_shift;
  float scale, bias;
};

template <int FORMAT>
inline BlockStep locate_step(const device uint8_t* block, uint col) {
  const uint group = col / 32u, pair = col % 16u, nibble = col / 16u % 2u * 4u;
  if (FORMAT == kMxfp4Gguf) return BlockStep{1u + pair, nibble, 0u, 0u, as_type<float>(uint(block[0]) << 23), 0.0f};
  const float d = scale_at<kF16>(block, FORMAT == kQ6K ? 104u : 0u);
  if (FORMAT == kQ8_0) return BlockStep{2u + col, 0u, 0u, 0u, d, -128.0f * d};
  if (FORMAT == kQ4_0) return BlockStep{2u + pair, nibble, 0u, 0u, d, -8.0f * d};
  if (FORMAT == kIq4Nl) return BlockStep{2u + pair, nibble, 0u, 0u, d, 0.0f};
  if (FORMAT == kQ5_0) return BlockStep{6u + pair, nibble, 2u + col / 8u, 0u, d, -16.0f * d};
  if (FORMAT == kQ5_1) return BlockStep{8u + pair, nibble, 4u + col / 8u, 0u, d, scale_at<kF16>(block, 1u)};
  if (FORMAT == kIq4Xs) {
    const uint scale = (words_at(block)[1] >> 4u * group & 15u) | (words_at(block)[0] >> (12u + 2u * group) & 48u);
    return BlockStep{8u + group * 16u + pair, nibble, 0u, 0u, d * (float(scale) - 32.0f), 0.0f};
  }
  if (FORMAT == kQ6K) {
    const float scale = d * (float(uint(block[192u + col / 16u]) ^ 128u) - 128.0f);
    return BlockStep{col / 128u * 64u + col % 64u, col / 64u % 2u * 4u, 128u + col / 128u * 32u + col % 32u, group % 4u * 2u, scale, -32.0f * scale};
  }
  const uint shift = group % 4u * 8u, a = words_at(block)[1] >> shift, b = words_at(block)[2] >> shift, c = words_at(block)[3] >> shift;
  const uint scale = group < 4u ? a & 63u : (c & 15u) | (a >> 2 & 48u), least = group < 4u ? b & 63u : (c >> 4 & 15u) | (b >> 2 & 48u);
  return BlockStep{(FORMAT == kQ4K ? 16u : 48u) + group / 2u * 32u + col % 32u, group % 2u * 4u, 16u + col % 32u, group,
                   d * float(scale), -scale_at<kF16>(block, 1u) * float(least)};
}

// Step number `step` of a matrix of GGUF blocks. Its codes are put together four at a time, a byte each.
template <int FORMAT>
inline void block_step(const device uint8_t* data, uint step, thread float* values) {
  enum : uint {
    kSize = FORMAT == kMxfp4Gguf ? 17 : FORMAT == kQ8_0 ? 34 : FORMAT == kQ5_0 ? 22 : FORMAT == kQ5_1 ? 24 : FORMAT == kQ4K ? 144
            : FORMAT == kQ5K ? 176 : FORMAT == kQ6K ? 210 : FORMAT == kIq4Xs ? 136 : 18,
    kSteps = kSize > 34 ? 32 : 4
  };
  const device uint8_t* block = data + step / kSteps * kSize;
  const BlockStep at = locate_step<FORMAT>(block, step % kSteps * kStep);
  UNROLL for (uint first = 0; first < kStep; first += 4u) {
    const uint low = four_at<kSize>(block + at.low + first);
    uint codes = FORMAT == kQ8_0 ? low ^ 0x80808080u : low >> at.low_shift & 0x0F0F0F0Fu;
    if (FORMAT == kQ5_0 || FORMAT == kQ5_1) codes |= (uint(block[at.high]) >> first & 15u) * 0x02040810u & 0x10101010u;
    if (FORMAT == kQ5K || FORMAT == kQ6K)
      codes |= (four_at<kSize>(block + at.high + first) >> at.high_shift & (FORMAT == kQ5K ? 0x01010101u : 0x03030303u)) << 4;
    UNROLL for (uint i = 0; i < 4u; ++i) {
      const uint code = codes >> 8u * i & 255u;
      const float level = FORMAT == kMxfp4Gguf ? from_e2m1(code) : FORMAT == kIq4Nl || FORMAT == kIq4Xs ? uneven(code) : float(code);
      values[first + i] = metal::fma(level, at.scale, at.bias);
    }
  }
}

// The step at [row, col]. `cursor` must not have passed it.
template <int KIND>
inline void load_step(Weights w, uint row, uint col, thread Cursor& cursor, thread float* values) {
  enum : int { kFormat = KIND % 32, kBits = KIND / 32 % 64, kScales = KIND / 2048 };
  const uint step = row * (w.cols / kStep) + col / kStep;
  if (KIND == kLossless) {
    lossless_step(w, step * kStep, cursor, values);
  } else if (int(kFormat) == kAffine) {
    const uint group = step >> (w.group_shift - 3u);
    const float scale = scale_at<kScales>(w.scales, group), bias = scale_at<kScales>(w.biases, group);
    const device uint8_t* codes = w.data + step * uint(kBits);
    UNROLL for (uint i = 0; i < kStep; ++i) values[i] = metal::fma(float(code_at<uint(kBits) % 16u>(codes, i)), scale, bias);
  } else if (int(kFormat) == kFp8) {
    const uint across = ((w.cols - 1u) >> w.group_shift) + 1u;
    const float scale = scale_at<kScales>(w.scales, (row >> w.group_shift) * across + (col >> w.group_shift));
    UNROLL for (uint i = 0; i < kStep; ++i) values[i] = from_e4m3(code_at<8u>(w.data + step * 8u, i)) * scale;
  } else if (int(kFormat) == kTrellis) {
    trellis_step<uint(kBits)>(w, row, col, values);
  } else if (KIND == kMxfp4 || KIND == kMxfp4Interleaved) {
    const uint at = KIND == kMxfp4 ? step : step + row * (w.cols / kStep), codes = words_at(w.data)[at];
    const float scale = as_type<float>(uint(w.scales[at / 4u]) << 23);
    UNROLL for (uint i = 0; i < kStep; ++i) values[i] = from_e2m1(codes >> 4u * i) * scale;
  } else if (int(kFormat) >= kMxfp4Gguf) {
    block_step<kFormat>(w.data, step, values);
  } else if (KIND == kF32) {
    UNROLL for (uint i = 0; i < kStep; ++i) values[i] = scale_at<kF32>(w.data, step * kStep + i);
  } else {
    const device uint* pairs = words_at(w.data) + step * 4u;
    UNROLL for (uint i = 0; i < kStep; ++i) values[i] = from_16_bits<kFormat>(pairs[i / 2u] >> (i % 2u * 16u));
  }
}

// totals[n * kRows + r] is row inputs[n] of x times row first + r of w, in every lane. All lanes must call this.
// A row past the end stands for the last one, which spares the loops a bound.
template <int KIND, int INPUTS>
inline void multiply(Weights w, uint first, const device float* x, thread const uint* inputs, uint lane,
                     thread float* totals) {
  Cursor cursors[kRows];
  Cursor cursor = first_cursor<KIND>(w, first * w.cols);
  UNROLL for (uint r = 0; r < kRows; ++r) {
    const uint start = metal::min(first + r, w.rows - 1u) * w.cols;
    while (KIND == kLossless && cursor.position < start) cursor = cursor_at(w, cursor.index + 1u);
    cursors[r] = cursor;
  }
  UNROLL for (uint i = 0; i < uint(INPUTS) * kRows; ++i) totals[i] = 0.0f;
  for (uint col = lane * kStep; col < w.cols; col += uint(kLanes) * kStep) {
    float given[INPUTS][kStep];
    UNROLL for (uint n = 0; n < uint(INPUTS); ++n) {
      UNROLL for (uint i = 0; i < kStep; ++i) given[n][i] = x[inputs[n] * w.cols + col + i];
    }
    UNROLL for (uint r = 0; r < kRows; ++r) {
      float values[kStep];
      load_step<KIND>(w, metal::min(first + r, w.rows - 1u), col, cursors[r], values);
      UNROLL for (uint n = 0; n < uint(INPUTS); ++n) {
        UNROLL for (uint i = 0; i < kStep; ++i) totals[n * kRows + r] = metal::fma(values[i], given[n][i], totals[n * kRows + r]);
      }
    }
  }
  UNROLL for (uint i = 0; i < uint(INPUTS) * kRows; ++i) totals[i] = metal::simd_sum(totals[i]);
}

// Adds a bias to what `multiply` gave. Its place is its byte offset, its format, and the step between its values or else 0.
template <int INPUTS>
inline void add_bias(const device uint8_t* bytes, const device uint* place, uint rows, uint first, thread float* totals) {
  if (place[2] == 0u) return;
  UNROLL for (uint r = 0; r < kRows; ++r) {
    const uint i = metal::min(first + r, rows - 1u) * place[2], format = place[1];
    const device uint8_t* part = bytes + place[0];
    const float bias = format == uint(kF32) ? scale_at<kF32>(part, i) : format == uint(kBf16) ? scale_at<kBf16>(part, i) : scale_at<kF16>(part, i);
    UNROLL for (uint n = 0; n < uint(INPUTS); ++n) totals[n * kRows + r] += bias;
  }
}

// Writes what `multiply` gave into rows `outputs` of out.
template <int INPUTS>
inline void store(uint rows, uint first, thread const float* totals, thread const uint* outputs, uint lane,
                  device float* out) {
  UNROLL for (uint n = 0; n < uint(INPUTS); ++n) {
    UNROLL for (uint r = 0; r < kRows; ++r) {
      if (lane == 0u && first + r < rows) out[outputs[n] * rows + first + r] = totals[n * kRows + r];
    }
  }
}

// A SIMD group's part in several products: its first row, and how many results belong to the matrices before.
struct Share {
  uint first, done, count, lane;
};

// Does the group's rows if they are of this matrix, and says so. If not, moves its share on to the next matrix.
template <int KIND, int INPUTS>
inline bool product(Weights w, thread Share& share, const device float* x, thread const uint* inputs, device float* out) {
  if (KIND == kNoMatrix) return true;
  if (share.first >= w.rows) {
    share.first -= (w.rows + kRows - 1u) / kRows * kRows, share.done += share.count * w.rows;
    return false;
  }
  float totals[INPUTS * kRows];
  multiply<KIND, INPUTS>(w, share.first, x, inputs, share.lane, totals);
  store<INPUTS>(w.rows, share.first, totals, inputs, share.lane, out + share.done);
  return true;
}

inline float lowest() { return as_type<float>(0xFF7FFFFFu); }

inline float sigmoid(float x) {
  const float small = metal::precise::exp(-metal::abs(x));
  return (x < 0.0f ? small : 1.0f) / (1.0f + small);
}

// Metal has no log1p, so a small term takes the series.
inline float log_add_exp(float a, float b) {
  const float t = metal::precise::exp(-metal::abs(a - b));
  return metal::max(a, b) + (t < 0.03f ? t * (1.0f - t * (0.5f - t * (1.0f / 3.0f - t / 4.0f))) : metal::precise::log(1.0f + t));
}

enum : int { kSilu = 1, kGeluTanh = 2, kClamped = 3 };

// Every gate is x * sigmoid(t). Written with tanh, GELU would overflow in Metal's fast library.
template <int GATE>
inline float gated(float x, float factor) {
  if (GATE == kClamped) x = metal::min(x, 7.0f), factor = metal::max(metal::min(factor, 7.0f), -7.0f) + 1.0f;
  return x * sigmoid(GATE == kSilu ? x : GATE == kClamped ? 1.702f * x : x * metal::fma(x * x, 0.0713548163f, 1.59576912f)) * factor;
}

// One value of a KV cache: a whole word, or the signed code from `bit` on times its scale.
template <int kBits>
inline float cached(uint word, uint bit, float scale) {
  return kBits == 32 ? as_type<float>(word) : float(as_type<int>(word << (32u - uint(kBits) - bit)) >> (32 - kBits)) * scale;
}

}  // namespace firewing
