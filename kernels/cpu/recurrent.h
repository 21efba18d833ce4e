// Kernels that carry state from row to row: the causal convolution and the gated delta rule.

inline void causal_conv(const float* x, const float* taps, Index rows, Index width, Index count, Index dilation, float* out) {
  parallel_rows(rows, count * width, [&](Index row) {
    for (Index i = 0; i < width; i += kLanes) {
      Vec total{};
      for (Index tap = 0; tap < count; ++tap)
        total = fma(load_some(taps + tap * width + i, width - i), load_some(x + (row + tap * dilation) * width + i, width - i), total);
      store_some(out + row * width + i, silu(total), width - i);
    }
  });
}

// The columns of a head's state do not interact, so a strip of them runs through all rows while it is in the cache.
template <Index kVectors>
INLINE void delta_strip(const float* q, const float* k, const float* v, const float* decay, const float* beta,
                        const float* state, DeltaShape shape, Index head, Index column, Index left, float* out, float* new_state) {
  const auto [rows, key_heads, heads, key_width, width] = shape;
  const Index origin = head * key_width * width + column;
  Vec* strip = reinterpret_cast<Vec*>(scratch(Scratch::scores, key_width * kVectors * kLanes));
  for (Index d = 0; d < key_width; ++d)
    UNROLL for (Index c = 0; c < kVectors; ++c) strip[d * kVectors + c] = load_some(state + origin + d * width + c * kLanes, left);
  for (Index row = 0; row < rows; ++row) {
    const Index at = row * heads + head, key_at = (row * key_heads + head / (heads / key_heads)) * key_width;
    Vec recalled[kVectors] = {}, change[kVectors], answer[kVectors] = {};
    for (Index d = 0; d < key_width; ++d)
      UNROLL for (Index c = 0; c < kVectors; ++c) recalled[c] = fma(strip[d * kVectors + c], splat(k[key_at + d]), recalled[c]);
    UNROLL for (Index c = 0; c < kVectors; ++c)
      change[c] = (load_some(v + at * width + column + c * kLanes, left) - recalled[c] * decay[at]) * beta[at];
    const Vec fade = splat(decay[at]);
    for (Index d = 0; d < key_width; ++d) {
      const Vec key = splat(k[key_at + d]), query = splat(q[key_at + d]);
      UNROLL for (Index c = 0; c < kVectors; ++c) {
        strip[d * kVectors + c] = fma(key, change[c], strip[d * kVectors + c] * fade);
        answer[c] = fma(strip[d * kVectors + c], query, answer[c]);
      }
    }
    UNROLL for (Index c = 0; c < kVectors; ++c) store_some(out + at * width + column + c * kLanes, answer[c], left);
  }
  for (Index d = 0; d < key_width; ++d)
    UNROLL for (Index c = 0; c < kVectors; ++c) store_some(new_state + origin + d * width + c * kLanes, strip[d * kVectors + c], left);
}

inline void gated_delta(const float* q, const float* k, const float* v, const float* decay, const float* beta,
                        const float* state, DeltaShape shape, float* out, float* new_state) {
  parallel_for(shape.value_heads, [&](Index head) {
    Index column = 0;
    for (; column + kStrip * kLanes <= shape.value_width; column += kStrip * kLanes)
      delta_strip<kStrip>(q, k, v, decay, beta, state, shape, head, column, kLanes, out, new_state);
    for (; column < shape.value_width; column += kLanes)
      delta_strip<1>(q, k, v, decay, beta, state, shape, head, column, shape.value_width - column, out, new_state);
  });
}
