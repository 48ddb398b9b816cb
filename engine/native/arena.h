// Zeroed memory that lives as long as the arena and is only taken from the system when touched.
#pragma once

#include <sys/mman.h>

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
    for (auto [start, bytes] : regions_) munmap(start, bytes);
  }

  template <class T>
  T* allocate(size_t count) {
    const size_t bytes = (count * sizeof(T) + LINE - 1) / LINE * LINE;
    if (bytes > left_) map(std::max(bytes, REGION));
    left_ -= bytes;
    return reinterpret_cast<T*>(std::exchange(next_, next_ + bytes));
  }

 private:
  // Small matrices share regions, so that they too lie on huge pages.
  static constexpr size_t LINE = 64, HUGE_PAGE = 2 << 20, REGION = 256 << 20;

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
