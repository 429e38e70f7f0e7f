#include "support/simd.h"

#include <algorithm>
#include <cstdlib>

#include "support/errors.h"

namespace jax_nki {
namespace {

CpuLevel SupportedLevel() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return CpuLevel::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return CpuLevel::kAvx2;
#endif
  return CpuLevel::kBaseline;
}

CpuLevel ChooseLevel() {
  const char* wanted = std::getenv("JAX_NKI_CPU_LEVEL");
  if (wanted == nullptr || *wanted == '\0') return SupportedLevel();
  for (CpuLevel level : {CpuLevel::kBaseline, CpuLevel::kAvx2, CpuLevel::kAvx512}) {
    if (std::strcmp(wanted, Name(level)) == 0) return std::min(level, SupportedLevel());
  }
  Throw<std::invalid_argument>("JAX_NKI_CPU_LEVEL is '", wanted,
                               "'; unset it, or use baseline, avx2 or avx512");
}

}  // namespace

CpuLevel ActiveCpuLevel() {
  static const CpuLevel level = ChooseLevel();
  return level;
}

const char* Name(CpuLevel level) {
  return level == CpuLevel::kAvx512 ? "avx512" : level == CpuLevel::kAvx2 ? "avx2" : "baseline";
}

}  // namespace jax_nki
