// Light kernels that see one row at a time: norms, activations, rotation, routing and mixing.

inline void norm(const float* x, Index groups, Index width, const float* gain, Index gain_size, float divisor, float eps,
                 float* out) {
  parallel_rows(groups, width, [&](Index group) {
    const Index start = group * width;
    const float scale = 1.f / std::sqrt(dot(x + start, x + start, width) / divisor + eps);
    const float* gains = gain ? gain + start % gain_size : nullptr;
    for (Index i = 0; i < width; i += kLanes) {
      const Vec scaled = load_some(x + start + i, width - i) * scale;
      store_some(out + start + i, gains ? scaled * load_some(gains + i, width - i) : scaled, width - i);
    }
  });
}

constexpr float kClamp = 7;

INLINE Vec activated(Vec x, Activation kind) {
  if (kind == Activation::silu) return silu(x);
  if (kind == Activation::sigmoid) return sigmoid(x);
  if (kind == Activation::exp) return exp(x);
  if (kind == Activation::gelu_tanh) return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
  if (kind == Activation::tanh) return 2.f * sigmoid(2.f * x) - 1.f;
  if (kind == Activation::clamped_swiglu) return x = x > kClamp ? splat(kClamp) : x, x * sigmoid(1.702f * x);
  for (Index i = 0; i < kLanes; ++i) x[i] = x[i] > 20.f ? x[i] : std::log1p(std::exp(x[i]));
  return x;
}

INLINE Vec activated(Vec x, Activation kind, Vec factor) {
  if (kind == Activation::clamped_swiglu) factor = (factor > kClamp ? splat(kClamp) : factor < -kClamp ? splat(-kClamp) : factor) + 1.f;
  return activated(x, kind) * factor;
}

inline void activate(const float* x, const float* factor, Index size, Activation kind, float* out) {
  constexpr Index kTask = 8192;
  parallel_for((size + kTask - 1) / kTask, [&](Index task) {
    for (Index i = task * kTask; i < std::min(size, (task + 1) * kTask); i += kLanes) {
      const Vec value = load_some(x + i, size - i);
      store_some(out + i, factor ? activated(value, kind, load_some(factor + i, size - i)) : activated(value, kind), size - i);
    }
  });
}

inline void add_scaled(const float* a, const float* b, float factor, Index size, float* out) {
  for (Index i = 0; i < size; ++i) out[i] = a[i] + b[i] * factor;
}

inline void row_dot(const float* a, const float* b, Index rows, Index width, float* out) {
  parallel_rows(rows, width, [&](Index row) { out[row] = dot(a + row * width, b + row * width, width); });
}

inline void rope(const float* x, const float* cos, const float* sin, Index rows, Index heads, Index width, Index pairs,
                 float* out) {
  parallel_rows(rows * heads, width, [&](Index head) {
    const float *from = x + head * width, *c = cos + head / heads * pairs, *s = sin + head / heads * pairs;
    float* to = out + head * width;
    for (Index i = 0; i < pairs; ++i) {
      to[i] = from[i] * c[i] - from[pairs + i] * s[i];
      to[pairs + i] = from[pairs + i] * c[i] + from[i] * s[i];
    }
    std::copy(from + 2 * pairs, from + width, to + 2 * pairs);
  });
}

// The positions of the `top` largest scores, largest first. The lower position wins a tie; NaN comes last.
inline std::vector<int32_t> best_positions(const float* scores, Index count, Index top) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  const auto rank = [&](int32_t i) { return std::pair(std::isnan(scores[i]) ? INFINITY : -scores[i], i); };
  std::partial_sort(order.begin(), order.begin() + top, order.end(), [&](int32_t a, int32_t b) { return rank(a) < rank(b); });
  order.resize(top);
  return order;
}

inline void route(const float* logits, Index rows, Index experts, Index top, bool normalize, int32_t* indices, float* weights) {
  parallel_rows(rows, 8 * experts, [&](Index row) {
    const float* scores = logits + row * experts;
    const auto best = best_positions(scores, experts, top);
    const auto odds_of = [&](Index expert) { return std::exp(scores[expert] - scores[best[0]]); };
    float total = 0;
    for (Index i = 0; i < (normalize ? top : experts); ++i) total += odds_of(normalize ? best[i] : i);
    for (Index i = 0; i < top; ++i) indices[row * top + i] = best[i], weights[row * top + i] = odds_of(best[i]) / total;
  });
}

inline void mix(const float* const* terms, const float* weights, Index rows, Index count, Index width, float* out) {
  parallel_rows(rows, count * width, [&](Index row) {
    for (Index i = 0; i < width; i += kLanes) {
      Vec total{};
      for (Index term = row * count; term < (row + 1) * count; ++term)
        total = fma(splat(weights[term]), load_some(terms[term] + i, width - i), total);
      store_some(out + row * width + i, total, width - i);
    }
  });
}
