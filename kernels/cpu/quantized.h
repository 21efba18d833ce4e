// The matmul that all quantized formats share. nbs/ops/matmul.ipynb states it in NumPy.
//
// Each lane is one row of the matrix. A group's 32 codes meet an input's in integers, where order does not matter, and
// the groups are then added up in float32 from first to last. One input, or its two planes, meets the codes as they are
// unpacked. For more, two tiles of rows are unpacked once into a panel in the first-level cache.

constexpr Index kPanelTiles = 2, kPanelRows = kPanelTiles * kLanes, kPanelCols = 2 * kSpan;

struct Unpacked {
  Bits codes[kQuads];
  Factors factors;
};

// The planes of a matmul's inputs, one after the other.
struct Planes {
  Matmul matmul;
  int each = matmul.planes;
  Index count = matmul.count * each;
  const Rounded* at(Index i, Index col) const { return reinterpret_cast<const Rounded*>(matmul.input(i >> (each - 1))) + col / kGroup * each + (i & (each - 1)); }
};

// totals[input][tile] += one group of weights times one of each input, which lies `at` groups after x[input].
template <Coding kCoding, Index kInputs, Index kTiles>
INLINE void add_group(Vec (&totals)[kInputs][kTiles], const Rounded* const* x, Index at, const auto& factors, const auto& codes) {
  using Sums = DotProducts<kCoding.top>;
  constexpr int kHalves = 1 + kCoding.halved, kZero = kCoding.zero - Sums::kFlipped;
  UNROLL for (int half = 0; half < kHalves; ++half) {
    Sums sums[kInputs][kTiles];
    UNROLL for (int j = 0; j < kQuads / kHalves; ++j) {
      const int quad = half * kQuads / 2 + j;
      Bits weights[kTiles];
      UNROLL for (Index t = 0; t < kTiles; ++t) weights[t] = codes(t, quad);
      UNROLL for (Index i = 0; i < kInputs; ++i)
        UNROLL for (Index t = 0; t < kTiles; ++t) sums[i][t].add(j, weights[t], Bits{} + load<uint32_t>(x[i][at].codes + 4 * quad));
    }
    UNROLL for (Index i = 0; i < kInputs; ++i) {
      const Rounded& input = x[i][at];
      const Bits whole = Bits{} + input.sum, first = Bits{} + input.first_half, summed = kHalves == 1 ? whole : half ? whole - first : first;
      const Vec total = kHalves == 1 ? splat(input.total) : to_float(summed) * input.scale;
      UNROLL for (Index t = 0; t < kTiles; ++t) {
        const Vec dot = to_float(sums[i][t].total() - summed * uint32_t(kZero));
        totals[i][t] = fma(dot * factors(t)[kCoding.scale(half)], splat(input.scale), totals[i][t]);
        if constexpr (kCoding.biased) totals[i][t] = fma(factors(t)[kCoding.scale(half) + 1], total, totals[i][t]);
      }
    }
  }
}

// Asks for a span's worth of the scales and biases that some later rows have in parts of their own.
INLINE void prefetch_factors(const Rows& rows, Index col) {
  const Matrix& w = rows.w;
  if (!w.scales) return;
  const Index weights = (rows.first + kPanelRows) * w.cols + col * kLanes;
  const Index at = w.biases ? weights * (w.scale_format == Format::f32 ? 4 : 2) >> std::countr_zero(unsigned(w.group)) : weights / micro_group(w.format);
  UNROLL for (Index line = 0; line < 8 * kLanes; line += 64) prefetch(w.scales + at + line), prefetch((w.biases ? w.biases : w.scales + 8 * kLanes) + at + line);
}

// The next tile starts at `ahead`. It is asked for two rows to a stream, since memory serves several streams faster than one.
template <class Unpacker, Index kInputs>
void multiply_directly(const Rows& rows, const Planes& planes, const uint8_t* ahead, Vec* out) {
  Vec totals[kInputs][1] = {};
  const Rounded* x[kInputs];
  UNROLL for (Index i = 0; i < kInputs; ++i) x[i] = planes.at(i, 0);
  const Index cols = rows.w.cols, each = kInputs == 1 ? 1 : planes.each, pair = 2 * row_bytes(rows.w), step = (pair * kGroup + cols - 1) / cols;
  for (Index col = 0, at = 0; col < cols; col += kSpan) {
    prefetch_factors(rows, col);
    Unpacker::unpack(rows, col, std::min(kSpan, cols - col) / kGroup, LAMBDA(Factors factors, const auto& codes) {
      UNROLL for (Index stream = 0; stream < kLanes / 2; ++stream) prefetch(ahead + stream * pair);
      if (Unpacker::kCoding.top > 127 && step > 64) UNROLL for (Index stream = 0; stream < kLanes / 2; ++stream) prefetch(ahead + stream * pair + 64);
      add_group<Unpacker::kCoding>(totals, x, at, LAMBDA(Index) { return factors; }, LAMBDA(Index, int j) { return codes(j); });
      at += each, ahead += step;
    });
  }
  UNROLL for (Index i = 0; i < kInputs; ++i) out[i] = totals[i][0];
}

