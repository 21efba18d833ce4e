// One unpacker for each quantized format. nbs/ops/blocks.ipynb and nbs/storage/formats describe the layouts.
//
// An unpacker reads kLanes rows side by side, a row to each lane, so it is written as if for one row and 32-bit words.
// `unpack(rows, col, groups, use)` takes up to a span of columns, and calls use(factors, codes) for each group of 32 in turn.
// codes(j) has the group's weights 4j to 4j + 3, a byte each. A weight is (code - zero) * scale + bias.

constexpr Index kSpan = 256, kQuads = kGroup / 4;
constexpr uint32_t kEachByte = 0x01010101;

// All that the matmul needs to know of a format.
struct Coding {
  int top, zero;  // the largest code, and the one that stands for nothing
  bool biased = false;
  bool halved = false;  // each 16 weights have their own factors
  bool paired = false;  // of each 8 weights the even ones come first, as the low nibbles of a word do
  constexpr int scale(int half) const { return halved * half * (1 + biased); }  // its place among the factors; a bias follows it
};

using Factors = std::array<Vec, 4>;

// Rows of a matrix from `first` on, or with a `step` of 0 the same row in every lane.
struct Rows {
  const Matrix& w;
  Index first, step;
  INLINE Across of(const uint8_t* part, Index stride, Index offset) const { return {part + first * stride + offset, step * stride}; }
};

INLINE Bits nibbles(Bits words, bool high) { return words >> 4 * high & 15 * kEachByte; }
INLINE Bits byte_of(Bits words, int byte) { return words >> 8 * byte & 255; }
INLINE Vec signed_byte(Bits words, int byte) { return to_float(Ints(words << (24 - 8 * byte)) >> 24); }
INLINE Bits moved(Bits words, int from, int to) { return from < to ? words << (to - from) : words >> (from - to); }
INLINE Bits select(uint32_t mask, Bits a, Bits b) { return (a & mask) | (b & ~mask); }

// The four codes at the bottom of a word, a byte each.
template <int kBits>
INLINE Bits spread(Bits four) {
  const Bits pairs = select(0xFFFF, four, four << (16 - 2 * kBits));
  return select(0x00FF00FF, pairs, pairs << (8 - kBits)) & ((1 << kBits) - 1) * kEachByte;
}

// codes(j) of a little-endian bit stream. Those of four bits are paired.
template <int kBits>
INLINE Bits spread(const auto& words, int j) {
  if constexpr (kBits == 8) return words[j];
  if constexpr (kBits == 4) return nibbles(words[j / 2], j % 2);
  const int word = 4 * kBits * j / 32, bit = 4 * kBits * j % 32;
  return spread<kBits>(words[word] >> bit | (bit + 4 * kBits > 32 ? words[word + 1] << (32 - bit) : Bits{}));
}

// Sixteen levels that are not evenly spaced, and the zero point that makes them codes.
struct Levels {
  int8_t of[16];
  int zero;
  INLINE Bits operator()(Bits nibbles) const { return shuffle_bytes(in_each_quarter(load<Bytes>(of) + uint8_t(zero)), nibbles); }
};

