// Which of the compiled instruction sets this processor can run.
#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace firewing {

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avxvnni { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512vnni { extern const Kernels kernels; }
namespace bf16dot { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace neondot { extern const Kernels kernels; }

const std::vector<const Kernels*>& supported_kernels() {
  static const auto found = [] {
    std::vector<const Kernels*> sets{&portable::kernels};
    const auto prefer = [&](bool runs, const Kernels& set) { return runs && (sets.insert(sets.begin(), &set), true); };
#if defined(__x86_64__)
    unsigned features = 0, unused;
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    if (prefer(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"), avx2::kernels)) prefer(features & bit_AVXVNNI, avxvnni::kernels);
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
    if (prefer(wide, avx512::kernels) && prefer(__builtin_cpu_supports("avx512vnni"), avx512vnni::kernels) && __builtin_cpu_supports("avx512bf16"))
      sets.push_back(&bf16dot::kernels);
#elif defined(__aarch64__)
    prefer(true, neon::kernels), prefer(getauxval(AT_HWCAP) & HWCAP_ASIMDDP, neondot::kernels);
#endif
    return sets;
  }();
  return found;
}

}  // namespace firewing
