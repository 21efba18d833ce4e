// Attention, and the indexer's choice of keys for sparse attention.
//
// Each lane of a vector is one head of one query, so no sum crosses lanes and lanes never affect each other.
// Keys are taken in blocks that start at fixed positions, with a running maximum for the softmax. A key that
// a lane may not see gets the weight 0 exactly, which leaves that lane's sums as they were.

constexpr Index kKeyBlock = 64, kKeyTile = kStrip == 4 ? 8 : 4;

// scores[key][lane] = sum over d of keys[key][d] * queries[d][lane], for a block of keys.
template <Index kVectors>
INLINE void score_keys(const float* queries, const float* const* keys, Index count, Index width, float* scores) {
  for (Index first = 0; first < count; first += kKeyTile) {
    Vec totals[kKeyTile][kVectors] = {};
    for (Index d = 0; d < width; ++d)
      UNROLL for (Index k = 0; k < kKeyTile; ++k)
        UNROLL for (Index v = 0; v < kVectors; ++v)
          totals[k][v] = fma(splat(keys[first + k][d]), load(queries + (d * kVectors + v) * kLanes), totals[k][v]);
    std::memcpy(scores + first * kVectors * kLanes, totals, sizeof totals);
  }
}

// outs[lane] = outs[lane] * keep[lane] + sum over keys of weights[key][lane] * values[key], for kCount lanes.
template <Index kCount, Index kVectors>
INLINE void add_strip(const float* weights, Index lanes, const float* keep, const float* const* values, Index count,
                      Index column, Index left, float* outs, Index stride) {
  Vec totals[kCount][kVectors];
  UNROLL for (Index l = 0; l < kCount; ++l)
    UNROLL for (Index v = 0; v < kVectors; ++v) totals[l][v] = load(outs + l * stride + column + v * kLanes) * keep[l];
  for (Index k = 0; k < count; ++k)
    UNROLL for (Index v = 0; v < kVectors; ++v) {
      const Vec value = load_some(values[k] + column + v * kLanes, left);
      UNROLL for (Index l = 0; l < kCount; ++l) totals[l][v] = fma(splat(weights[k * lanes + l]), value, totals[l][v]);
    }
  UNROLL for (Index l = 0; l < kCount; ++l)
    UNROLL for (Index v = 0; v < kVectors; ++v) store(outs + l * stride + column + v * kLanes, totals[l][v]);
}

template <Index kCount>
void add_values(const float* weights, Index lanes, const float* keep, const float* const* values, Index count, Index width,
                float* outs, Index stride) {
  Index column = 0;
  for (; column + kStrip * kLanes <= width; column += kStrip * kLanes)
    add_strip<kCount, kStrip>(weights, lanes, keep, values, count, column, kLanes, outs, stride);
  for (; column < width; column += kLanes)
    add_strip<kCount, 1>(weights, lanes, keep, values, count, column, width - column, outs, stride);
}

struct AttentionCall {
  const float *q, *keys, *values;
  const int32_t* visible;
  AttentionShape shape;
  float scale;
  const float* sinks;  // for each head, the score of one more key whose value is zero; or null
  float* out;
};

