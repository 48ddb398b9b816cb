// Picks kernels at run time, so that one build serves every CPU of its architecture.
#pragma once

#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernels.h"

namespace rushlight {

extern const Kernels portable_kernels, avx2_kernels, avx_vnni_kernels, avx512_kernels, avx512_vnni_kernels;
extern const Kernels neon_kernels, neon_dotprod_kernels, neon_i8mm_kernels;

#if defined(__x86_64__)
// Older compilers do not know this one by name.
inline bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
}
#elif defined(__APPLE__)
inline bool has_feature(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
}
inline bool has_dotprod() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
inline bool has_i8mm() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
#elif defined(__linux__)
// The bits of HWCAP_ASIMDDP and HWCAP2_I8MM, which older headers lack.
inline bool has_dotprod() { return getauxval(AT_HWCAP) & 1 << 20; }
inline bool has_i8mm() { return getauxval(AT_HWCAP2) & 1 << 13; }
#else
inline bool has_dotprod() { return false; }
inline bool has_i8mm() { return false; }
#endif

// The kernels that this CPU can run, fastest first. Each BUILT_ name says that the compiler could build them.
inline std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back(&avx512_vnni_kernels);
  if (avx512) found.push_back(&avx512_kernels);
#if defined(BUILT_avx_vnni)
  if (avx2 && has_avx_vnni()) found.push_back(&avx_vnni_kernels);
#endif
  if (avx2) found.push_back(&avx2_kernels);
#elif defined(__aarch64__)
#if defined(BUILT_neon_i8mm)
  if (has_dotprod() && has_i8mm()) found.push_back(&neon_i8mm_kernels);
#endif
#if defined(BUILT_neon_dotprod)
  if (has_dotprod()) found.push_back(&neon_dotprod_kernels);
#endif
  found.push_back(&neon_kernels);
#endif
  found.push_back(&portable_kernels);
  return found;
}

}  // namespace rushlight
