// The decoders of GGUF's types with a code book. nbs/ops/blocks.ipynb has their layouts.
//
// Only a kernel of such a type is compiled with this file. The launch puts FIREWING_BOOKS in front of it, which lists
// the books that it needs. They stay small, since a core's first cache has 8 KB: no look-up is for signs, and an entry
// of IQ1 is 16 bits, two for each level. Any other has a byte for each level, so a word holds four.
namespace firewing {

// A word of an entry. No index leads out of the book. Without its book a type fails the self-check.
template <int FORMAT>
INLINE uint looked_up(uint index, uint word = 0u) { return 0u; }

#define FIREWING_BOOK(name, type, words, ...)                 \
  static constant type book_of_##name[][words] = __VA_ARGS__; \
  template <>                                                 \
  INLINE uint looked_up<k_##name>(uint index, uint word) { return book_of_##name[index % uint(sizeof(book_of_##name) / sizeof(type[words]))][word]; }
FIREWING_BOOKS(FIREWING_BOOK)

// A byte of an index, below the `bits` bits from bit `at` up of another number. A carry moves one bit faster than a shift.
INLINE uint index_of(uint low, uint high, uint at, uint bits) {
  const uint carried = (high & 1u << at) + (256u - (1u << at)), moved = at < 8u ? high << (8u - at) : high >> (at - 8u);
  return low | ((bits == 1u && at < 8u ? carried : moved) & ((1u << bits) - 1u) << 8);
}

// A small scale s stands for the odd number 2s + 1.
INLINE float odd_multiple(float large, uint small, uint at, uint bits) { return 2.0f * large * code_in(word_of(small), at, bits, -0.5f); }

// A part's signs, from bit `at` up of 16 bits. If only seven are stored, the eighth makes their number even.
struct Signs {
  uint bits, at, stored;
};

// Sizes come as subnormal halves, two at a time. A carry takes each sign to the top.
INLINE Part with_signs(float scale, uint first, uint second, Signs signs) {
  Part found = scaled(scale * power(24u));
  uint odd = 0u;
  UNROLL for (uint k = 0; k < 4u; ++k) {
    const uint i = k / 2u * 4u + k % 2u, two = 0x40001u << (signs.at + i);
    uint tops = (signs.bits * 0x10001u & two) + (0x80008000u - two);
    odd ^= tops;
    if (k == 3u && signs.stored == 7u) tops ^= (odd ^ odd << 16) & 0x80000000u;
    const half2 pair = as_type<half2>((tops & 0x80008000u) | ((k < 2u ? first : second) >> k % 2u * 8u & 0x00FF00FFu));
    found.levels[i] = float(pair.x), found.levels[i + 2u] = float(pair.y);
  }
  return found;
}

// From one entry of eight sizes, or from two of four.
template <int FORMAT>
INLINE Part of_eight(float scale, uint index, Signs signs) { return with_signs(scale, looked_up<FORMAT>(index), looked_up<FORMAT>(index, 1u), signs); }

template <int FORMAT>
INLINE Part of_fours(float scale, uint early, uint late, Signs signs) { return with_signs(scale, looked_up<FORMAT>(early), looked_up<FORMAT>(late), signs); }

// In the two smallest, a group of 32 weights has a word of four times seven signs, and a scale.
INLINE Signs signs_in(uint word, uint within) { return Signs{word >> within / 16u % 2u * 14u & 0xFFFFu, within / 8u % 2u * 7u, 7u}; }

template <>
INLINE Part block_part<k_iq3_xxs>(const device uint8_t* block, uint step, uint within) {
  const device uint8_t* indices = block + step * 16u + (2u + within / 4u);
  const uint word = four_at<k_iq3_xxs>(block + step * 8u + (66u + within / 32u * 4u));
  return of_fours<k_iq3_xxs>(odd_multiple(scale_at<k_f16>(block, 0u) * 0.25f, word, 28u, 4u), indices[0], indices[1], signs_in(word, within));
}

template <>
INLINE Part block_part<k_iq2_xxs>(const device uint8_t* block, uint step, uint within) {
  const device uint8_t* group = block + step * 16u + (2u + within / 32u * 8u);
  const uint word = four_at<k_iq2_xxs>(group + 4u);
  return of_eight<k_iq2_xxs>(odd_multiple(scale_at<k_f16>(block, 0u) * 0.125f, word, 28u, 4u), group[within / 8u % 4u], signs_in(word, within));
}

template <>
INLINE Part block_part<k_iq2_xs>(const device uint8_t* block, uint step, uint within) {
  const uint both = halves_at(block + step * 16u)[1u + within / 8u], small = halves_at(block + step * 2u)[33];
  return of_eight<k_iq2_xs>(odd_multiple(scale_at<k_f16>(block, 0u) * 0.125f, small, within / 16u * 4u, 4u), both, Signs{both, 9u, 7u});
}

template <>
INLINE Part block_part<k_iq2_s>(const device uint8_t* block, uint step, uint within) {
  const device ushort* own = halves_at(block + step * 2u);
  const uint index = index_of((block + step * 8u)[2u + within / 8u], own[33], within / 4u, 2u);
  const Signs signs{halves_at(block + step * 8u)[17u + within / 16u], within % 16u, 8u};
  return of_eight<k_iq2_s>(odd_multiple(scale_at<k_f16>(block, 0u) * 0.125f, own[37], within / 16u * 4u, 4u), index, signs);
}

template <>
INLINE Part block_part<k_iq3_s>(const device uint8_t* block, uint step, uint within) {
  const device uint8_t* low = block + step * 16u + (2u + within / 4u);
  const uint high = (block + step * 2u)[66u + within / 32u], at = within / 4u % 8u;
  const Signs signs{halves_at(block + step * 8u)[37u + within / 16u], within % 16u, 8u};
  const float scale = odd_multiple(scale_at<k_f16>(block, 0u), (block + step)[106], within / 32u * 4u, 4u);
  return of_fours<k_iq3_s>(scale, index_of(low[0], high, at, 1u), index_of(low[1], high, at + 1u, 1u), signs);
}

// IQ1's levels are -1, 0 and 1, all shifted up by an eighth or else down.
INLINE Part shifted(float scale, uint entry, bool down) {
  Part found = scaled(scale, scale * (down ? -0.125f : 0.125f));
  UNROLL for (uint i = 0; i < kPart; ++i) found.levels[i] = code_in(word_of(entry), 2u * i, 2u, 1.0f);
  return found;
}

template <>
INLINE Part block_part<k_iq1_s>(const device uint8_t* block, uint step, uint within) {
  const uint rest = halves_at(block + step * 4u)[17u + within / 32u];
  const uint index = index_of((block + step * 8u)[2u + within / 8u], rest, within / 8u % 4u * 3u, 3u);
  return shifted(odd_multiple(scale_at<k_f16>(block, 0u), rest, 12u, 3u), looked_up<k_iq1_s>(index), rest >= 0x8000u);
}

template <>
INLINE Part block_part<k_iq1_m>(const device uint8_t* block, uint step, uint within) {
  const uint early = words_at(block)[12] & 0xF000F000u, late = words_at(block)[13] & 0xF000F000u, nibbles = early >> 12 | late >> 4;
  const float scale = odd_multiple(from_16_bits<k_f16>(nibbles | nibbles >> 12), halves_at(block + step * 2u)[24], within / 16u * 3u, 3u);
  const uint high = words_at(block + step * 4u)[8], index = index_of((block + step * 8u)[within / 8u], high, within / 2u, 3u);
  return shifted(scale, looked_up<k_iq1_m>(index), (high & 8u << within / 2u) != 0u);
}

}  // namespace firewing