constexpr Levels kUneven{{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, 128};
constexpr Levels kTwiceE2m1{{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 16};

// 2^(exponent - 128), which also halves the levels above.
INLINE Vec half_power(Bits exponent) { return from_e8m0(exponent) * 0.5f; }

// GGUF's types are rows of blocks. Each is a struct with ggml's name, which says only how to unpack one block.
template <Format kFormat, class Type>
struct Blocks {
  static constexpr Coding kCoding = Type::kCoding;
  static INLINE void unpack(const Rows& rows, Index col, Index groups, const auto& use) {
    constexpr Index kWeights = info_of(kFormat).weights, kBytes = info_of(kFormat).bytes;
    Across block = rows.of(rows.w.data, size_t(rows.w.cols) / kWeights * kBytes, size_t(col) / kWeights * kBytes);
    if constexpr (!std::is_empty_v<Type>) Type{rows.w.code_book}.unpack(block, use);
    else if constexpr (kWeights == kSpan) Type::unpack(block, use);
    else ROLLED for (; groups > 0; --groups, block.from += kBytes) Type::unpack(block, use);
  }
};

struct Q8_0 {
  static constexpr Coding kCoding{255, 128};
  static INLINE void unpack(Across block, const auto& use) {
    const auto q = block.words<8>(2);
    use({from_f16(block.word(0))}, LAMBDA(int j) { return q[j] ^ 128 * kEachByte; });
  }
};

struct Q4_0 {
  static constexpr Coding kCoding{15, 8};
  static INLINE void unpack(Across block, const auto& use) {
    const auto q = block.words<4>(2);
    use({from_f16(block.word(0))}, LAMBDA(int j) { return nibbles(q[j % 4], j / 4); });
  }
};

struct Q4_1 {
  static constexpr Coding kCoding{.top = 15, .zero = 0, .biased = true};
  static INLINE void unpack(Across block, const auto& use) {
    const auto q = block.words<8>(0);
    use({from_f16(q[0]), from_f16(q[0] >> 16)}, LAMBDA(int j) { return nibbles(q[1 + j % 4], j / 4); });
  }
};

struct IQ4_NL {
  static constexpr Coding kCoding{255, kUneven.zero};
  static INLINE void unpack(Across block, const auto& use) {
    Q4_0::unpack(block, LAMBDA(Factors factors, const auto& codes) { use(factors, LAMBDA(int j) { return kUneven(codes(j)); }); });
  }
};

struct MXFP4 {
  static constexpr Coding kCoding{31, kTwiceE2m1.zero};
  static INLINE void unpack(Across block, const auto& use) {
    const auto q = block.words<4>(1);
    use({half_power(block.word(0) & 255)}, LAMBDA(int j) { return kTwiceE2m1(nibbles(q[j % 4], j / 4)); });
  }
};

// Q5_0, or with a bias Q5_1. One multiplication sends four fifth bits to their bytes.
template <bool kBiased>
struct Q5 {
  static constexpr Coding kCoding{31, kBiased ? 0 : 16, kBiased};
  static INLINE void unpack(Across block, const auto& use) {
    const auto q = block.words<8>(kBiased ? 4 : 2);
    const Bits halves = block.word(0);
    use({from_f16(halves), from_f16(halves >> 16)},
        LAMBDA(int j) { return nibbles(q[1 + j % 4], j / 4) | ((q[0] >> 4 * j & 15) * 0x02040810 & 16 * kEachByte); });
  }
};
using Q5_0 = Q5<false>;
using Q5_1 = Q5<true>;

struct Q2_K {
  static constexpr Coding kCoding{.top = 3, .zero = 0, .biased = true, .halved = true};
  static INLINE void unpack(Across block, const auto& use) {
    const auto multiples = block.words<4>(0);
    const Bits halves = block.word(80);
    const Vec scale = from_f16(halves), bias = -from_f16(halves >> 16);
    ROLLED for (int half = 0; half < 2; ++half) {
      const auto q = block.words<8>(16 + 32 * half);
      UNROLL for (int group = 0; group < 4; ++group) {
        const auto multiple = LAMBDA(int i) { return to_float(multiples[2 * half + group / 2] >> (group % 2 * 16 + 4 * i) & 15); };
        use({multiple(0) * scale, multiple(1) * bias, multiple(2) * scale, multiple(3) * bias}, LAMBDA(int j) { return q[j] >> 2 * group & 3 * kEachByte; });
      }
    }
  }
};

struct Q3_K {
  static constexpr Coding kCoding{.top = 7, .zero = 4, .halved = true};
  static INLINE void unpack(Across block, const auto& use) {
    const auto tail = block.words<4>(96);
    const Vec scale = from_f16(tail[3]);
    auto thirds = block.words<8>(0);
    ROLLED for (int half = 0; half < 2; ++half) {
      const auto q = block.words<8>(32 + 32 * half);
      UNROLL for (int group = 0; group < 4; ++group) {
        const Bits multiples = select(15 * kEachByte, tail[group / 2] >> 4 * half, tail[2] >> (4 * half + group / 2 * 2) << 4);
        const auto multiple = LAMBDA(int i) { return to_float((multiples >> (group % 2 * 16 + 8 * i) & 63) - 32); };
        use({multiple(0) * scale, multiple(1) * scale}, LAMBDA(int j) { return select(3 * kEachByte, q[j] >> 2 * group, moved(thirds[j], group, 2)) & 7 * kEachByte; });
      }
      UNROLL for (Bits& word : thirds) word >>= 4;
    }
  }
};

// Q4_K or Q5_K. Each group has a 6-bit multiple of the block's scale, and one of its bias.
template <int kBits>
struct Q_K {
  static constexpr Coding kCoding{.top = (1 << kBits) - 1, .zero = 0, .biased = true};
  static INLINE void unpack(Across block, const auto& use) {
    const auto head = block.words<4>(0);
    const auto fifths = block.words<8>(16);
    const Vec scale = from_f16(head[0]), bias = -from_f16(head[0] >> 16);
    const auto multiple = LAMBDA(bool of_bias, int group) {
      const Bits early = head[1 + of_bias], late = select(15 * kEachByte, head[3] >> 4 * of_bias, early >> 2);
      return to_float(shuffle_bytes((group < 4 ? early : late) & 63 * kEachByte, lane_numbers() % 4 * 4 + group % 4 + 0x80808000));
    };
    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const auto q = block.words<8>((kBits == 5 ? 48 : 16) + 32 * pair);
      UNROLL for (int group = 2 * pair; group < 2 * pair + 2; ++group)
        use({multiple(false, group) * scale, multiple(true, group) * bias}, LAMBDA(int j) {
          return nibbles(q[j], group % 2) | (kBits == 5 ? moved(fifths[j], group, 4) & 16 * kEachByte : Bits{});
        });
    }
  }
};
using Q4_K = Q_K<4>;
using Q5_K = Q_K<5>;

struct Q6_K {
  static constexpr Coding kCoding{.top = 63, .zero = 32, .halved = true};
  static INLINE void unpack(Across block, const auto& use) {
    const auto tail = block.words<8>(192);
    const Vec scale = from_f16(tail[4]);
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto high = block.words<8>(128 + 32 * half);
      const std::array low{block.words<8>(64 * half), block.words<8>(64 * half + 32)};
      UNROLL for (int group = 0; group < 4; ++group) {
        const Bits multiples = tail[2 * half + group / 2];
        use({signed_byte(multiples, group % 2 * 2) * scale, signed_byte(multiples, group % 2 * 2 + 1) * scale},
            LAMBDA(int j) { return nibbles(low[group % 2][j], group / 2) | (moved(high[j], 2 * group, 4) & 48 * kEachByte); });
      }
    }
  }
};

