// All kernels for one instruction set. The build compiles this file once for each, naming it in FIREWING_SET.
#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <forward_list>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <span>
#include <utility>

#if defined(FIREWING_AVX512) || defined(FIREWING_AVX2)
#include <immintrin.h>
#elif defined(FIREWING_NEON)
#include <arm_neon.h>
#endif

#include "kernels.h"
#include "pool.h"

#define QUOTED(name) #name
#define NAME_OF(set) QUOTED(set)

namespace firewing::FIREWING_SET {
namespace {
#include "simd.h"
#include "simd_bytes.h"
#include "rounding.h"
#include "outer.h"
#include "formats.h"
#include "rowwise.h"
#include "streaming.h"
#include "unpackers.h"
#include "code_books.h"
#include "quantized.h"
#if defined(FIREWING_BF16DOT)
#include "dots.h"
#endif
#include "matmul.h"
#include "experts.h"
#include "attention.h"
#include "recurrent.h"
#include "combine.h"
}  // namespace

extern const Kernels kernels{NAME_OF(FIREWING_SET), linear, linears, add_scaled, matrix_rows, expert_mlp, mix, route, norm,
                             activate, row_dot, rope, attention, cache_rows, select_keys, causal_conv, gated_delta, combine_rows};

}  // namespace firewing::FIREWING_SET
