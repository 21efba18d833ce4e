// Turning weights that are stored as floats into vectors, one format at a time. Quantized ones are in unpackers.h.
//
// A step is 2 * kLanes neighbouring weights of a row, delivered as the even ones and the odd ones: a 32-bit
// lane holds two BF16 values, so that split costs one shift and one mask. Inputs are split alike beforehand.
// A reader is made for a few rows starting at `first`, and its `at(row, step, odd)` counts rows from there.

constexpr Index kStep = 2 * kLanes;

INLINE Vec from_e4m3(Bits byte) {
  const Bits size = byte & 0x7F, sign = (byte & 0x80) << 24;
  const Bits normal = (size << 20) + (120 << 23), not_a_number = Bits{} + 0x7FC00000;
  return Vec(sign | (size < 8 ? Bits(to_float(size) * 0x1p-9f) : size == 0x7F ? not_a_number : normal));
}

// 2^(byte - 127).
INLINE Vec from_e8m0(Bits byte) { return Vec(larger(Ints(byte << 23), Ints{} + (1 << 22))); }

// kLanes plain values in their stored order.
INLINE Vec load_plain(const uint8_t* data, Format format, Index at) {
  if (format == Format::f32) return load(data + 4 * at);
  return format == Format::bf16 ? Vec(widen16(data + 2 * at) << 16) : load_f16(data + 2 * at);
}

// From the start of a row to that of the next.
inline Index row_bytes(const Matrix& w) {
  switch (w.format) {
    case Format::f32: return 4 * w.cols;  // the float formats are spelled out, which spares each tile a division
    case Format::bf16: case Format::f16: return 2 * w.cols;
    case Format::fp8: case Format::mxfp8: return w.cols;
    case Format::lossless: return w.cols / kLosslessBlock * kLosslessBlockBytes;
    case Format::affine: return w.cols * w.bits / 8;
    case Format::trellis: return trellis::row_bytes(w.cols, w.bits);
    case Format::mxfp4_interleaved: return w.cols;
    default: return w.cols / info_of(w.format).weights * info_of(w.format).bytes;
  }
}

// Memory that a later tile will read, asked for a little at each step of this one.
struct Lookahead {
  const uint8_t* next = nullptr;
  Index bytes_per_step = 0;
  INLINE void step() {
    for (Index line = 0; line < bytes_per_step; line += 64) prefetch(next + line);
    next += bytes_per_step;
  }
};

struct StoredRows {
  const uint8_t* data;
  Index stride;
  StoredRows(const Matrix& w, Index first) : data(w.data + first * row_bytes(w)), stride(row_bytes(w)) {}
  StoredRows(const uint8_t* data, Index stride) : data(data), stride(stride) {}
};

struct Bf16Rows : StoredRows {
  using StoredRows::StoredRows;
  INLINE Vec at(Index row, Index step, bool odd) const {
    const Bits pairs = load<Bits>(data + row * stride + step * 2 * kStep);
    return Vec(odd ? pairs & 0xFFFF0000 : pairs << 16);
  }
};

struct F16Rows : StoredRows {
  using StoredRows::StoredRows;
  INLINE Vec at(Index row, Index step, bool odd) const {
    const uint8_t* from = data + row * stride + step * 2 * kStep;
    return odd ? odds(load_f16(from), load_f16(from + kStep)) : evens(load_f16(from), load_f16(from + kStep));
  }
};

struct F32Rows : StoredRows {
  using StoredRows::StoredRows;
  INLINE Vec at(Index row, Index step, bool odd) const {
    const uint8_t* from = data + row * stride + step * 4 * kStep;
    return odd ? odds(load(from), load(from + 4 * kLanes)) : evens(load(from), load(from + 4 * kLanes));
  }
};

// Rows that another reader has already put in the order of the inputs, kept as floats.
struct SplitRows {
  const float* data;
  Index stride;
  INLINE Vec at(Index row, Index step, bool odd) const { return load(data + row * stride + step * kStep + odd * kLanes); }
};

// E4M3 values times the scale of their square block, or in MXFP8 of their group.
struct Fp8Rows : StoredRows {
  const float* scales;
  Index groups;
  int steps_per_group_log2;

