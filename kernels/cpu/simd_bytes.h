// The integer side of each instruction set: reading rows side by side, and dot products of bytes.
//
// A vector is made of quarters of 16 bytes, of which it has four, two or one. Each set defines:
//   quarters(p, stride)        a vector whose quarter i is at p + i * stride
//   in_each_quarter(bytes)     the same 16 bytes in all of them
//   transposed(a, b, c, d)     the 4 x 4 transpose of words, within each quarter
//   shuffle_bytes(a, places)   the bytes of a at these places of their quarter; the place 0x80 gives 0
//   load_codes(p)              kLanes signed 8-bit or 16-bit values; store_narrowed(p, codes) writes them
//   DotProducts<kTop>          for each lane, a running sum of four codes up to kTop times four signed bytes

using FourVectors = std::array<Bits, 4>;
using Octets = uint8_t __attribute__((vector_size(4 * kLanes)));

#if defined(FIREWING_AVX512) || defined(FIREWING_AVX2)

#if defined(FIREWING_AVX512)
#define X86(name, ...) _mm512_##name(__VA_ARGS__)
using Whole = __m512i;
INLINE Bits quarters(const uint8_t* from, Index stride) {
  Whole all = _mm512_castsi128_si512(load<__m128i>(from));
  all = _mm512_inserti32x4(all, load<__m128i>(from + stride), 1);
  all = _mm512_inserti32x4(all, load<__m128i>(from + 2 * stride), 2);
  return Bits(_mm512_inserti32x4(all, load<__m128i>(from + 3 * stride), 3));
}
INLINE Bits in_each_quarter(Bytes bytes) { return Bits(_mm512_broadcast_i32x4(__m128i(bytes))); }
INLINE Ints load_codes(const int8_t* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE Ints load_codes(const int16_t* from) { return Ints(_mm512_cvtepi16_epi32(load<__m256i>(from))); }
INLINE void store_narrowed(int8_t* to, Ints codes) { store(to, _mm512_cvtepi32_epi8(Whole(codes))); }
INLINE void store_narrowed(int16_t* to, Ints codes) { store(to, _mm512_cvtepi32_epi16(Whole(codes))); }
#else
#define X86(name, ...) _mm256_##name(__VA_ARGS__)
using Whole = __m256i;
INLINE Bits quarters(const uint8_t* from, Index stride) { return Bits(_mm256_set_m128i(load<__m128i>(from + stride), load<__m128i>(from))); }
INLINE Bits in_each_quarter(Bytes bytes) { return Bits(_mm256_broadcastsi128_si256(__m128i(bytes))); }
INLINE Ints load_codes(const int8_t* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
INLINE Ints load_codes(const int16_t* from) { return Ints(_mm256_cvtepi16_epi32(load<__m128i>(from))); }
INLINE __m128i shorts_of(Ints codes) { return _mm_packs_epi32(_mm256_castsi256_si128(Whole(codes)), _mm256_extracti128_si256(Whole(codes), 1)); }
INLINE void store_narrowed(int8_t* to, Ints codes) { _mm_storeu_si64(to, _mm_packs_epi16(shorts_of(codes), __m128i{})); }
INLINE void store_narrowed(int16_t* to, Ints codes) { store(to, shorts_of(codes)); }
#endif

INLINE FourVectors transposed(Bits a, Bits b, Bits c, Bits d) {
  const Whole ab = X86(unpacklo_epi32, Whole(a), Whole(b)), cd = X86(unpacklo_epi32, Whole(c), Whole(d));
  const Whole ba = X86(unpackhi_epi32, Whole(a), Whole(b)), dc = X86(unpackhi_epi32, Whole(c), Whole(d));
  return {Bits(X86(unpacklo_epi64, ab, cd)), Bits(X86(unpackhi_epi64, ab, cd)), Bits(X86(unpacklo_epi64, ba, dc)), Bits(X86(unpackhi_epi64, ba, dc))};
}
INLINE Bits shuffle_bytes(Bits bytes, Bits places) { return Bits(X86(shuffle_epi8, Whole(bytes), Whole(places))); }

#if defined(FIREWING_VNNI)
template <int kTop>
struct DotProducts {
  static constexpr int kFlipped = 0;
  Whole sums{};
  INLINE void add(int, Bits codes, Bits inputs) { sums = X86(dpbusd_epi32, sums, Whole(codes), Whole(inputs)); }
  INLINE Bits total() const { return Bits(sums); }
};
#else
// Pairs of products are summed in 16 bits, for as many steps as those can hold. Full bytes would overflow at once,
// so they are read as signed, which takes kFlipped off each, and hand their signs to the inputs.
template <int kTop>
struct DotProducts {
  static constexpr int kFlipped = kTop > 127 ? 128 : 0, kSteps = std::bit_floor(unsigned(INT16_MAX / (2 * 127 * std::min(kTop, 128))));
  Bits sums{};
  Whole shorts{};
  INLINE void add(int step, Bits codes, Bits inputs) {
    Whole a = Whole(codes ^ kFlipped * 0x01010101u), b = Whole(inputs);
#if defined(FIREWING_AVX512)
    if (kFlipped) b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), Whole{}, b), a = _mm512_abs_epi8(a);
#else
    if (kFlipped) b = _mm256_sign_epi8(b, a), a = _mm256_abs_epi8(a);
#endif
    if (step && step % kSteps == 0) sums = total();
    shorts = step % kSteps ? X86(add_epi16, shorts, X86(maddubs_epi16, a, b)) : X86(maddubs_epi16, a, b);
    asm("" : "+v"(shorts));  // or the compiler keeps all the products, and adds them up last
  }
  INLINE Bits total() const { return sums + Bits(X86(madd_epi16, shorts, X86(set1_epi16, 1))); }
};
#endif