struct IQ4_XS {
  static constexpr Coding kCoding{255, kUneven.zero};
  static INLINE void unpack(Across block, const auto& use) {
    const auto head = block.words<4>(0);
    const Vec scale = from_f16(head[0]);
    ROLLED for (int group = 0; group < 8; ++group) {
      const auto q = block.words<4>(8 + 16 * group);
      const Bits multiple = (head[1] >> 4 * group & 15) | (head[0] >> (12 + 2 * group) & 48);
      use({to_float(multiple - 32) * scale}, LAMBDA(int j) { return kUneven(nibbles(q[j % 4], j / 4)); });
    }
  }
};

// MXFP4 in safetensors, where the exponents are a part of their own.
struct SplitMxfp4 {
  static constexpr Coding kCoding{.top = 31, .zero = kTwiceE2m1.zero, .paired = true};
  static INLINE void unpack(const Rows& rows, Index col, Index groups, const auto& use) {
    const Across codes = rows.of(rows.w.data, row_bytes(rows.w), col / 2);
    const auto exponents = rows.of(rows.w.scales, row_bytes(rows.w) / 16, col / kGroup).words<4>(0);
    ROLLED for (int group = 0; group < groups; ++group) {
      const auto q = codes.words<4>(16 * group);
      use({half_power(byte_of(group < 4 ? exponents[0] : exponents[1], group % 4))}, LAMBDA(int j) { return kTwiceE2m1(spread<4>(q, j)); });
    }
  }
};

struct Nvfp4 {
  static constexpr Coding kCoding{.top = 31, .zero = kTwiceE2m1.zero, .halved = true, .paired = true};
  static INLINE void unpack(const Rows& rows, Index col, Index groups, const auto& use) {
    const Across codes = rows.of(rows.w.data, rows.w.cols / 2, col / 2);
    const auto scales = rows.of(rows.w.scales, rows.w.cols / 16, col / 16).words<4>(0);
    ROLLED for (int group = 0; group < groups; ++group) {
      const auto q = codes.words<4>(16 * group);
      const Bits two = scales[group / 2] >> group % 2 * 16;
      use({from_e4m3(two) * 0.5f, from_e4m3(two >> 8) * 0.5f}, LAMBDA(int j) { return kTwiceE2m1(spread<4>(q, j)); });
    }
  }
};