template <class Unpacker>
__attribute__((noinline)) void unpack_span(const Rows& rows, Index col, Index groups, Unpacked* out) {
  constexpr int kFactors = (1 + Unpacker::kCoding.biased) * (1 + Unpacker::kCoding.halved);
  prefetch_factors(rows, col);
  Unpacker::unpack(rows, col, groups, LAMBDA(Factors factors, const auto& codes) {
    UNROLL for (int j = 0; j < kQuads; ++j) out->codes[j] = codes(j);
    UNROLL for (int i = 0; i < kFactors; ++i) out->factors[i] = factors[i];
    ++out;
  });
}

using Totals = Vec[kPanelTiles];
using Panel = Unpacked[kPanelTiles][kPanelCols / kGroup];

// Planes from `first` on, in tiles of kInputs and then of fewer.
template <Coding kCoding, Index kInputs = kPanelInputs>
void multiply_panel(const Panel& panel, Index col, Index groups, const Planes& planes, Index first, Lookahead& ahead, Totals* all) {
  Lookahead lookahead = ahead;
  for (const Index each = planes.each; first + kInputs <= planes.count; first += kInputs) {
    Vec totals[kInputs][kPanelTiles];
    const Rounded* x[kInputs];
    UNROLL for (Index i = 0; i < kInputs; ++i) x[i] = planes.at(first + i, col);
    UNROLL for (Index i = 0; i < kInputs * kPanelTiles; ++i) totals[i / kPanelTiles][i % kPanelTiles] = all[first + i / kPanelTiles][i % kPanelTiles];
    for (Index group = 0; group < groups; ++group) {
      lookahead.step();
      add_group<kCoding>(totals, x, group * each, LAMBDA(Index t) -> auto& { return panel[t][group].factors; },
                         LAMBDA(Index t, int j) { return panel[t][group].codes[j]; });
    }
    UNROLL for (Index i = 0; i < kInputs * kPanelTiles; ++i) all[first + i / kPanelTiles][i % kPanelTiles] = totals[i / kPanelTiles][i % kPanelTiles];
  }
  ahead = lookahead;
  if constexpr (kInputs > 1)
    if (first < planes.count) multiply_panel<kCoding, kInputs - 1>(panel, col, groups, planes, first, ahead, all);
}

// A span of weights, exactly: one vector for each column.
template <class Unpacker>
void dequantize_span(const Rows& rows, Index col, Index groups, Vec* out) {
  if constexpr (requires { Unpacker::dequantize; }) return Unpacker::dequantize(rows, col, groups, out);
  constexpr Coding kCoding = Unpacker::kCoding;
  Unpacked span[kSpan / kGroup];
  unpack_span<Unpacker>(rows, col, groups, span);
  for (Index group = 0; group < groups; ++group, out += kGroup)
    ROLLED for (int j = 0; j < kQuads; ++j) {
      const auto& [codes, factors] = span[group];
      const Vec* scale = &factors[kCoding.scale(2 * j / kQuads)];
      UNROLL for (int k = 0; k < 4; ++k) {
        const Vec code = to_float(byte_of(codes[j], k) - kCoding.zero);
        out[kCoding.paired ? j / 2 * 8 + 2 * k + j % 2 : 4 * j + k] = kCoding.biased ? fma(code, scale[0], scale[1]) : code * scale[0];
      }
    }
}

// How a matrix wants its inputs: split as in formats.h, as they are, paired once they are rounded, or rotated.
enum class Order { split, plain, paired, rotated };

struct FormatKernels {
  Order order;
  void (*directly[2])(const Rows&, const Planes&, const uint8_t*, Vec*);
  void (*unpack)(const Rows&, Index, Index, Unpacked*);
  void (*multiply)(const Panel&, Index, Index, const Planes&, Index, Lookahead&, Totals*);
  void (*dequantize)(const Rows&, Index, Index, Vec*);
};

template <class It>
constexpr FormatKernels kKernelsOf{std::is_same_v<It, Trellis> ? Order::rotated : It::kCoding.paired ? Order::paired : Order::plain,
                                   {multiply_directly<It, 1>, multiply_directly<It, 2>}, unpack_span<It>, multiply_panel<It::kCoding>, dequantize_span<It>};

inline const FormatKernels& kernels_of(const Matrix& w) {
  using enum Format;
  static constexpr const FormatKernels* kAffine[]{&kKernelsOf<Affine<2>>, &kKernelsOf<Affine<3>>, &kKernelsOf<Affine<4>>, &kKernelsOf<Affine<5>>,
                                                  &kKernelsOf<Affine<6>>, nullptr, &kKernelsOf<Affine<8>>};
  switch (w.format) {
    case affine: return *kAffine[w.bits - 2];
    case nvfp4: return kKernelsOf<Nvfp4>;
    case trellis: return kKernelsOf<Trellis>;
#define FORMAT(...)
#define GGUF(name, type, ...) case name: return kKernelsOf<Blocks<name, type>>;
    FIREWING_FORMATS(FORMAT, GGUF)
#undef FORMAT
#undef GGUF
    default: return kKernelsOf<SplitMxfp4>;
  }
}