#else

using Shorts = int16_t __attribute__((vector_size(8)));
INLINE Bits quarters(const uint8_t* from, Index) { return load<Bits>(from); }
INLINE Bits in_each_quarter(Bytes bytes) { return Bits(bytes); }
INLINE Ints load_codes(const int8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }
INLINE Ints load_codes(const int16_t* from) { return __builtin_convertvector(load<Shorts>(from), Ints); }
template <class Code>
INLINE void store_narrowed(Code* to, Ints codes) {
  for (int i = 0; i < 4; ++i) to[i] = codes[i];
}
INLINE FourVectors transposed(Bits a, Bits b, Bits c, Bits d) {
  const Vec ab = evens(Vec(a), Vec(b)), cd = evens(Vec(c), Vec(d)), ba = odds(Vec(a), Vec(b)), dc = odds(Vec(c), Vec(d));
  return {Bits(evens(ab, cd)), Bits(evens(ba, dc)), Bits(odds(ab, cd)), Bits(odds(ba, dc))};
}

#if defined(FIREWING_NEON)
INLINE Bits shuffle_bytes(Bits bytes, Bits places) { return Bits(vqtbl1q_u8(Bytes(bytes), Bytes(places))); }

// Both operands are signed, so full bytes are read as signed, which takes kFlipped off each.
template <int kTop>
struct DotProducts {
  static constexpr int kFlipped = kTop > 127 ? 128 : 0;
  int32x4_t sums{};
  INLINE void add(int, Bits codes, Bits inputs) {
    const int8x16_t a = int8x16_t(codes ^ kFlipped * 0x01010101u), b = int8x16_t(inputs);
#if defined(FIREWING_NEONDOT)
    sums = vdotq_s32(sums, a, b);
#else
    sums = vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#endif
  }
  INLINE Bits total() const { return Bits(sums); }
};
#else
inline __attribute__((noinline)) Bits shuffle_bytes(Bits bytes, Bits places) {
  Bytes out;
  for (int i = 0; i < 16; ++i) out[i] = Bytes(places)[i] < 16 ? Bytes(bytes)[Bytes(places)[i]] : 0;
  return Bits(out);
}

inline __attribute__((noinline)) Bits four_products(Bits codes, Bits inputs) {
  using Pairs = int16_t __attribute__((vector_size(16)));
  const Ints even = Ints(Pairs(codes & 0x00FF00FF) * (Pairs(inputs << 8 & 0xFF00FF00) >> 8)), odd = Ints(Pairs(codes >> 8 & 0x00FF00FF) * (Pairs(inputs) >> 8));
  return Bits((even >> 16) + (odd >> 16) + (Ints(Bits(even) << 16) >> 16) + (Ints(Bits(odd) << 16) >> 16));
}