// Lanes [first, first + used) of one key/value head. Lane n is head n % group of query n / group.
template <Index kVectors>
void attend(const AttentionCall& call, Index kv_head, Index first, Index used) {
  constexpr Index kWide = kVectors * kLanes;
  const auto [_, heads, kv_heads, capacity, width, selected] = call.shape;
  const Index group = heads / kv_heads, stride = round_up(width, kLanes);
  const auto offset = [&, heads = heads, width = width](Index lane) {
    return ((first + lane) / group * heads + kv_head * group + (first + lane) % group) * width;
  };
  float* queries = scratch(Scratch::scores, kWide * (2 * stride + kKeyBlock));
  float *outs = queries + kWide * stride, *weights = outs + kWide * stride;
  std::fill(queries, weights, 0.f);

  const int32_t* list = selected ? call.visible + first / group * selected : nullptr;
  const Index listed = list ? std::find_if(list, list + selected, [](int32_t key) { return key < 0; }) - list : 0;
  int32_t begins[kWide] = {}, ends[kWide] = {};
  for (Index lane = 0; lane < used; ++lane) {
    for (Index d = 0; d < width; ++d) queries[d * kWide + lane] = call.q[offset(lane) + d] * call.scale;
    begins[lane] = list ? 0 : call.visible[(first + lane) / group * 2];
    ends[lane] = list ? listed : call.visible[(first + lane) / group * 2 + 1];
  }
  const Index begin = *std::min_element(begins, begins + used), end = *std::max_element(ends, ends + used);
  const auto row_of = [&, capacity = capacity, width = width](Index key) {
    key = std::min(key, end - 1);
    return (kv_head * capacity + (list ? list[key] : key)) * width;
  };

  Vec peaks[kVectors], totals[kVectors] = {};
  for (Vec& peak : peaks) peak = splat(-FLT_MAX);
  for (Index lane = 0; call.sinks && lane < used; ++lane)
    if (const float sink = call.sinks[kv_head * group + (first + lane) % group]; sink > -FLT_MAX)
      peaks[lane / kLanes][lane % kLanes] = sink, totals[lane / kLanes][lane % kLanes] = 1;
  for (Index block = begin / kKeyBlock * kKeyBlock; block < end; block += kKeyBlock) {
    const Index count = std::min(kKeyBlock, end - block);
    const float *keys[kKeyBlock], *values[kKeyBlock];
    for (Index k = 0; k < kKeyBlock; ++k) keys[k] = call.keys + row_of(block + k), values[k] = call.values + row_of(block + k);
    for (Index k = 0; k < count; k += kKeyTile) {
      if constexpr (kVectors == 1)  // few queries: the wait is for memory
        for (Index next = k; next < k + kKeyTile; ++next)
          for (Index d = 0; d < width; d += 16)
            __builtin_prefetch(values[next] + d, 0, 2), __builtin_prefetch(call.keys + row_of(block + next + 2 * kKeyTile) + d, 0, 2);
      score_keys<kVectors>(queries, keys + k, kKeyTile, width, weights + k * kWide);
    }
    float keep[kWide];
    for (Index v = 0; v < kVectors; ++v) {
      const Ints from = load<Ints>(begins + v * kLanes), to = load<Ints>(ends + v * kLanes);
      float* column = weights + v * kLanes;
      Vec peak = peaks[v];
      for (Index k = 0; k < count; ++k) {
        const int32_t key = block + k;
        const Vec score = (from <= key) & (to > key) ? load(column + k * kWide) : splat(-INFINITY);
        store(column + k * kWide, score);
        peak = larger(score, peak);
      }
      const Vec kept = exp(peaks[v] - peak);
      peaks[v] = peak, totals[v] *= kept;
      store(keep + v * kLanes, kept);
      for (Index k = 0; k < count; ++k) {
        const Vec weight = exp(load(column + k * kWide) - peak);
        store(column + k * kWide, weight);
        totals[v] += weight;
      }
    }
    Index lane = 0;
    for (; lane + 2 < used; lane += 4) add_values<4>(weights + lane, kWide, keep + lane, values, count, width, outs + lane * stride, stride);
    if (lane < used) add_values<2>(weights + lane, kWide, keep + lane, values, count, width, outs + lane * stride, stride);
  }
  for (Index lane = 0; lane < used; ++lane)
    for (Index d = 0; d < width; ++d) call.out[offset(lane) + d] = outs[lane * stride + d] / totals[lane / kLanes][lane % kLanes];
}

inline void attention(const float* q, const float* keys, const float* values, const int32_t* visible, AttentionShape shape,
                      float scale, const float* sinks, float* out) {
  const AttentionCall call{q, keys, values, visible, shape, scale, sinks, out};
  const Index group = shape.heads / shape.kv_heads, lanes = shape.queries * group;
  const Index run = shape.selected ? group : lanes;  // lanes that read the same list of keys
  const Index per_run = (run + 2 * kLanes - 1) / (2 * kLanes), per_head = lanes / run * per_run;
  parallel_for(shape.kv_heads * per_head, [&](Index task) {
    const Index piece = per_head - 1 - task % per_head;  // the last queries see the most keys, so they go first
    const Index inside = piece % per_run * 2 * kLanes, used = std::min(2 * kLanes, run - inside);
    (used > kLanes ? attend<2> : attend<1>)(call, task / per_head, piece / per_run * run + inside, used);
  });
}

