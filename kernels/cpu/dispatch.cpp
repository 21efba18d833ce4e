// Which of the compiled instruction sets this processor can run.
#include "kernels.h"

namespace firewing {

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace bf16dot { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }

const std::vector<const Kernels*>& supported_kernels() {
  static const auto found = [] {
    std::vector<const Kernels*> sets;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
      sets.push_back(&avx512::kernels);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back(&avx2::kernels);
#elif defined(__aarch64__)
    sets.push_back(&neon::kernels);
#endif
    sets.push_back(&portable::kernels);
#if defined(__x86_64__)
    if (sets.front() == &avx512::kernels && __builtin_cpu_supports("avx512bf16")) sets.push_back(&bf16dot::kernels);
#endif
    return sets;
  }();
  return found;
}

}  // namespace firewing