template <int kTop>
struct DotProducts {
  static constexpr int kFlipped = 0;
  Bits sums{};
  INLINE void add(int, Bits codes, Bits inputs) { sums += four_products(codes, inputs); }
  INLINE Bits total() const { return sums; }
};
#endif

#endif

// Adds `factor` times the sum of each lane's four signed bytes.
INLINE Bits add_byte_sums(Bits sums, Bits bytes, uint8_t factor) {
  DotProducts<127> dots{.sums = decltype(dots.sums)(sums)};
  dots.add(0, Bits{} + factor * 0x01010101u, bytes);
  return dots.total();
}

// The 32 bits from bit `start` of low on, which go on in high.
INLINE Bits funnel(Bits low, Bits high, uint32_t start) {
#if defined(X86)  // a count that is read from memory takes no vector operation to spread
  static constexpr auto kCounts = []<int... i>(std::integer_sequence<int, i...>) { return std::array{i...}; }(std::make_integer_sequence<int, 33>());
  return Bits(X86(srlv_epi32, Whole(low), X86(set1_epi32, kCounts[start])) | X86(sllv_epi32, Whole(high), X86(set1_epi32, kCounts[32 - start])));
#else
  return low >> start | high << 1 << (31 - start);
#endif
}

// The 16-bit entries of a table at each half of each lane, modulo their number. AVX-512 looks among 64 in one permute.
template <int kEntries>
INLINE Bits look_up(const uint8_t* table, Bits indices) {
#if defined(FIREWING_AVX512)
  if constexpr (kEntries == 64) return Bits(_mm512_permutex2var_epi16(load<Whole>(table), Whole(indices), load<Whole>(table + 64)));
  else return Bits(_mm512_mask_blend_epi16(_mm512_test_epi16_mask(Whole(indices), _mm512_set1_epi16(kEntries / 2)),
                                           Whole(look_up<kEntries / 2>(table, indices)), Whole(look_up<kEntries / 2>(table + kEntries, indices))));
#else
  using Halves = uint16_t __attribute__((vector_size(4 * kLanes)));
  Halves found = Halves(indices & (kEntries - 1) * 0x00010001);
  UNROLL for (Index i = 0; i < 2 * kLanes; ++i) found[i] = load<uint16_t>(table + 2 * found[i]);
  return Bits(found);
#endif
}

// kLanes rows that lie `stride` bytes apart. Lane i of what is read is from row i.
struct Across {
  const uint8_t* from;
  Index stride;

  // kCount words, which is a multiple of 4, from byte `offset` on. What the caller does not use is not computed.
  template <int kCount>
  INLINE std::array<Bits, kCount> words(Index offset) const {
    if constexpr (kCount == 4) {
      const auto row = LAMBDA(Index i) { return quarters(from + offset + i * stride, 4 * stride); };
      return transposed(row(0), row(1), row(2), row(3));
    } else if constexpr (kCount > 8) {
      std::array<Bits, kCount> all;
      UNROLL for (int i = 0; i + 8 <= kCount; i += 8) store(&all[i], words<8>(offset + 4 * i));
      if constexpr (kCount % 8) store(&all[kCount - 4], words<4>(offset + 4 * kCount - 16));
      return all;
    } else {
      std::array<Bits, 8> all;
#if defined(FIREWING_AVX512)  // half the loads
      const auto row = LAMBDA(Index i) {
        const uint8_t* at = from + offset + i * stride;
        return Bits(_mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(at)), load<__m256i>(at + 4 * stride), 1));
      };
      const FourVectors a = transposed(row(0), row(1), row(2), row(3)), b = transposed(row(8), row(9), row(10), row(11));
      UNROLL for (int i = 0; i < 4; ++i) {
        all[i] = Bits(_mm512_shuffle_i32x4(Whole(a[i]), Whole(b[i]), 0x88));
        all[4 + i] = Bits(_mm512_shuffle_i32x4(Whole(a[i]), Whole(b[i]), 0xDD));
      }
#else
      const FourVectors a = words<4>(offset), b = words<4>(offset + 16);
      UNROLL for (int i = 0; i < 4; ++i) all[i] = a[i], all[4 + i] = b[i];
#endif
      return all;
    }
  }

  INLINE Bits word(Index offset) const { return words<4>(offset)[0]; }
};
