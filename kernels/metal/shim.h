// Enough of Metal for a C++ compiler to run the kernels beside this file. No GPU run uses it.
//
// `device` becomes `volatile`, so that a pointer which loses its address space fails to compile here too.
#include <math.h>
#include <stdint.h>

#define UNROLL
#define device volatile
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

// A SIMD group's lanes run one after another, twice: first to learn what each gives to every sum, then with the sums.
enum { kLanes = 32, kMostSums = 64 };
static float given[kMostSums][kLanes], sums[kMostSums];
static uint lane, calls;
static bool replaying, broken;

template <class Kernel>
void run_group(const Kernel& kernel, uint3 first) {
  uint expected = 0;
  for (int pass = 0; pass < (expected ? 2 : 1); ++pass) {
    replaying = pass == 1;
    for (lane = 0; lane < kLanes; ++lane) {
      calls = 0;
      kernel(uint3{first.x + lane, first.y, first.z}, lane);
      if (!replaying && lane == 0) expected = calls;
      broken |= calls != expected || calls > kMostSums;  // on a GPU, a sum that some lanes miss is undefined
    }
    for (uint call = 0; call < expected && !replaying && !broken; ++call) {
      float terms[kLanes];
      __builtin_memcpy(terms, given[call], sizeof terms);
      for (uint width = kLanes / 2; width; width /= 2)
        for (uint i = 0; i < width; ++i) terms[i] += terms[i + width];
      sums[call] = terms[0];
    }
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

inline float simd_sum(float value) {
  const uint call = shim::calls++ % shim::kMostSums;
  float& given = shim::given[call][shim::lane];
  if (!shim::replaying) return given = value;
  shim::broken |= as_type<uint>(given) != as_type<uint>(value);  // one sum feeds another, which a replay cannot do
  return shim::sums[call];
}

template <class T>
T min(T a, T b) { return b < a ? b : a; }
template <class T>
T max(T a, T b) { return a < b ? b : a; }
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float abs(float x) { return fabsf(x); }
namespace precise {
inline float exp(float x) { return expf(x); }
}

}  // namespace metal
