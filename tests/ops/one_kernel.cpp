// Runs the kernel that the first argument names. The others are its own: numbers, and a file for each array.
#include <filesystem>
#include <fstream>
#include <map>

#include "instruction_set.cpp"
#include "pool.cpp"
#include "weights.h"

using namespace firewing;

struct Arguments {
  char** next;
  Index last_size = 0;
  std::map<std::string, std::vector<char>> arrays;  // on the heap, where a sanitizer knows their ends

  template <class T>
  T take() {
    if constexpr (std::is_pointer_v<T>) {
      std::vector<char>& array = arrays[*next];
      array.resize(last_size = std::filesystem::file_size(*next));
      std::ifstream(*next++).read(array.data(), last_size);
      return reinterpret_cast<T>(array.data());
    } else if constexpr (std::is_same_v<T, Matrix>) {
      const Matrix m{.format = take<Format>(), .rows = take<Index>(), .cols = take<Index>(), .scale_format = take<Format>(),
                     .bits = take<int>(), .group = take<int>(), .code_book = take<const uint8_t*>()};
      const Index offsets[]{take<Index>(), take<Index>(), take<Index>()};
      const auto memory = take<const uint8_t*>();
      return placed<Index>(m, memory, last_size, offsets);
    } else if constexpr (std::is_same_v<T, std::vector<Expert>>) {
      return {{take<Matrix>(), take<Matrix>(), take<Matrix>()}};
    } else if constexpr (std::is_same_v<T, AttentionShape>) {
      return {take<Index>(), take<Index>(), take<Index>(), take<Index>(), take<Index>(), take<Index>(), take<int>()};
    } else if constexpr (std::is_same_v<T, DeltaShape>) {
      return {take<Index>(), take<Index>(), take<Index>(), take<Index>(), take<Index>()};
    } else {
      return static_cast<T>(std::atof(*next++));
    }
  }

  template <class... T>
  void call(void (*kernel)(T...)) {
    std::apply(kernel, std::tuple<std::decay_t<T>...>{take<std::decay_t<T>>()...});  // braces keep the order
    for (const auto& [file, array] : arrays) std::ofstream(file).write(array.data(), array.size());
  }
};

int main(int, char** given) {
#define KERNEL(name) \
  if (std::string(given[1]) == #name) return Arguments{given + 2}.call(FIREWING_SET::kernels.name), 0;
  KERNEL(linear) KERNEL(matrix_rows) KERNEL(expert_mlp) KERNEL(route) KERNEL(norm) KERNEL(activate) KERNEL(attention)
  KERNEL(cache_rows) KERNEL(select_keys) KERNEL(gated_delta)
  return 1;
}
