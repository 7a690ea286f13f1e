// Which of our instruction sets this processor can run.
#pragma once

#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace isoserve {

// The fastest comes first.
inline std::vector<const char*> instruction_sets() {
  std::vector<const char*> names;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // And so F16C.
  bool avx512 = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512vl");
  bool vnni = avx512 && __builtin_cpu_supports("avx512vnni"), bf16 = vnni && __builtin_cpu_supports("avx512bf16");
  // vdpbf16ps doubles the rate on AMD. On Intel it is reported to be no faster than two FMAs.
  if (bf16 && __builtin_cpu_is("amd")) names.push_back("avx512bf16");
  if (vnni) names.push_back("avx512vnni");
  if (bf16 && !__builtin_cpu_is("amd")) names.push_back("avx512bf16");
  if (avx512) names.push_back("avx512");
  if (avx2) names.push_back("avx2");
#elif defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.push_back("neon");
#else
  names.push_back("neon");  // Every Apple processor has the dot product.
#endif
  names.push_back("portable");
  return names;
}

}  // namespace isoserve
