// The unpackers of GGUF's types with a code book. nbs/ops/blocks.ipynb describes their layouts, and packs the books.
//
// A group's 32 weights are four entries of eight levels, or eight of four. Each weight also has a flag, which negates its
// level or, in IQ1, shifts it. A type says where its indices and flags are, and the rest is shared.

// Four indices of 16 bits. Those above the book's size are ignored, so that no index leads out of it.
struct Indices {
  Bits even, odd;
};

// From their low bytes and their high bytes.
INLINE Indices indices_of(Bits low, Bits high = Bits{}) { return {select(0x00FF00FF, low, high << 8), select(0x00FF00FF, low >> 8, high)}; }

// Adds to each byte of seven signs the eighth, which makes their number even.
INLINE Bits with_parity(Bits signs) {
  Bits parity = signs ^ signs << 4;
  parity ^= parity << 2;
  return select(127 * kEachByte, signs, parity ^ parity << 1);
}

INLINE Vec odd_multiple(Bits small, Vec large) { return to_float(2 * small + 1) * large; }

// Codes are levels about kZero. With kShifts, they count in eighths.
template <int kEntries, int kZero, bool kHalved, bool kShifts = false>
struct CodeBook {
  static constexpr Coding kCoding{.top = 2 * kZero - 1, .zero = kZero, .halved = kHalved, .paired = true};
  const uint8_t* entries;
  Bits codes;  // of the eight levels without the flag, and then with it

  INLINE CodeBook(const uint8_t* book) : entries(book + kLevelBytes) {
    const Octets levels = load<Octets>(book), zero = Octets(Bits{} + kZero * kEachByte);
    const Octets base = kShifts ? zero + levels * 8 : zero, step = kShifts ? Octets{} + 1 : levels;
    codes = (lane_numbers() & 2) == 0 ? Bits(base + step) : Bits(base - step);
  }

  // Each word of `levels` has the numbers of eight levels, a nibble each. Each byte of `flags` has their flags.
  INLINE void group(const FourVectors& levels, Bits flags, Factors factors, const auto& use) const {
    use(factors, LAMBDA(int j) {
      const Bits eight = shuffle_bytes(flags, (lane_numbers() % 4 * 4 + j / 2) * kEachByte);
      const Octets places = Octets(nibbles(levels[j / 2], j % 2));
      return shuffle_bytes(codes, Bits(Octets(eight & 0x40100401 << j % 2) != 0 ? places + 8 : places));
    });
  }

  INLINE FourVectors of_eights(Indices indices) const {
    const Bits even = look_up<kEntries>(entries, indices.even), odd = look_up<kEntries>(entries, indices.odd);
    const auto first = [](Bits two) { return select(0xFFFF, two, two << 14) & 0x33333333; };
    const auto second = [](Bits two) { return select(0xFFFF, two >> 16, two >> 2) & 0x33333333; };
    return {first(even), first(odd), second(even), second(odd)};
  }

  INLINE FourVectors of_fours(Indices early, Indices late) const {
    const auto [a, b] = regrouped(look_up<kEntries>(entries, early.even), look_up<kEntries>(entries, early.odd));
    const auto [c, d] = regrouped(look_up<kEntries>(entries, late.even), look_up<kEntries>(entries, late.odd));
    return {a, b, c, d};
  }

  // The low halves of two words, and their high halves.
  static INLINE Indices regrouped(Bits a, Bits b) { return {select(0xFFFF, a, b << 16), select(0xFFFF, a >> 16, b)}; }
};

struct IQ3_XXS : CodeBook<256, 64, false> {
  INLINE void unpack(Across block, const auto& use) const {
    const Vec scale = from_f16(block.word(0)) * 0.25f;
    const auto q = block.words<24>(2);
    ROLLED for (int g = 0; g < 8; ++g)
      group(of_fours(indices_of(q[2 * g]), indices_of(q[2 * g + 1])), with_parity(spread<7>(q[16 + g])), {odd_multiple(q[16 + g] >> 28, scale)}, use);
  }
};

