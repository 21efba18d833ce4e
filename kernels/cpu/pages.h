// Memory for weights, in huge pages where Linux gives them. Kernels then miss fewer address translations,
// and a direct read has a few pieces of memory to pin instead of hundreds.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <new>

namespace firewing {

// For the whole huge pages inside memory that is about to be filled. One fault then does the work of 512.
inline void prefer_huge_pages(std::byte* start, size_t bytes) {
  constexpr uintptr_t kHuge = 2 << 20;
  const uintptr_t first = (uintptr_t(start) + kHuge - 1) / kHuge * kHuge, end = (uintptr_t(start) + bytes) / kHuge * kHuge;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

// Zeroed pages, to be given back with munmap. Blocks lie end to end, so that small ones share a huge page.
inline std::byte* take_pages(size_t bytes) {
  constexpr size_t kStretch = 256 << 20;  // addresses only: memory is taken as it is touched
  static std::mutex taking;
  static std::byte* next = nullptr;
  static size_t left = 0;
  std::lock_guard lock(taking);
  if (bytes > left) {
    const size_t size = std::max(bytes, kStretch);
    void* fresh = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (fresh == MAP_FAILED) throw std::bad_alloc();
    madvise(fresh, size, MADV_HUGEPAGE);
    if (left) munmap(next, left);
    next = static_cast<std::byte*>(fresh), left = size;
  }
  left -= bytes;
  return (next += bytes) - bytes;
}

}  // namespace firewing