inline Order order_of(const Matrix& w) { return is_quantized(w.format) ? kernels_of(w).order : Order::split; }

// Rows [begin, end) of a matmul. Those after the last whole tile go one at a time. `then` is the memory that is wanted next.
inline void multiply_quantized(const Matmul matmul, Index begin, Index end, const uint8_t* then) {
  const Matrix& w = *matmul.w;
  const FormatKernels& kernels = kernels_of(w);
  const Planes planes{matmul};
  const bool direct = matmul.planes && planes.count <= 2;
  const Index bytes = row_bytes(w), tiles = direct ? 1 : kPanelTiles, sums = std::max(planes.count, matmul.count);
  const Index steps = w.cols / kGroup * std::max<Index>(1, (planes.count + kPanelInputs - 1) / kPanelInputs);
  const Index step_bytes = (tiles * kLanes * bytes + steps - 1) / steps;
  Vec* totals = reinterpret_cast<Vec*>(scratch(Scratch::scales, sums * kPanelRows));
  const auto tile_from = [&](Index first) { return Rows{w, first, first + kLanes <= end}; };
  const auto after = [](const Rows& rows) { return rows.first + (rows.step ? kLanes : 1); };
  while (begin < end) {
    const Rows one = tile_from(begin), pair[]{one, direct || after(one) == end ? one : tile_from(after(one))};
    begin = after(pair[1]);
    Lookahead lookahead{begin < end ? w.data + begin * bytes : then, step_bytes};
    if (direct) {
      kernels.directly[planes.count - 1](one, planes, lookahead.next, totals);
    } else if (std::fill_n(totals, sums * kPanelTiles, Vec{}); matmul.planes) {
      Panel panel;
      for (Index col = 0; col < w.cols; col += kPanelCols) {
        const Index cols = std::min(kPanelCols, w.cols - col);
        for (Index t = 0; t < kPanelTiles; ++t)
          for (Index i = 0; i < cols; i += kSpan) kernels.unpack(pair[t], col + i, std::min(kSpan, cols - i) / kGroup, panel[t] + i / kGroup);
        kernels.multiply(panel, col, cols / kGroup, planes, 0, lookahead, reinterpret_cast<Totals*>(totals));
      }
    } else {
      Vec weights[kPanelTiles][kSpan];
      for (Index col = 0; col < w.cols; col += kSpan) {
        const Index cols = std::min(kSpan, w.cols - col);
        for (Index t = 0; t < kPanelTiles; ++t) kernels.dequantize(pair[t], col, cols / kGroup, weights[t]);
        for (Index group = 0; group < cols / kGroup; ++group) lookahead.step();
        const Operand panel{reinterpret_cast<float*>(weights), kLanes, kSpan * kLanes};
        add_products<kPanelTiles, Start::apart>(matmul.input(0) + col, split_stride(w.cols), matmul.count, panel, cols,
                                                reinterpret_cast<float*>(totals), kPanelRows);
      }
    }
    for (Index t = 0; t < tiles; ++t) {
      const Vec* own = totals + t;
      const Index first = pair[t].first, count = pair[t].step ? kLanes : 1;
      for (Index input = 0; input < matmul.count; ++input, own += matmul.planes == 2 ? 2 * tiles : tiles)
        store_some(matmul.result(input) + first, matmul.planes == 2 ? own[0] + own[tiles] : own[0], count);
    }
  }
}

// Rows `ids` as floats. Neighbours are unpacked together.
inline void quantized_rows(const Matrix& w, const int32_t* ids, Index count, float* out) {
  parallel_rows((count + kLanes - 1) / kLanes, kLanes * w.cols, [&](Index tile) {
    const Index begin = tile * kLanes, end = std::min(count, begin + kLanes);
    const bool together = end - begin == kLanes && std::adjacent_find(ids + begin, ids + end, [](int32_t a, int32_t b) { return b != a + 1; }) == ids + end;
    for (Index i = begin, some = together ? kLanes : 1; i < end; i += some)
      for (Index col = 0; col < w.cols; col += kSpan) {
        const Index cols = std::min(kSpan, w.cols - col);
        Vec weights[kSpan];
        kernels_of(w).dequantize({w, ids[i], together}, col, cols / kGroup, weights);
        for (Index lane = 0; lane < some; ++lane)
          for (Index c = 0; c < cols; ++c) out[(i + lane) * w.cols + col + c] = weights[c][lane];
      }
    for (Index i = begin; i < end && w.format == Format::trellis; ++i) rotate(out + i * w.cols, w.cols);
  });
}
