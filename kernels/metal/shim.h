// Enough of Metal for a C++ compiler to run the kernels beside this file. No GPU run uses it.
//
// `device` becomes `volatile`, so that a pointer which loses its address space fails to compile here too.
#include <math.h>
#include <stdint.h>

#define UNROLL
#define INLINE inline
#define device volatile
#define constant const
#define thread
#pragma GCC poison double bfloat

typedef uint32_t uint;
typedef uint16_t ushort;
struct uint3 {
  uint x, y, z;
};

struct half {
  ushort bits;
  explicit operator float() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                      : ldexpf(exponent ? fraction + 1024 : 2 * fraction, exponent - 25);
    return bits >> 15 ? -size : size;
  }
};

struct half2 {
  half x, y;
};

template <class To, class From>
To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

namespace shim {

// An input that MLX puts in the constant address space. It does not convert to a device pointer.
template <class T>
struct Constant {
  const T* values;
  T operator[](uint i) const { return values[i]; }
};

// A SIMD group's lanes run one after another, each told what the others gave to every exchange in the round before.
// The rounds go on until no lane gives anything new, so that one exchange may feed the next.
enum { kLanes = 32, kMostCalls = 1 << 16, kMostRounds = 200 };
enum Exchange { kSum, kMax, kSumBefore, kShare };
static float given[kMostCalls][kLanes], taken[kMostCalls][kLanes];
static Exchange kinds[kMostCalls];
static uint lane, calls;
static bool first_round, changed, broken;

inline float exchange(Exchange kind, float value) {
  const uint call = calls++ % kMostCalls;
  changed |= first_round || as_type<uint>(given[call][lane]) != as_type<uint>(value);
  kinds[call] = kind, given[call][lane] = value;
  return first_round ? value : taken[call][lane];
}

// What every lane has given here, which is right once no lane gives anything new.
inline const float* shared(float value) { return exchange(kShare, value), given[(calls - 1) % kMostCalls]; }

inline void settle(uint call) {
  if (kinds[call] == kShare) return;
  float terms[kLanes], before = 0;
  __builtin_memcpy(terms, given[call], sizeof terms);
  for (uint width = kLanes / 2; width; width /= 2)
    for (uint i = 0; i < width; ++i) terms[i] = kinds[call] == kMax ? fmaxf(terms[i], terms[i + width]) : terms[i] + terms[i + width];
  for (uint i = 0; i < kLanes; before += given[call][i++]) taken[call][i] = kinds[call] == kSumBefore ? before : terms[0];
}

template <class Kernel>
void run_group(const Kernel& kernel, uint3 first) {
  changed = true;
  for (uint round = 0, expected = 0; changed && !broken; ++round) {
    first_round = round == 0, changed = false;
    for (lane = 0; lane < kLanes; ++lane) {
      calls = 0;
      kernel(uint3{first.x + lane, first.y, first.z}, lane);
      if (first_round && lane == 0) expected = calls;
      broken |= calls != expected || calls > kMostCalls || round > kMostRounds;  // on a GPU, a sum that some lanes miss is undefined
    }
    for (uint call = 0; call < expected && changed && !broken; ++call) settle(call);
  }
}

// False if the kernel used a SIMD group in a way that this cannot stand for. Threadgroups are one SIMD group wide.
template <class Kernel>
bool run_grid(const uint* grid, const Kernel& kernel) {
  broken = false;
  for (uint z = 0; z < grid[2]; ++z)
    for (uint y = 0; y < grid[1]; ++y)
      for (uint x = 0; x < grid[0]; x += kLanes) run_group(kernel, uint3{x, y, z});
  return !broken;
}

}  // namespace shim

namespace metal {

inline float simd_sum(float value) { return shim::exchange(shim::kSum, value); }
inline float simd_max(float value) { return shim::exchange(shim::kMax, value); }
inline float simd_prefix_exclusive_sum(float value) { return shim::exchange(shim::kSumBefore, value); }
inline float simd_shuffle_xor(float value, ushort mask) { return shim::shared(value)[shim::lane ^ mask]; }

// From its lowest bit up, a lane's number has bit 1 of its columns, bits 0 and 1 of its row, and bit 2 of each.
struct simdgroup_float8x8 {
  float own[2];
  float* thread_elements() { return own; }
};

inline void simdgroup_multiply_accumulate(simdgroup_float8x8& d, simdgroup_float8x8 a, simdgroup_float8x8 b, simdgroup_float8x8 c) {
  const float *left[2] = {shim::shared(a.own[0]), shim::shared(a.own[1])}, *right[2] = {shim::shared(b.own[0]), shim::shared(b.own[1])};
  const uint own_row = shim::lane & 0x16, own_columns = shim::lane & 0x09;
  for (uint k = 0; k < 8; ++k)
    for (uint e = 0; e < 2; ++e) c.own[e] = fmaf(left[k % 2][own_row | k / 2 % 2 | k / 4 * 8], right[e][own_columns | k % 4 * 2 | k / 4 * 16], c.own[e]);
  d = c;
}

template <class T>
T min(T a, T b) { return b < a ? b : a; }
template <class T>
T max(T a, T b) { return a < b ? b : a; }
// Of a number and a NaN, Metal gives the number.
template <>
inline float min(float a, float b) { return fminf(a, b); }
template <>
inline float max(float a, float b) { return fmaxf(a, b); }
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float abs(float x) { return fabsf(x); }
inline float rint(float x) { return rintf(x); }
namespace precise {
inline float exp(float x) { return expf(x); }
inline float log(float x) { return logf(x); }
inline float sqrt(float x) { return sqrtf(x); }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
}

}  // namespace metal