// The scales or the biases of an affine matrix, for one span.
inline void affine_factors(const Rows& rows, const uint8_t* part, Index col, int shift, Vec* out) {
  const Format format = rows.w.scale_format;
  const Index bytes = format == Format::f32 ? 4 : 2;
  const Across factors = rows.of(part, (rows.w.cols >> shift) * bytes, (col >> shift) * bytes);
  if (format == Format::f32) return store(out, factors.words<8>(0));
  for (Bits pair : factors.words<4>(0)) {
    *out++ = format == Format::bf16 ? Vec(pair << 16) : from_f16(pair);
    *out++ = format == Format::bf16 ? Vec(pair & 0xFFFF0000) : from_f16(pair >> 16);
  }
}

template <int kBits>
struct Affine {
  static constexpr Coding kCoding{.top = kBits <= 4 ? 15 : kBits <= 6 ? 63 : 255, .zero = 0, .biased = true, .paired = kBits == 4};
  static INLINE void unpack(const Rows& rows, Index col, Index groups, const auto& use) {
    const int shift = std::countr_zero(unsigned(rows.w.group));
    Vec scales[8], biases[8];
    affine_factors(rows, rows.w.scales, col, shift, scales), affine_factors(rows, rows.w.biases, col, shift, biases);
    const Across codes = rows.of(rows.w.data, rows.w.cols / 8 * kBits, col / 8 * kBits);
    ROLLED for (Index group = 0; group < groups; ++group) {
      const auto q = codes.words<kBits <= 4 ? 4 : 8>(4 * kBits * group);
      use({scales[group * kGroup >> shift], biases[group * kGroup >> shift]}, LAMBDA(int j) { return spread<kBits>(q, j); });
    }
  }
};

// A weight is the sum of the four signed bytes of its hashed window. That takes ten bits, and its code is the upper eight.
struct Trellis {
  static constexpr Coding kCoding{255, 128};

  // Calls use(scale, hashes) for each group. hashes(j) are those of weights 4j to 4j + 3, whose windows fit one word.
  static INLINE void hash(const Rows& rows, Index col, Index groups, const auto& use) {
    const uint32_t eighths = rows.w.bits;
    const Across row = rows.of(rows.w.data, row_bytes(rows.w), 0);
    const Vec scale = Vec(row.word(0) << 16);
    Bits words[kSpan * 6 / 32 + 8], shifts[2][4];
    for (Index i = 0; 32 * i < 16 + 4 * groups * eighths; i += 8) store(words + i, row.words<8>(col / trellis::kBlock * eighths + 4 * i));
    UNROLL for (uint32_t k = 0; k < 8; ++k) shifts[k / 4][k % 4] = Bits{} + ((k + 1) * eighths / 8 - (k / 4 * 4 + 1) * eighths / 8);
    ROLLED for (uint32_t group = 0; group < groups; ++group)
      use(scale, LAMBDA(int j) {
        const uint32_t start = 16 - trellis::kWindow + (4 * group + j / 2) * eighths + (j % 2 * 4 + 1) * eighths / 8;
        const Bits windows = funnel(words[start / 32], words[start / 32 + 1], start % 32);
        std::array<Bits, 4> hashes;
        UNROLL for (int k = 0; k < 4; ++k) hashes[k] = ((k ? windows >> shifts[j % 2][k] : windows) & trellis::kMask) * trellis::kMultiplier;
        return hashes;
      });
  }

  // 64 times a sum, plus 0x8080, has the code in its second byte.
  static INLINE void unpack(const Rows& rows, Index col, Index groups, const auto& use) {
    hash(rows, col, groups, LAMBDA(Vec scale, const auto& hashes) {
      use({scale * 4}, LAMBDA(int j) {
        const auto pair = [](Bits low, Bits high) {
          const Bits first = add_byte_sums(Bits{} + 0x80808080, high, 64);
          return add_byte_sums(first << 16 | first >> 16, low, 64);
        };
        const auto four = hashes(j);
        return select(0x00FF00FF, pair(four[0], four[2]) >> 8, pair(four[1], four[3]));
      });
    });
  }

  static void dequantize(const Rows& rows, Index col, Index groups, Vec* out) {
    hash(rows, col, groups, LAMBDA(Vec scale, const auto& hashes) {
      ROLLED for (int j = 0; j < kQuads; ++j)
        for (Bits hashed : hashes(j)) *out++ = to_float(add_byte_sums(Bits{}, hashed, 1)) * scale;
    });
  }
};
