// Picks kernels at run time, so that one build serves every CPU of its architecture.
#pragma once

#include <vector>

#include "kernels.h"

namespace rushlight {

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512_vnni_kernels, neon_kernels;

// The kernels that this CPU can run, fastest first.
inline std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back(&avx512_vnni_kernels);
  if (avx512) found.push_back(&avx512_kernels);
  if (avx2) found.push_back(&avx2_kernels);
#elif defined(__aarch64__)
  found.push_back(&neon_kernels);
#endif
  found.push_back(&portable_kernels);
  return found;
}

}  // namespace rushlight
