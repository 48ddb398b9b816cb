// Zeroed memory that lives as long as the arena and is only taken from the system when touched.
#pragma once

#include <sys/mman.h>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#endif

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>
#include <vector>

namespace rushlight {

class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena() {
    for (auto [start, bytes] : regions_) {
      poison(static_cast<char*>(start), static_cast<char*>(start) + bytes, false);
      munmap(start, bytes);
    }
  }

  template <class T>
  T* allocate(size_t count) {
    const size_t bytes = (count * sizeof(T) + LINE - 1) / LINE * LINE + GUARD;
    if (bytes > left_) map(std::max(bytes, REGION));
    left_ -= bytes;
    poison(next_ + count * sizeof(T), next_ + bytes, true);
    return reinterpret_cast<T*>(std::exchange(next_, next_ + bytes));
  }

 private:
  // Small matrices share regions, so that they too lie on huge pages.
  static constexpr size_t LINE = 64, HUGE_PAGE = 2 << 20, REGION = 256 << 20;

  // The address sanitizer sees only whole regions, unless it is shown gaps between the allocations.
#if defined(__SANITIZE_ADDRESS__)
  static constexpr size_t GUARD = 4096;
  static void poison(char* from, char* to, bool on) {
    (on ? __asan_poison_memory_region : __asan_unpoison_memory_region)(from, to - from);
  }
#else
  static constexpr size_t GUARD = 0;
  static void poison(char*, char*, bool) {}
#endif

  void map(size_t bytes) {
    const size_t padded = bytes + 2 * HUGE_PAGE;
    void* start =
        mmap(nullptr, padded, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    regions_.emplace_back(start, padded);
#ifdef MADV_HUGEPAGE
    madvise(start, padded, MADV_HUGEPAGE);
#endif
    next_ = static_cast<char*>(start) + (-reinterpret_cast<uintptr_t>(start) % HUGE_PAGE);
    left_ = bytes;
  }

  std::vector<std::pair<void*, size_t>> regions_;
  char* next_ = nullptr;
  size_t left_ = 0;
};

}  // namespace rushlight
