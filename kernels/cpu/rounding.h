// Rounding floats to integers that share a scale: the inputs of a quantized matrix, and the rows of a narrow KV cache.
// nbs/ops/integers.ipynb and nbs/ops/kv_cache.ipynb state both in NumPy.

constexpr Index kGroup = 32;  // the inputs that share a scale, and the weights of the smallest block

// Sizes are compared as integers, so that a NaN or an infinity wins and spoils the scale.
INLINE Ints sizes_of(Vec values) { return Ints(values) & INT32_MAX; }

INLINE Vec scale_for(Ints sizes, float top) {
  const Vec scale = Vec(across_lanes(sizes, [](Ints a, Ints b) { return larger(a, b); })) / top;
  return scale < FLT_MIN ? splat(FLT_MIN) : scale;
}

// To the nearest whole number, and to the even one in a tie.
INLINE Ints nearest(Vec values) { return Ints(Bits(values + kRounder) - Bits(splat(kRounder))); }

struct Rounded {
  int8_t codes[kGroup];
  float scale, total;       // `total` is the sum of the rounded values, which is what meets a bias
  int32_t sum, first_half;  // of the codes, which is what meets a zero point
};

// A second plane rounds what the first has left over. `out` may be the memory that value(column) reads.
INLINE void round_row(Index cols, int planes, Rounded* out, const auto& value) {
  constexpr Index kVectors = kGroup / kLanes;
  for (Index col = 0; col < cols; col += kGroup) {
    Vec values[kVectors];
    UNROLL for (Index v = 0; v < kVectors; ++v) values[v] = value(col + v * kLanes);
    for (int plane = 0; plane < planes; ++plane) {
      Ints sizes{};
      UNROLL for (Vec some : values) sizes = larger(sizes, sizes_of(some));
      const Vec scale = scale_for(sizes, 127);
      Rounded group;
      Bits sums{};  // the first half's in the upper 16 bits
      UNROLL for (Index v = 0; v < kVectors; ++v) {
        const Ints codes = nearest(values[v] / scale);
        store_narrowed(group.codes + v * kLanes, codes);
        sums += Bits(codes) + (2 * v < kVectors ? Bits(codes) << 16 : Bits{});
        values[v] -= to_float(codes) * scale;
      }
      const uint32_t both = across_lanes(sums, std::plus())[0];
      group.sum = int16_t(both), group.first_half = int16_t((both + 0x8000) >> 16);
      group.scale = scale[0], group.total = scale[0] * group.sum;
      store(out++, group);
    }
  }
}

template <class Code>
void narrow_row(const float* from, Index width, uint8_t* row) {
  uint8_t* scales = row + kv_code_bytes(width, 8 * sizeof(Code));
  store(scales - 4, 0);
  for (Index first = 0; first < width; first += kKvGroup, scales += 4) {
    const Index end = std::min(width, first + kKvGroup);
    Ints sizes{};
    for (Index i = first; i < end; i += kLanes) sizes = larger(sizes, sizes_of(load_some(from + i, end - i)));
    const Vec scale = scale_for(sizes, std::numeric_limits<Code>::max());
    Code codes[kKvGroup];
    for (Index i = first; i < end; i += kLanes) store_narrowed(codes + i - first, nearest(load_some(from + i, end - i) / scale));
    std::memcpy(row + first * sizeof(Code), codes, (end - first) * sizeof(Code));
    store(scales, scale[0]);
  }
}

// x [rows, heads, width] as rows of a KV cache, whose heads lie `capacity` rows apart.
inline void cache_rows(const float* x, Index rows, Index heads, Index width, int bits, Index capacity, uint8_t* out) {
  parallel_rows(rows * heads, width, [&](Index i) {
    uint8_t* row = out + (i % heads * capacity + i / heads) * kv_row_bytes(width, bits);
    if (bits == 32) std::memcpy(row, x + i * width, 4 * width);
    else (bits == 16 ? narrow_row<int16_t> : narrow_row<int8_t>)(x + i * width, width, row);
  });
}
