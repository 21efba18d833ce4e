// A decoder for each weight format. nbs/ops/weights.ipynb has the layouts.
//
// A decoder gives a *part*: 8 weights of a row, as levels with one scale and one bias. A lane takes a
// *step* of 1, 4 or 8 parts in an unrolled loop. There every position is a constant, and the compiler works out only
// once what the parts share, such as a scale.
//
// On Apple's ALU a shift, a conversion or an integer multiplication takes 4 cycles, and a mask or a float operation 1.
// So a code stays where it is in its word, and becomes a float's mantissa. tests/ops/test_cycles.py counts the result.
namespace firewing {

enum : uint { kPart = 8, kNowhere = 0xFFFFFFFFu };

// Each format of the table is a constant, such as k_bf16.
#define FIREWING_NAME(name, values, weights, bytes) k_##name,
enum : int { FIREWING_FORMATS(FIREWING_NAME, FIREWING_NAME) kNoMatrix };

// A matrix's kind is compiled in: a byte each for its format, its bit width and the format of its scales, then four
// bits for the parts of a step, and one for whether its levels may be rounded.
template <int KIND>
struct Kind {
  enum : int { kFormat = KIND % 256, kBits = KIND >> 8 & 255, kScales = KIND >> 16 & 255, kRounded = KIND >> 28 };
  enum : uint { kStep = (KIND >> 24 & 15) * kPart };
};

template <int KIND>
constexpr bool has_format(int format) { return int(Kind<KIND>::kFormat) == format; }

// Where a part's weight i lies in its step. Parts follow each other, but in GGUF's MXFP4 one is the nibbles of four bytes.
template <int KIND>
INLINE uint column_of(uint within, uint i) { return has_format<KIND>(k_mxfp4_gguf) ? within / 2u + i % 4u + i / 4u * 16u : within + i; }

// The size of a GGUF block. Other formats have none.
template <int FORMAT>
struct Block {
  enum : uint { kWeights = kPart, kBytes = 0 };
};

#define FIREWING_SKIP(name, values, weights, bytes)
#define FIREWING_BLOCK(name, type, weights, bytes) template <> struct Block<k_##name> { enum : uint { kWeights = weights, kBytes = bytes }; };
FIREWING_FORMATS(FIREWING_SKIP, FIREWING_BLOCK)

// A matrix, from its seven-word place: rows, columns, log2 of the group and of a team, and the byte offsets of its data.
struct Weights {
  uint rows, cols, group_shift, team_shift;
  const device uint8_t* data;
  const device uint8_t* scales;
  const device uint8_t* biases;
};

INLINE Weights weights_at(const device uint8_t* bytes, const device uint* place) {
  return Weights{place[0], place[1], place[2], place[3], bytes + place[4], bytes + place[5], bytes + place[6]};
}

struct Part {
  bool biased;
  float scale, bias, levels[kPart];
};

INLINE Part scaled(float scale) { return Part{false, scale, -0.0f, {}}; }
INLINE Part scaled(float scale, float bias) { return Part{true, scale, bias, {}}; }

INLINE const device ushort* halves_at(const device uint8_t* bytes) { return reinterpret_cast<const device ushort*>(bytes); }
INLINE const device uint* words_at(const device uint8_t* bytes) { return reinterpret_cast<const device uint*>(bytes); }

template <int FORMAT>
INLINE float from_16_bits(uint bits) {
  return FORMAT == k_bf16 ? as_type<float>(bits << 16) : float(as_type<half>(ushort(bits)));
}

template <int FORMAT>
INLINE float scale_at(const device uint8_t* part, uint i) {
  if (FORMAT == k_f32) return as_type<float>(words_at(part)[i]);
  return from_16_bits<FORMAT>(halves_at(part)[i]);
}

INLINE float power(uint n) { return as_type<float>((127u + n) << 23); }

// A word of codes in two views, each with every bit of a float's exponent set. The mantissa of `low` has bits 0 to 22
// of the word, and that of `high` bits 9 to 31.
struct Word {
  uint low, high;
};

INLINE Word word_of(uint bits) { return Word{bits | 0x7F800000u, bits >> 9 | 0x7F800000u}; }

// 2^(23 - at), plus the code at bit `at` of a view, all times 2^up. One mask picks both the code and the exponent.
INLINE float lifted(uint view, uint at, uint bits, uint up = 0u) { return as_type<float>(view & (((1u << bits) - 1u) << at | (150u - at + up) << 23)); }

// The code of at most 12 bits at bit `at` of a word, less `zero`.
INLINE float code_in(Word word, uint at, uint bits, float zero = 0.0f) {
  const bool high = at + bits > 23u;
  return lifted(high ? word.high : word.low, at - high * 9u, bits) - (power(23u - at + high * 9u) + zero);
}

// The same in a little-endian stream, where a code may go on in the next word.
INLINE float code_at(thread const Word* words, uint at, uint bits) {
  const uint low = 32u - at % 32u;
  if (bits <= low) return code_in(words[at / 32u], at % 32u, bits);
  return lifted(words[at / 32u + 1u].low, 0u, bits - low, low) - (power(23u + low) + power(low)) + lifted(words[at / 32u].high, 23u - low, low);
}

// Adding this rounds a float of less than 2^22 to a whole number.
INLINE float rounder() { return 12582912.0f; }

// Two small floats, placed as halves with their signs next to their exponents. A carry takes each sign to the top.
// Subnormal values come out right, and a float32 operation reads a half at no cost.
template <uint BITS, uint SIGN>
INLINE half2 halves_of(uint placed) {
  const uint sign = 0x10001u << SIGN, size = sign - (sign >> (BITS - 1u));
  return as_type<half2>(((placed & (sign | size)) + (0x80008000u - sign)) & (0x80008000u | size));
}

// MXFP4's nibbles come as 2^-14 of their values. So a block with a scale above 2^113 is not finite.
INLINE Part e2m1_scaled(uint exponent) { return scaled(as_type<float>(exponent << 23) * 16384.0f); }

// FP8's come as 2^-8 of theirs, and its largest code is NaN.
INLINE float e4m3_level(half code) { return metal::abs(float(code)) > 1.75f ? as_type<float>(0x7FC00000u) : float(code); }

// The lossless format lists its exceptions by ascending position. A cursor is the next one that a lane will meet.
struct Cursor {
  uint index, position;
};

INLINE uint exception_count(Weights w) { return words_at(w.data)[4]; }
INLINE const device uint8_t* exception_list(Weights w) { return w.data + 64u + w.rows * (w.cols / 64u * 96u); }

INLINE Cursor cursor_at(Weights w, uint index) {
  return Cursor{index, index < exception_count(w) ? uint(words_at(exception_list(w))[index]) : uint(kNowhere)};
}

template <int KIND>
INLINE Cursor first_cursor(Weights w, uint position) {
  if (!has_format<KIND>(k_lossless)) return Cursor{0u, kNowhere};
  uint low = 0u, high = exception_count(w);
  while (low < high) {
    const uint middle = (low + high) / 2u;
    if (words_at(exception_list(w))[middle] < position) low = middle + 1u; else high = middle;
  }
  return cursor_at(w, low);
}

INLINE Part lossless_part(Weights w, uint position, thread Cursor& cursor) {
  const device uint* table = words_at(w.data);
  const device uint* block = table + 16u + position / 64u * 24u;
  const uint part = position / 8u % 8u, stored = part % 4u * 2u + part / 4u;
  const uint t0 = table[0], t1 = table[1], t2 = table[2], t3 = table[3];
  uint highs[kPart];
  UNROLL for (uint i = 0; i < kPart; ++i) {
    const uint codes = block[16u + stored % 4u * 2u + i / 4u] >> stored / 4u * 4u, one = 1u << i % 4u * 8u;
    const uint four = (codes & 8u * one) != 0u ? ((codes & 4u * one) != 0u ? t3 : t2) : ((codes & 4u * one) != 0u ? t1 : t0);
    highs[i] = four << ((~codes << 3 & 0x18181818u) >> i % 4u * 8u & 24u) & 0xFF000000u;
  }
  for (; cursor.position < position + kPart; cursor = cursor_at(w, cursor.index + 1u)) {
    const uint high = uint(exception_list(w)[4u * exception_count(w) + cursor.index]) << 24;
    UNROLL for (uint i = 0; i < kPart; ++i) highs[i] = cursor.position == position + i ? high : highs[i];
  }
  Part found = scaled(1.0f);
  UNROLL for (uint i = 0; i < kPart; ++i) {
    const uint lows = block[stored * 2u + i / 4u];
    found.levels[i] = as_type<float>(highs[i] | ((i % 4u == 3u ? lows >> 8 : lows << (16u - i % 4u * 8u)) & 0xFF0000u));
  }
  return found;
}

// A 256th of the sum of the four signed bytes of a window's hash, from the carries of that multiplication, which float
// operations can round out. nbs/ops/metal_matmul.ipynb derives it.
template <int ROUNDED>
INLINE float trellis_level(float window) {
  const float by[4] = {-0.16015622f, -0.42640686f, -0.18135315f, 0.45632288f}, ahead[3] = {6374.0f, 2397.0f, 5645.0f};
  const float start = 8437760.0f;  // 2^23 (1 + 1.5 / 256), so that times 1 + 2^-23 it has the fraction 1.5 / 256
  float carries = start, floors = rounder();
  UNROLL for (uint k = 0; k < 4u; ++k) carries = metal::fma(window, by[k], carries);
  if (ROUNDED != 0) return metal::fma(window, -0.31159344f, metal::fma(carries, -1.00000012f, start + 1.0f));
  UNROLL for (uint k = 0; k < 3u; ++k) floors = metal::fma(window + ahead[k] / 2048.0f, by[k], floors);
  return metal::fma(metal::fma(window, -79.0f, floors - rounder()), 1.0f / 256.0f, start - carries);
}

// In the format's own coordinates: the caller rotates the input or the result. A row starts at any byte, so a step's
// words are first shifted into line, from the odd bit at or before its first window. So the shift is never 0 or 32.
template <uint EIGHTHS, int ROUNDED>
INLINE Part trellis_part(Weights w, uint row, uint col, uint within) {
  enum : uint { kFirst = EIGHTHS / 8u, kEarly = 1u - kFirst % 2u, kWords = (kEarly + 4u * EIGHTHS + 12u - kFirst + 31u) / 32u };
  const uint first = row * (2u + w.cols / 64u * EIGHTHS), start = first % 4u * 8u + (4u + kFirst - kEarly + col / 32u * (4u * EIGHTHS));
  const device uint* stream = words_at(w.data) + first / 4u + start / 32u;
  Word words[kWords];
  UNROLL for (uint i = 0; i < kWords; ++i) words[i] = word_of(stream[i] >> start % 32u | stream[i + 1u] << (0u - start) % 32u);
  Part found = scaled(256.0f * from_16_bits<k_bf16>(uint(w.data[first]) | uint(w.data[first + 1u]) << 8));
  UNROLL for (uint i = 0; i < kPart; ++i)
    found.levels[i] = trellis_level<ROUNDED>(code_at(words, kEarly + (within + i + 1u) * EIGHTHS / 8u - kFirst, 12u));
  return found;
}

// Four bytes of a GGUF block, loaded in the widest units that such blocks are aligned to.
template <int FORMAT>
INLINE uint four_at(const device uint8_t* at) {
  return uint(Block<FORMAT>::kBytes) % 4u == 0u ? uint(words_at(at)[0]) : uint(halves_at(at)[0]) | uint(halves_at(at)[1]) << 16;
}

// The eight codes of a part, one in each byte: `bits` bits from bit `at` up.
struct Codes {
  uint first, second, at, bits;
};

template <int FORMAT>
INLINE Codes codes_at(const device uint8_t* bytes, uint at, uint bits) { return Codes{four_at<FORMAT>(bytes), four_at<FORMAT>(bytes + 4u), at, bits}; }

// Of 32 codes in 16 bytes, the first half are the low nibbles.
template <int FORMAT>
INLINE Codes nibbles_at(const device uint8_t* bytes, uint within) { return codes_at<FORMAT>(bytes + within % 16u, within / 16u % 2u * 4u, 4u); }

// Codes with more bits on top. Only here may `at` vary from lane to lane.
INLINE Codes joined(Codes low, Codes high) {
  const uint lows = ((1u << low.bits) - 1u) * 0x01010101u, highs = ((1u << high.bits) - 1u) * 0x01010101u;
  return Codes{(low.first >> low.at & lows) | (high.first >> high.at & highs) << low.bits,
               (low.second >> low.at & lows) | (high.second >> high.at & highs) << low.bits, 0u, low.bits + high.bits};
}

// One multiplication sends four fifth bits to their bytes.
INLINE Codes with_fifth_bits(Codes low, uint bits) { return joined(low, Codes{(bits & 15u) * 0x00204081u, (bits >> 4) * 0x00204081u, 0u, 1u}); }

INLINE Part with_levels(Part found, Codes codes, float zero = 0.0f) {
  const Word first = word_of(codes.first), second = word_of(codes.second);
  UNROLL for (uint i = 0; i < kPart; ++i) found.levels[i] = code_in(i < 4u ? first : second, i % 4u * 8u + codes.at, codes.bits, zero);
  return found;
}

// IQ4's sixteen levels are the whole numbers nearest to a quartic.
INLINE Part with_uneven_levels(Part found, Codes codes) {
  found = with_levels(found, codes, 5.0f);
  UNROLL for (uint i = 0; i < kPart; ++i) {
    const float u = found.levels[i], slope = metal::fma(metal::fma(metal::fma(0.0014862187f, u, 0.064348766f), u, -0.6702846f), u, 13.537867f);
    found.levels[i] = metal::fma(slope, u, rounder()) - (rounder() + 35.0f);
  }
  return found;
}

// One decoder for each GGUF type: the part at column `within` of a block's step `step`. A block of 32 weights is one
// step, and a block of 256 is four. Those with a code book are in code_books.h.
template <int FORMAT>
INLINE Part block_part(const device uint8_t* block, uint step, uint within) { return scaled(0.0f); }

// These blocks start at any byte. One multiplication places both nibbles of a byte.
template <>
INLINE Part block_part<k_mxfp4_gguf>(const device uint8_t* block, uint step, uint within) {
  Part found = e2m1_scaled(block[0]);
  UNROLL for (uint i = 0; i < 4u; ++i) {
    const half2 pair = halves_of<4, 12>(uint(block[1u + within / 2u + i]) * (1u << 9 | 1u << 21));
    found.levels[i] = float(pair.x), found.levels[i + 4u] = float(pair.y);
  }
  return found;
}

template <>
INLINE Part block_part<k_q8_0>(const device uint8_t* block, uint step, uint within) {
  const Codes codes = codes_at<k_q8_0>(block + 2u + within, 0u, 8u);
  return with_levels(scaled(scale_at<k_f16>(block, 0u)), Codes{codes.first ^ 0x80808080u, codes.second ^ 0x80808080u, 0u, 8u}, 128.0f);
}

template <>
INLINE Part block_part<k_q4_0>(const device uint8_t* block, uint step, uint within) {
  return with_levels(scaled(scale_at<k_f16>(block, 0u)), nibbles_at<k_q4_0>(block + 2u, within), 8.0f);
}

template <>
INLINE Part block_part<k_q4_1>(const device uint8_t* block, uint step, uint within) {
  return with_levels(scaled(scale_at<k_f16>(block, 0u), scale_at<k_f16>(block, 1u)), nibbles_at<k_q4_1>(block + 4u, within));
}

template <>
INLINE Part block_part<k_iq4_nl>(const device uint8_t* block, uint step, uint within) {
  return with_uneven_levels(scaled(scale_at<k_f16>(block, 0u)), nibbles_at<k_iq4_nl>(block + 2u, within));
}

template <>
INLINE Part block_part<k_q5_0>(const device uint8_t* block, uint step, uint within) {
  return with_levels(scaled(scale_at<k_f16>(block, 0u)), with_fifth_bits(nibbles_at<k_q5_0>(block + 6u, within), block[2u + within / 8u]), 16.0f);
}

template <>
INLINE Part block_part<k_q5_1>(const device uint8_t* block, uint step, uint within) {
  const Codes codes = with_fifth_bits(nibbles_at<k_q5_1>(block + 8u, within), block[4u + within / 8u]);
  return with_levels(scaled(scale_at<k_f16>(block, 0u), scale_at<k_f16>(block, 1u)), codes);
}

// Codes as subnormal halves, two to a mask: 2^(at - 24) of their values. `at` may vary from lane to lane.
INLINE Part with_small_levels(Part found, Codes codes) {
  UNROLL for (uint k = 0; k < 4u; ++k) {
    const half2 pair = as_type<half2>((k < 2u ? codes.first : codes.second) >> k % 2u * 8u & ((1u << codes.bits) - 1u) * 0x10001u << codes.at);
    found.levels[k / 2u * 4u + k % 2u] = float(pair.x), found.levels[k / 2u * 4u + k % 2u + 2u] = float(pair.y);
  }
  return found;
}

template <>
INLINE Part block_part<k_q2_k>(const device uint8_t* block, uint step, uint within) {
  const Codes codes = codes_at<k_q2_k>(block + step / 2u * 32u + (16u + within % 32u), step % 2u * 4u + within / 32u * 2u, 2u);
  const Word factors = word_of(words_at(block)[step]);
  const float scale = scale_at<k_f16>(block, 40u) * power(24u - codes.at) * code_in(factors, within / 16u * 8u, 4u);
  return with_small_levels(scaled(scale, -scale_at<k_f16>(block, 41u) * code_in(factors, within / 16u * 8u + 4u, 4u)), codes);
}

// A code whose third bit is clear is 4 less than its first two.
template <>
INLINE Part block_part<k_q3_k>(const device uint8_t* block, uint step, uint within) {
  const Codes low = codes_at<k_q3_k>(block + step / 2u * 32u + (32u + within % 32u), step % 2u * 4u + within / 32u * 2u, 2u);
  const Codes high = codes_at<k_q3_k>(block + within % 32u, 2u * step + within / 32u, 1u);
  const uint nibbles = four_at<k_q3_k>(block + step % 2u * 4u + 96u) >> step / 2u * 4u, tops = four_at<k_q3_k>(block + 104u) >> 2u * step;
  const Word scales = word_of((nibbles & 0x0F0F0F0Fu) | (tops & 0x03030303u) << 4);
  Part found = with_small_levels(scaled(scale_at<k_f16>(block, 54u) * power(24u - low.at) * code_in(scales, within / 16u * 8u, 6u, 32.0f)), low);
  const Part clear = with_small_levels(found, Codes{~high.first, ~high.second, high.at, 1u});
  UNROLL for (uint i = 0; i < kPart; ++i) found.levels[i] = metal::fma(clear.levels[i], -power(2u + low.at - high.at), found.levels[i]);
  return found;
}

// Q4_K and Q5_K give each 32 weights a 6-bit multiple of the block's scale, and one of its bias. A step has two of each.
INLINE Part with_six_bit_factors(const device uint8_t* block, uint step, uint within, Codes codes) {
  const device ushort* pairs = halves_at(block) + step % 2u;
  const uint a = pairs[2], b = pairs[4], c = pairs[6], at = within / 32u * 8u;
  const uint late_scales = (c & 0x0F0Fu) | (a >> 2 & 0x3030u), late_biases = (c >> 4 & 0x0F0Fu) | (b >> 2 & 0x3030u);
  const Word scales = word_of(step < 2u ? a : late_scales), biases = word_of(step < 2u ? b : late_biases);
  return with_levels(scaled(scale_at<k_f16>(block, 0u) * code_in(scales, at, 6u), -scale_at<k_f16>(block, 1u) * code_in(biases, at, 6u)), codes);
}

template <>
INLINE Part block_part<k_q4_k>(const device uint8_t* block, uint step, uint within) {
  return with_six_bit_factors(block, step, within, codes_at<k_q4_k>(block + step * 32u + (16u + within % 32u), within / 32u * 4u, 4u));
}

template <>
INLINE Part block_part<k_q5_k>(const device uint8_t* block, uint step, uint within) {
  const Codes low = codes_at<k_q5_k>(block + step * 32u + (48u + within % 32u), within / 32u * 4u, 4u);
  const Codes high = codes_at<k_q5_k>(block + 16u + within % 32u, 0u, 8u);
  return with_six_bit_factors(block, step, within, joined(low, Codes{high.first >> 2u * step, high.second >> 2u * step, within / 32u, 1u}));
}

template <>
INLINE Part block_part<k_q6_k>(const device uint8_t* block, uint step, uint within) {
  const float scale = scale_at<k_f16>(block, 104u) * code_in(word_of((block + step * 4u)[192u + within / 16u] ^ 128u), 0u, 8u, 128.0f);
  const Codes low = codes_at<k_q6_k>(block + step / 2u * 64u + within, step % 2u * 4u, 4u);
  const Codes high = codes_at<k_q6_k>(block + step / 2u * 32u + (128u + within % 32u), 0u, 8u);
  return with_levels(scaled(scale), joined(low, Codes{high.first >> low.at, high.second >> low.at, within / 32u * 2u, 2u}), 32.0f);
}

template <>
INLINE Part block_part<k_iq4_xs>(const device uint8_t* block, uint step, uint within) {
  const float low = code_in(word_of(block[4u + step]), within / 32u * 4u, 4u);
  const float high = code_in(word_of(uint(halves_at(block)[1]) >> 4u * step), within / 32u * 2u, 2u, 2.0f);
  const Part found = scaled(scale_at<k_f16>(block, 0u) * metal::fma(high, 16.0f, low));
  return with_uneven_levels(found, nibbles_at<k_iq4_xs>(block + step * 32u + (8u + within / 32u * 16u), within));
}

// The part at column `within` of the step at [row, col]. `cursor` must not have passed it.
template <int KIND>
INLINE Part part_at(Weights w, uint row, uint col, uint within, thread Cursor& cursor) {
  enum : int { kFormat = Kind<KIND>::kFormat, kBits = Kind<KIND>::kBits, kScales = Kind<KIND>::kScales };
  enum : uint { kWeights = Block<kFormat>::kWeights, kBytes = Block<kFormat>::kBytes };
  if (has_format<KIND>(k_lossless)) return lossless_part(w, row * w.cols + col, cursor);
  if (has_format<KIND>(k_trellis)) return trellis_part<has_format<KIND>(k_trellis) ? uint(kBits) : 32u, Kind<KIND>::kRounded>(w, row, col, within);
  if (kBytes != 0u) return block_part<kFormat>(w.data + (row * (w.cols / kWeights * kBytes) + col / kWeights * kBytes), col % kWeights / 64u, within);
  Part found = scaled(1.0f);
  if (has_format<KIND>(k_affine)) {
    const uint group = row * (w.cols >> w.group_shift) + (col >> w.group_shift);
    Word words[kBits + 1];
    UNROLL for (uint i = 0; i < kBits; ++i) words[i] = word_of((words_at(w.data) + (row * (w.cols / 32u * kBits) + col / 32u * kBits))[i]);
    found = scaled(scale_at<kScales>(w.scales, group), scale_at<kScales>(w.biases, group));
    UNROLL for (uint i = 0; i < kPart; ++i) found.levels[i] = code_at(words, (within + i) * kBits, kBits);
  } else if (has_format<KIND>(k_mxfp4) || has_format<KIND>(k_mxfp4_interleaved) || has_format<KIND>(k_nvfp4)) {
    const uint block = row * (w.cols / (has_format<KIND>(k_mxfp4_interleaved) ? 16u : 32u)) + col / 32u;
    if (has_format<KIND>(k_nvfp4)) found = scaled(256.0f * 16384.0f * e4m3_level(halves_of<8, 14>(uint((w.scales + block * 2u)[within / 16u]) << 7).x));
    else found = e2m1_scaled(w.scales[block]);
    const uint word = (words_at(w.data) + block * 4u)[within / kPart];
    UNROLL for (uint i = 0; i < 4u; ++i) {
      const half2 pair = halves_of<4, 12>(i < 3u ? word << (9u - 4u * i) : word >> 3);
      found.levels[i] = float(pair.x), found.levels[i + 4u] = float(pair.y);
    }
  } else if (has_format<KIND>(k_fp8) || has_format<KIND>(k_mxfp8)) {
    const uint across = ((w.cols - 1u) >> w.group_shift) + 1u;
    if (has_format<KIND>(k_mxfp8)) found = scaled(256.0f * as_type<float>(uint(w.scales[row * (w.cols / 32u) + col / 32u]) << 23));
    else found = scaled(256.0f * scale_at<kScales>(w.scales, (row >> w.group_shift) * across + (col >> w.group_shift)));
    UNROLL for (uint i = 0; i < 4u; ++i) {
      const uint word = words_at(w.data + (row * w.cols + col))[i / 2u];
      const half2 pair = halves_of<8, 14>(i % 2u == 0u ? word << 7 : word >> 1);
      found.levels[i + i / 2u * 2u] = e4m3_level(pair.x), found.levels[i + i / 2u * 2u + 2u] = e4m3_level(pair.y);
    }
  } else if (has_format<KIND>(k_f32)) {
    UNROLL for (uint i = 0; i < kPart; ++i) found.levels[i] = as_type<float>((words_at(w.data) + (row * w.cols + col))[i]);
  } else {
    const device uint* pairs = words_at(w.data) + (row * (w.cols / 2u) + col / 2u);
    UNROLL for (uint i = 0; i < kPart; ++i) {
      const uint pair = pairs[i / 2u];
      if (has_format<KIND>(k_bf16)) found.levels[i] = as_type<float>(i % 2u != 0u ? pair & 0xFFFF0000u : pair << 16);
      else found.levels[i] = float(i % 2u != 0u ? as_type<half2>(pair).y : as_type<half2>(pair).x);
    }
  }
  return found;
}

INLINE float weight_of(Part part, uint i) { return metal::fma(part.levels[i], part.scale, part.bias); }

}  // namespace firewing