// The `top` best of the blocks offered so far. They are offered in ascending order, so the earlier one wins a tie.
struct BestBlocks {
  std::vector<std::pair<float, int32_t>> ranks;  // minus the score, and the block
  float bar = -1.f;                              // what a block must beat; no score is negative

  void trim(Index top) {
    if (Index(ranks.size()) <= top) return;
    std::nth_element(ranks.begin(), ranks.begin() + top - 1, ranks.end());
    ranks.resize(top);
    bar = -ranks.back().first;
  }
};

constexpr Index kBlockTile = 2 * kLanes, kSelectRows = 32, kSelectHeads = 4;

// One query's scores for a tile of blocks [width][kBlockTile]. Each lane is a block, so no sum crosses lanes.
INLINE void score_blocks(const float* query, const float* tile, Index heads, Index width, Vec (&scores)[2]) {
  for (Index first = 0; first < heads; first += kSelectHeads) {
    Vec totals[kSelectHeads][2] = {};
    for (Index d = 0; d < width; ++d)
      UNROLL for (Index h = 0; h < kSelectHeads; ++h)
        UNROLL for (Index v = 0; v < 2; ++v)
          totals[h][v] = fma(splat(query[std::min(first + h, heads - 1) * width + d]), load(tile + d * kBlockTile + v * kLanes), totals[h][v]);
    UNROLL for (Index h = 0; h < kSelectHeads; ++h)
      UNROLL for (Index v = 0; v < 2; ++v) scores[v] += first + h < heads ? larger(totals[h][v], Vec{}) : Vec{};
  }
}

// Every query scores every earlier block, which is the one cost of a prompt that grows with the square of its length.
inline void select_keys(const float* q, const float* blocks, Index rows, Index heads, Index width, Index first,
                        Index block_size, Index top, int32_t* out) {
  const Index listed = (top + 1) * block_size - 1;
  const auto complete = [&](Index row) { return (first + row + 1) / block_size; };
  parallel_for((rows + kSelectRows - 1) / kSelectRows, [&](Index task) {
    const Index begin = task * kSelectRows, end = std::min(rows, begin + kSelectRows), count = complete(end - 1);
    float* tile = scratch(Scratch::scores, width * kBlockTile);
    BestBlocks best[kSelectRows];
    for (Index start = 0; start < count; start += kBlockTile) {
      for (Index b = 0; b < kBlockTile; ++b)
        for (Index d = 0; d < width; ++d) tile[d * kBlockTile + b] = blocks[std::min(start + b, count - 1) * width + d];
      for (Index row = begin; row < end; ++row) {
        BestBlocks& kept = best[row - begin];
        Vec scores[2] = {};
        score_blocks(q + row * heads * width, tile, heads, width, scores);
        if (sum(larger(scores[0], scores[1]) > kept.bar ? splat(1.f) : Vec{}) == 0) continue;
        for (Index b = 0; b < std::min(kBlockTile, complete(row) - start); ++b)
          if (const float score = scores[b / kLanes][b % kLanes]; score > kept.bar) kept.ranks.emplace_back(-score, start + b);
        if (Index(kept.ranks.size()) >= 2 * top) kept.trim(top);
      }
    }
    for (Index row = begin; row < end; ++row) {
      BestBlocks& kept = best[row - begin];
      kept.trim(top);
      std::sort(kept.ranks.begin(), kept.ranks.end(), [](auto a, auto b) { return a.second < b.second; });
      int32_t* to = out + row * listed;
      for (const auto& [_, block] : kept.ranks)
        for (Index i = 0; i < block_size; ++i) *to++ = block * block_size + i;
      for (Index key = complete(row) * block_size; key <= first + row; ++key) *to++ = key;
      std::fill(to, out + (row + 1) * listed, -1);
    }
  });
}