  Fp8Rows(const Matrix& w, Index first, Index count)
      : StoredRows(w, first), groups((w.cols + w.group - 1) / w.group), steps_per_group_log2(__builtin_ctzl(w.group / kStep)) {
    float* upcast = scratch(Scratch::scales, count * groups + kLanes);
    for (Index row = 0; row < count; ++row)
      for (Index i = 0; i < groups; i += kLanes)
        store(upcast + row * groups + i, w.format == Format::mxfp8 ? from_e8m0(widen8(w.scales + (first + row) * groups + i))
                                                                   : load_plain(w.scales, w.scale_format, (first + row) / w.group * groups + i));
    scales = upcast;
  }

  INLINE Vec at(Index row, Index step, bool odd) const {
    const Bits pairs = widen16(data + row * stride + step * kStep);
    return from_e4m3(odd ? pairs >> 8 : pairs) * scales[row * groups + (step >> steps_per_group_log2)];
  }
};

// Hadamard's transform of each block, in place. A trellis matrix is multiplied in its own coordinates, so its input takes it first.
inline void rotate(float* values, Index cols) {
  for (float* block = values; block < values + cols; block += trellis::kBlock) {
    for (Index half = kLanes; half < trellis::kBlock; half *= 2)
      for (Index i = 0; i < trellis::kBlock; i += kLanes)
        if (!(i & half)) {
          const Vec a = load(block + i), b = load(block + i + half);
          store(block + i, a + b), store(block + i + half, a - b);
        }
    for (Index i = 0; i < trellis::kBlock; i += kLanes) {
      Vec value = load(block + i);
      UNROLL for (uint32_t half = 1; half < kLanes; half *= 2)
        value = Vec(pick(Bits(value), lane_numbers() ^ half)) + ((lane_numbers() & half) != 0 ? -value : value);
      store(block + i, value * 0.125f);
    }
  }
}

// The weights of a lossless matrix that its table misses, from row `first` on.
class Exceptions {
 public:
  Exceptions(const Matrix& w, Index first)
      : count_(w.exceptions), positions_(w.data + kLosslessHeaderBytes + w.rows * row_bytes(w)), highs_(positions_ + 4 * count_) {
    for (Index end = count_; next_ < end;) {
      const Index middle = (next_ + end) / 2;
      position(middle) < first * w.cols ? next_ = middle + 1 : end = middle;
    }
  }

  // Calls use(position - begin, high byte) for those among the next `size` weights.
  template <class Use>
  INLINE void each(Index begin, Index size, const Use& use) {
    for (; next_ < count_ && position(next_) < begin + size; ++next_)
      if (position(next_) >= begin) use(position(next_) - begin, highs_[next_]);
  }

 private:
  Index position(Index i) const { return load<uint32_t>(positions_ + 4 * i); }
  Index count_, next_ = 0;
  const uint8_t *positions_, *highs_;
};

// Walks down a lossless matrix, rebuilding a few rows of BF16 at a time in the first-level cache.
// They then take the BF16 path itself, which is why the two formats cannot differ.
class LosslessWalk {
 public:
  LosslessWalk(const Matrix& w, Index first) : w_(w), exceptions_(w, first) {}

  Bf16Rows rows(Index first, Index count, Lookahead& lookahead) {
    auto* out = reinterpret_cast<uint8_t*>(scratch(Scratch::scales, count * w_.cols / 2));
    const uint8_t* blocks = w_.data + kLosslessHeaderBytes + first * row_bytes(w_);
    const Index begin = first * w_.cols, size = count * w_.cols;
    alignas(16) uint8_t table[16];
    std::memcpy(table, w_.data, 16);
    const uint8_t* ahead = lookahead.next;
    for (Index i = 0; i < size / kLosslessBlock; ++i) {
      prefetch(ahead + i * 48);  // half of the lookahead here, half while multiplying
      expand_block(table, blocks + i * kLosslessBlockBytes, out + i * 2 * kLosslessBlock);
    }
    lookahead = {ahead + size / kLosslessBlock * 48, lookahead.bytes_per_step / 2};
    exceptions_.each(begin, size, [&](Index place, uint8_t high) { out[2 * place + 1] = high; });
    return {out, 2 * w_.cols};
  }

 private:
  const Matrix& w_;
  Exceptions exceptions_;
};