struct IQ3_S : CodeBook<512, 16, false> {
  INLINE void unpack(Across block, const auto& use) const {
    const Vec scale = from_f16(block.word(0));
    const auto q = block.words<28>(2);
    ROLLED for (int g = 0; g < 8; ++g) {
      const Bits ninths = q[16 + g / 4] >> 8 * (g % 4);
      const auto four = LAMBDA(int half) { return indices_of(q[2 * g + half], (ninths >> 4 * half & 15) * 0x00204081); };
      group(of_fours(four(0), four(1)), q[18 + g], {odd_multiple(q[26] >> 4 * g & 15, scale)}, use);
    }
  }
};

struct IQ2_XXS : CodeBook<256, 64, false> {
  INLINE void unpack(Across block, const auto& use) const {
    const Vec scale = from_f16(block.word(0)) * 0.125f;
    const auto q = block.words<16>(2);
    ROLLED for (int g = 0; g < 8; ++g)
      group(of_eights(indices_of(q[2 * g])), with_parity(spread<7>(q[2 * g + 1])), {odd_multiple(q[2 * g + 1] >> 28, scale)}, use);
  }
};

// The scales of a group's halves, from the two numbers of kBits at the bottom of a word.
template <int kBits>
INLINE Factors two_scales(Bits small, Vec large) {
  return {odd_multiple(small & ((1 << kBits) - 1), large), odd_multiple(small >> kBits & ((1 << kBits) - 1), large)};
}

struct IQ2_XS : CodeBook<512, 64, true> {
  INLINE void unpack(Across block, const auto& use) const {
    const Vec scale = from_f16(block.word(0)) * 0.125f;
    const auto q = block.words<20>(2);
    ROLLED for (int g = 0; g < 8; ++g) {
      const Indices four = regrouped(q[2 * g], q[2 * g + 1]);
      const Bits signs = select(0x00FF00FF, four.even >> 9, four.odd >> 1) & 127 * kEachByte;
      group(of_eights(four), with_parity(signs), two_scales<4>(q[16 + g / 4] >> 8 * (g % 4), scale), use);
    }
  }
};

struct IQ2_S : CodeBook<1024, 64, true> {
  INLINE void unpack(Across block, const auto& use) const {
    const Vec scale = from_f16(block.word(0)) * 0.125f;
    const auto q = block.words<20>(2);
    ROLLED for (int g = 0; g < 8; ++g)
      group(of_eights(indices_of(q[g], spread<2>(q[16 + g / 4] >> 8 * (g % 4)))), q[8 + g], two_scales<4>(q[18 + g / 4] >> 8 * (g % 4), scale), use);
  }
};

struct IQ1_S : CodeBook<2048, 16, false, true> {
  INLINE void unpack(Across block, const auto& use) const {
    const Vec scale = from_f16(block.word(0)) * 0.125f;
    const auto q = block.words<12>(2);
    ROLLED for (int g = 0; g < 8; ++g) {
      const Bits rest = q[8 + g / 2] >> 16 * (g % 2);
      group(of_eights(indices_of(q[g], spread<3>(rest))), -(rest >> 15 & 1), {odd_multiple(rest >> 12 & 7, scale)}, use);
    }
  }
};

struct IQ1_M : CodeBook<2048, 16, true, true> {
  INLINE void unpack(Across block, const auto& use) const {
    const auto q = block.words<16>(0);
    const auto two_nibbles = [](Bits word) { return (word >> 12 & 15) | (word >> 24 & 240); };
    const Vec scale = from_f16(two_nibbles(q[12]) | two_nibbles(q[13]) << 8) * 0.125f;
    ROLLED for (int g = 0; g < 8; ++g) {
      const Bits high = spread<4>(q[8 + g / 2] >> 16 * (g % 2)), small = q[12 + g / 4] >> (g / 2 % 2 * 16 + g % 2 * 6);
      group(of_eights(indices_of(q[g], high)), (high >> 3 & kEachByte) * 255, two_scales<3>(small, scale), use);
    }
  }
};
