// What all the Metal kernels share. MLX puts the headers before each kernel, whose signature it writes itself.
//
// The code is C++14 without `bfloat`, atomics or threadgroup memory. Indices have 32 bits, which is enough for a
// buffer under 2 GiB. Nothing is loaded in units above 4 bytes, since that is all the alignment a slot promises.
#ifndef UNROLL
#define UNROLL _Pragma("clang loop unroll(full)")
#define INLINE inline __attribute__((always_inline))  // or an array of sums would leave the registers
#endif

namespace firewing {

enum : uint { kLanes = 32 };

INLINE float lowest() { return as_type<float>(0xFF7FFFFFu); }

INLINE float sigmoid(float x) {
  const float small = metal::precise::exp(-metal::abs(x));
  return (x < 0.0f ? small : 1.0f) / (1.0f + small);
}

// Metal has no log1p, so a small term takes the series.
INLINE float log_add_exp(float a, float b) {
  const float t = metal::precise::exp(-metal::abs(a - b));
  return metal::max(a, b) + (t < 0.03f ? t * (1.0f - t * (0.5f - t * (1.0f / 3.0f - t / 4.0f))) : metal::precise::log(1.0f + t));
}

enum : int { kSilu = 1, kGeluTanh = 2, kClamped = 3 };

// Every gate is x * sigmoid(t). Written with tanh, GELU would overflow in Metal's fast library.
// Its min and max would turn a NaN into a number.
template <int GATE>
INLINE float gated(float x, float factor) {
  if (GATE == kClamped) x = x > 7.0f ? 7.0f : x, factor = (factor > 7.0f ? 7.0f : factor < -7.0f ? -7.0f : factor) + 1.0f;
  return x * sigmoid(GATE == kSilu ? x : GATE == kClamped ? 1.702f * x : x * metal::fma(x * x, 0.0713548163f, 1.59576912f)) * factor;
}

// One value of a KV cache: a whole word, or the signed code from `bit` on times its scale.
template <int kBits>
INLINE float cached(uint word, uint bit, float scale) {
  return kBits == 32 ? as_type<float>(word) : float(as_type<int>(word << (32u - uint(kBits) - bit)) >> (32 - kBits)) * scale;
}

}  // namespace firewing
