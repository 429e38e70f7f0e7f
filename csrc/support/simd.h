// Loops compiled once for each CPU level, and chosen at run time.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace jax_nki {

enum class CpuLevel { kBaseline, kAvx2, kAvx512 };

// The best level that this CPU has, or a lower one named by JAX_NKI_CPU_LEVEL.
CpuLevel ActiveCpuLevel();
const char* Name(CpuLevel level);

#if defined(__x86_64__)
// `flatten` inlines the loop and all that it calls, so only these copies use the wider vectors.
template <class Loop>
__attribute__((target("avx2"), flatten)) void WithAvx2(Loop loop) {
  loop();
}

template <class Loop>
__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"), flatten)) void WithAvx512(Loop loop) {
  loop();
}
#endif

// Runs `loop`, which should capture by value, with the widest vectors available.
template <class Loop>
void Vectorized(Loop loop) {
#if defined(__x86_64__)
  static const CpuLevel level = ActiveCpuLevel();
  if (level == CpuLevel::kAvx512) return WithAvx512(loop);
  if (level == CpuLevel::kAvx2) return WithAvx2(loop);
#endif
  loop();
}

// Integer tiles are rarely large, so only floats are compiled for each CPU level.
template <class T, class Loop>
void VectorizedIfFloat(Loop loop) {
  if constexpr (std::is_integral_v<T>) {
    loop();
  } else {
    Vectorized(loop);
  }
}

// `out[i] = f(in[i]...)`. `out` may be one of the inputs, but may not otherwise overlap them.
template <class F, class Out, class... In>
void Map(int64_t n, F f, Out* out, const In*... in) {
#pragma omp simd
  for (int64_t i = 0; i < n; ++i) out[i] = f(in[i]...);
}

template <class F, class Out, class... In>
void VectorMap(int64_t n, F f, Out* out, const In*... in) {
  Vectorized([=] { Map(n, f, out, in...); });
}

template <class To, class From>
To BitCast(From from) {
  return __builtin_bit_cast(To, from);
}

}  // namespace jax_nki
