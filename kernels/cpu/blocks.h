// GGUF's block types and MXFP4: a decoder for each, and the two ways in which all of them are multiplied.
// nbs/ops/blocks.ipynb describes the layouts.
//
// A decoder is made for one block, and works out that block's scales. Its `at(i)` gives the i-th 16 weights, exactly.

constexpr Index kGroup = 32;  // the weights of the smallest block

struct Levels {
  int8_t of[16];
};

constexpr Levels kFromZero{{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}};
constexpr Levels kCentred{{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}};
constexpr Levels kUneven{{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
constexpr Levels kTwiceE2m1{{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};

// 2^(i - 128), which also halves the levels above.
constexpr auto kPowers = [] {
  std::array<float, 256> powers{0x1p-128f};
  for (int i = 1; i < 256; ++i) powers[i] = 2 * powers[i - 1];
  return powers;
}();

INLINE Vec splat_f16(const uint8_t* from) { return splat(kHalves.values[load<uint16_t>(from)]); }
INLINE Vec scaled(Vec code, Vec scale) { return code * scale; }
INLINE Vec scaled(Vec code, Vec scale, Vec bias) { return fma(code, scale, bias); }
INLINE Bytes nibbles(const uint8_t* from, bool high) { return high ? load<Bytes>(from) >> 4 : load<Bytes>(from) & 15; }

// `factors` are a scale, and perhaps a bias.
INLINE Sixteen from_bytes(const void* codes, auto... factors) {
  Sixteen values = signed_bytes(codes);
  UNROLL for (Vec& value : values) value = scaled(value, factors...);
  return values;
}

template <const Levels& kLevels>
INLINE Sixteen from_nibbles(const uint8_t* from, bool high, auto... factors) {
#if defined(FIREWING_AVX512)  // all 16 values that the block can hold fit one register
  const Vec levels = []<int... i>(std::integer_sequence<int, i...>) { return Vec{kLevels.of[i]...}; }(std::make_integer_sequence<int, 16>());
  return {Vec(pick(Bits(scaled(levels, factors...)), widen8(from) >> 4 * high))};
#else
  constexpr bool kEven = kLevels.of[15] - kLevels.of[0] == 15;
  const Bytes codes = kEven ? nibbles(from, high) + uint8_t(kLevels.of[0]) : look_up(load<Bytes>(kLevels.of), nibbles(from, high));
  return from_bytes(&codes, factors...);
#endif
}

// Nibbles whose fifth bits are a word before them, counted from kLeast.
template <int kLeast>
INLINE Sixteen from_fives(const uint8_t* from, bool high, auto... factors) {
#if defined(FIREWING_AVX512)
  const Vec lower = to_float(lane_numbers() + uint32_t(kLeast));
  const Bits fifths = (Bits{} + load<uint32_t>(from - 5 + 2 * high)) >> (lane_numbers() + 4);
  const Bits codes = (widen8(from) >> 4 * high & 15) | (fifths & ~15u);
  return {_mm512_permutex2var_ps(scaled(lower, factors...), __m512i(codes), scaled(lower + 16.f, factors...))};
#else
  constexpr Bytes kByte{0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1}, kBit{1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
  const Bytes fifths = Bytes((look_up(load<Bytes>(from - 4), kByte + uint8_t(2 * high)) & kBit) == kBit) & 16;
  const Bytes codes = (nibbles(from, high) | fifths) + uint8_t(kLeast);
  return from_bytes(&codes, factors...);
#endif
}

// Has the compiler read these from memory again, which costs less than moving them between lanes.
INLINE void spill(auto& values) { asm("" : "+m"(values)); }

struct Q8_0 {
  const uint8_t* block;
  INLINE Sixteen at(size_t i) const { return from_bytes(block + 2 + 16 * i, splat_f16(block)); }
};

template <const Levels& kLevels>
struct ScaledNibbles {
  const uint8_t* block;
  INLINE Sixteen at(size_t i) const { return from_nibbles<kLevels>(block + 2, i, splat_f16(block)); }
};

struct Q5_0 {
  const uint8_t* block;
  INLINE Sixteen at(size_t i) const { return from_fives<-16>(block + 6, i, splat_f16(block)); }
};

struct Q5_1 {
  const uint8_t* block;
  INLINE Sixteen at(size_t i) const { return from_fives<0>(block + 8, i, splat_f16(block), splat_f16(block + 2)); }
};

struct Mxfp4Block {
  const uint8_t* block;
  INLINE Sixteen at(size_t i) const { return from_nibbles<kTwiceE2m1>(block + 1, i, splat(kPowers[*block])); }
};

// MXFP4 in safetensors. Its halves are the even and the odd weights.
struct Mxfp4Pairs {
  const uint8_t *block, *exponent;
  INLINE Sixteen at(size_t i) const { return from_nibbles<kTwiceE2m1>(block, i, splat(kPowers[*exponent])); }
};

// The eight scales and then the eight biases of a block of Q4_K or Q5_K.
struct SixBitFactors {
  alignas(64) float of[16];
  INLINE explicit SixBitFactors(const uint8_t* block) {
    const Words w = load<Words>(block + 4);
    const Words low = Words{w[0], w[2], w[1], w[2]} >> Words{0, 0, 0, 4} & Words{0x3F3F3F3F, 0x0F0F0F0F, 0x3F3F3F3F, 0x0F0F0F0F};
    const Words codes = low | (Words{w[0], w[0], w[1], w[1]} >> 2 & Words{0, 0x30303030, 0, 0x30303030});
    const Sixteen values = signed_bytes(&codes);
    const Vec scale = splat_f16(block), bias = -splat_f16(block + 2);
    UNROLL for (uint32_t v = 0; v < values.size(); ++v) store(of + v * kLanes, values[v] * (lane_numbers() + v * uint32_t(kLanes) < 8 ? scale : bias));
    spill(of);
  }
};

struct Q4_K {
  const uint8_t* block;
  SixBitFactors factors{block};
  INLINE Sixteen at(size_t i) const {
    return from_nibbles<kFromZero>(block + 16 + i / 4 * 32 + i % 2 * 16, i / 2 % 2, splat(factors.of[i / 2]), splat(factors.of[8 + i / 2]));
  }
};

// For a vector of codes that starts at weight i, a byte each: every lane's group, and its part of 32 bytes that all groups share.
INLINE Bits groups_from(Index i) { return (uint32_t(i) + 4 * lane_numbers()) / uint32_t(kGroup); }
INLINE Bits repeating(const uint8_t* from, Index i) {
#if defined(FIREWING_AVX512)
  return Bits(_mm512_broadcast_i64x4(load<__m256i>(from)));
#else
  return load<Bits>(from + i % kGroup);
#endif
}

struct Q5_K {
  SixBitFactors factors;
  alignas(64) uint8_t codes[256];
  INLINE Q5_K(const uint8_t* block) : factors(block) {
    UNROLL for (Index i = 0; i < 256; i += sizeof(Bits)) {
      const Bits group = groups_from(i), low = repeating(block + 48 + i / 64 * 32, i) >> group % 2 * 4, fifths = repeating(block + 16, i);
      store(codes + i, (low & 0x0F0F0F0F) | ((i < 128 ? fifths << (4 - group) : fifths >> (group - 4)) & 0x10101010));
    }
    spill(codes);
  }
  INLINE Sixteen at(size_t i) const { return from_bytes(codes + 16 * i, splat(factors.of[i / 2]), splat(factors.of[8 + i / 2])); }
};

// Its six bits are put at the top of a byte, so that one flip centres them.
struct Q6_K {
  alignas(64) float scales[16];
  alignas(64) uint8_t codes[256];
  INLINE Q6_K(const uint8_t* block) {
    store(scales, from_bytes(block + 192, splat_f16(block + 208) * 0.25f));
    UNROLL for (Index i = 0; i < 256; i += sizeof(Bits)) {
      const Bits low = load<Bits>(block + i / 128 * 64 + i % 64), high = repeating(block + 128 + i / 128 * 32, i) ^ 0xAAAAAAAA;
      store(codes + i, ((i % 128 < 64 ? low << 2 : low >> 2) & 0x3C3C3C3C) | (high << (6 - groups_from(i) % 4 * 2) & 0xC0C0C0C0));
    }
    spill(scales), spill(codes);
  }
  INLINE Sixteen at(size_t i) const { return from_bytes(codes + 16 * i, splat(scales[i])); }
};

struct IQ4_XS {
  const uint8_t* block;
  alignas(64) float scales[std::max<Index>(8, kLanes)];
  INLINE IQ4_XS(const uint8_t* block) : block(block) {
    UNROLL for (uint32_t i = 0; i < 8; i += kLanes) {
      const Bits part = (lane_numbers() + i) & 7, low = load<uint32_t>(block + 4) >> 4 * part, high = load<uint32_t>(block) >> (12 + 2 * part);
      store(scales + i, to_float(((low & 15) | (high & 48)) - 32) * splat_f16(block));
    }
    spill(scales);
  }
  INLINE Sixteen at(size_t i) const { return from_nibbles<kUneven>(block + 8 + i / 2 * 16, i % 2, splat(scales[i / 2])); }
};

// The blocks of a matrix, by the decoder of their format.
template <Format kFormat, class Block>
struct Blocks {
  static constexpr Index kWeights = block_of(kFormat).weights, kBytes = block_of(kFormat).bytes;
  static constexpr bool kPaired = std::is_same_v<Block, Mxfp4Pairs>;

  static INLINE Block at(const Matrix& w, const uint8_t* block) {
    if constexpr (kPaired) return {block, w.scales + size_t(block - w.data) / kBytes};
    else return {block};
  }

  // Calls use(column, weights) for a group of a block, in the order of the inputs.
  static INLINE void each(const Block& block, size_t group, const auto& use) {
    const Sixteen halves[]{block.at(2 * group), block.at(2 * group + 1)};
    UNROLL for (Index v = 0; v < kGroup / kLanes; ++v)
      use(group * kGroup + v * kLanes, kPaired ? halves[v % 2][v / 2] : halves[v * kLanes / 16][v % (16 / kLanes)]);
  }

  // Asks for as much memory as kCount blocks take, and moves on.
  template <Index kCount>
  static INLINE void prefetch(const Matrix& w, const uint8_t*& ahead) {
    UNROLL for (Index line = 0; line < kCount * kBytes; line += 64) __builtin_prefetch(ahead + line, 0, 2);
    if constexpr (kPaired) __builtin_prefetch(w.scales + size_t(ahead - w.data) / kBytes, 0, 2);
    ahead += kCount * kBytes;
  }

  // Rows [first, first + count) as floats, for many inputs.
  static void decode(const Matrix& matrix, Index first, Index count, float* panel, Index stride) {
    const Matrix w = matrix;
    const Index bytes = row_bytes(w);
    const uint8_t *from = w.data + first * bytes, *ahead = from + std::max(count * bytes, kFarAhead);
    for (Index row = 0; row < count; ++row, from += bytes)
      for (Index i = 0; i < w.cols / kWeights; ++i) {
        prefetch<1>(w, ahead);
        const Block block = at(w, from + i * kBytes);
        float* to = panel + row * stride + i * kWeights;
        UNROLL_WIDE for (Index group = 0; group < kWeights / kGroup; ++group)
          each(block, group, [&](Index col, Vec weights) __attribute__((always_inline)) { store(to + col, weights); });
      }
  }

  // Large blocks are made several at a time, ahead of their use: their scales take a long chain of operations.
  static constexpr Index kAtOnce = kWeights > kGroup ? 4 : 1;
  union Made {
    Block block;
    Made() {}
  };
  static void make(const Matrix& w, const uint8_t* from, Index bytes, Index count, Made (*made)[kStreamRows]) {
    for (Index i = 0; i < count; ++i)
      UNROLL for (Index row = 0; row < kStreamRows; ++row) new (&made[i][row].block) Block(at(w, from + row * bytes + i * kBytes));
  }

  // kInputs inputs from `input` on, times rows [begin, end), four of which are decoded side by side in registers.
  template <Index kInputs>
  static void stream(const Product& product, Index input, Index begin, Index end) {
    constexpr Index kTogether = std::min<Index>(kWeights / kGroup, kInputs == 1 && kLanes == 16 ? 8 : 2);  // groups in a stretch of code
    const Matrix w = *product.w;
    const Index bytes = row_bytes(w), apart = split_stride(w.cols);
    const float* inputs = product.inputs + input * apart;
    for (Index first = begin; first < end; first += kStreamRows) {
      Vec totals[kInputs][kStreamRows] = {};
      const uint8_t *from = w.data + first * bytes, *ahead = from + kStreamRows * bytes + kFarAhead;
      for (const float* x = inputs; x < inputs + w.cols; from += kAtOnce * kBytes) {
        const Index count = kAtOnce == 1 ? 1 : std::min(kAtOnce, (inputs + w.cols - x) / kWeights);
        Made made[kAtOnce][kStreamRows];
        make(w, from, bytes, count, made);
        _Pragma("GCC unroll 1") for (Index next = 0; next < count; ++next, x += kWeights) {
          prefetch<kStreamRows>(w, ahead);
          _Pragma("GCC unroll 1") for (size_t some = 0; some < kWeights / kGroup / kTogether; ++some)
            UNROLL for (size_t group = 0; group < kTogether; ++group)
              UNROLL for (Index row = 0; row < kStreamRows; ++row)
                each(made[next][row].block, some * kTogether + group, [&](Index col, Vec weights) __attribute__((always_inline)) {
                  UNROLL for (Index i = 0; i < kInputs; ++i) totals[i][row] = fma(weights, load(x + i * apart + col), totals[i][row]);
                });
        }
      }
      store_totals<kStreamRows>(totals, product, input, first);
    }
  }
};

// Each number of inputs is code to compile for every type, so only the sets that gain most have several.
constexpr Index kMostInputs = kRoundsInputs ? 1 : kLanes / 4;

struct BlockKernels {
  void (*decode)(const Matrix& w, Index first, Index count, float* panel, Index stride);
  void (*stream[3])(const Product& product, Index input, Index begin, Index end);  // for 1, 2 and 4 inputs, up to kMostInputs
};

template <Format kFormat, class Block, class It = Blocks<kFormat, Block>>
constexpr BlockKernels kKernelsOf{
    It::decode, {It::template stream<1>, It::template stream<std::min<Index>(2, kMostInputs)>, It::template stream<kMostInputs>}};

inline BlockKernels block_kernels(Format format) {
  using enum Format;
  switch (format) {
    case q8_0: return kKernelsOf<q8_0, Q8_0>;
    case q4_0: return kKernelsOf<q4_0, ScaledNibbles<kCentred>>;
    case q5_0: return kKernelsOf<q5_0, Q5_0>;
    case q5_1: return kKernelsOf<q5_1, Q5_1>;
    case q4_k: return kKernelsOf<q4_k, Q4_K>;
    case q5_k: return kKernelsOf<q5_k, Q5_K>;
    case q6_k: return kKernelsOf<q6_k, Q6_K>;
    case iq4_nl: return kKernelsOf<iq4_nl, ScaledNibbles<kUneven>>;
    case iq4_xs: return kKernelsOf<iq4_xs, IQ4_XS>;
    case mxfp4_gguf: return kKernelsOf<mxfp4_gguf, Mxfp4Block>;
    default: return kKernelsOf<mxfp4, Mxfp4Pairs>;
  }
}

// Like `stream_range`. Decoding the rows a few times in registers costs less than decoding them once into memory.
inline Index stream_blocks(const Product& product, Index begin, Index end) {
  if (product.count > 2 * kMostInputs) return begin;
  end -= (end - begin) % kStreamRows;
  prefetch_start(*product.w, begin);
  for (Index input = 0, some; input < product.count; input += some) {
    some = std::bit_floor(size_t(std::min(kMostInputs, product.count - input)));
    block_kernels(product.w->format).stream[some / 2](product, input, begin, end);
  }
  return end;
}
