// Metal's words in C++ for OpenCL, which has the same address spaces. test_portability.py type-checks the kernels with it.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define device __global
#define constant __constant
#define thread __private

typedef unsigned char uint8_t;
typedef unsigned short ushort;
typedef unsigned uint, uint32_t;
typedef int int32_t;
typedef uint uint3 __attribute__((ext_vector_type(3)));
typedef half half2 __attribute__((ext_vector_type(2)));

template <class To, class From>
To as_type(From);

namespace metal {
template <class T>
T min(T, T);
template <class T>
T max(T, T);
float fma(float, float, float), abs(float), rint(float), simd_sum(float), simd_max(float), simd_prefix_exclusive_sum(float);
float simd_shuffle_xor(float, ushort);
struct simdgroup_float8x8 {
  float __attribute__((ext_vector_type(64))) thread& thread_elements() thread;
};
void simdgroup_multiply_accumulate(thread simdgroup_float8x8&, simdgroup_float8x8, simdgroup_float8x8, simdgroup_float8x8);
namespace precise {
float exp(float), log(float), sqrt(float), rsqrt(float);
}
}  // namespace metal
using namespace metal;  // as in MLX's preamble
