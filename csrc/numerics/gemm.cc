// BLAS hands a product of two full tiles to threads of its own, which get in the way of tasks,
// and it has nothing for bfloat16. So on x86 those products are done here, and the rest by BLAS.
//
// Each element is a chain of fused multiply-adds from zero, in order of depth, at every CPU level.

#include "numerics/gemm.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <type_traits>

#include "support/errors.h"
#include "support/simd.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jax_nki {
namespace {

std::atomic<Sgemm> installed = nullptr;

void MultiplyByBlas(const Matrix<float>& a, const Matrix<float>& b, const Matrix<float>& c,
                    bool accumulate) {
  const Sgemm sgemm = installed;
  Require(sgemm != nullptr, "the library was not given a BLAS");
  for (const Matrix<float>& each : {a, b, c}) {
    Require(each.rows <= INT32_MAX && each.columns <= each.pitch && each.pitch <= INT32_MAX,
            "a matrix is too large for BLAS");
  }
  // BLAS is column-major, so it is asked for `c.T = b.T @ a`.
  const float alpha = 1, beta = accumulate;
  sgemm("N", "T", &c.columns, &c.rows, &a.rows, &alpha, b.data, &b.pitch, a.data, &a.pitch, &beta,
        c.data, &c.pitch);
}

template <class T>
void RequireFit(const Matrix<T>& a, const Matrix<T>& b, const Matrix<float>& c) {
  Require(a.rows == b.rows && a.columns == c.rows && b.columns == c.columns,
          "the matrices do not fit together");
}

#if defined(__x86_64__)

// Up to this many multiply-adds OpenBLAS stays on the calling thread.
constexpr int64_t kSmallProduct = 1 << 18;

bool IsLarge(int64_t depth, const Matrix<float>& c) {
  return c.rows * c.columns > kSmallProduct / depth;
}

// A block of the result that stays in registers. Its factors are panels of 32-bit words, each a
// float32 or a pair of bfloat16: `kRows` of `a`'s and `kColumns` of `b`'s for each step of depth.
template <bool kIsPaired>
struct Avx512Microkernel {
  static constexpr int kRows = 8, kColumns = 32;

  __attribute__((target("avx512f,avx512bf16"))) static __m512 MultiplyAdd(__m512 sum, __m512 a,
                                                                          __m512 b) {
    if constexpr (kIsPaired) return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
    return _mm512_fmadd_ps(a, b, sum);
  }

  __attribute__((target("avx512f,avx512bf16"))) static void Multiply(const float* a, const float* b,
                                                                     int64_t steps, float* c,
                                                                     int64_t pitch, bool adds) {
    __m512 sums[2 * kRows] = {};
    for (; steps > 0; --steps, a += kRows, b += kColumns) {
      const __m512 halves[] = {_mm512_load_ps(b), _mm512_load_ps(b + 16)};
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kRows; ++i) {
        sums[i] = MultiplyAdd(sums[i], _mm512_set1_ps(a[i / 2]), halves[i % 2]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kRows; ++i) {
      float* out = c + i / 2 * pitch + i % 2 * 16;
      _mm512_storeu_ps(out, adds ? _mm512_add_ps(_mm512_loadu_ps(out), sums[i]) : sums[i]);
    }
  }
};

struct Avx2Microkernel {
  static constexpr int kRows = 6, kColumns = 16;

  __attribute__((target("avx2,fma"))) static void Multiply(const float* a, const float* b,
                                                           int64_t steps, float* c, int64_t pitch,
                                                           bool adds) {
    __m256 sums[2 * kRows] = {};
    for (; steps > 0; --steps, a += kRows, b += kColumns) {
      const __m256 halves[] = {_mm256_load_ps(b), _mm256_load_ps(b + 8)};
#pragma GCC unroll 12
      for (int i = 0; i < 2 * kRows; ++i) {
        sums[i] = _mm256_fmadd_ps(_mm256_set1_ps(a[i / 2]), halves[i % 2], sums[i]);
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < 2 * kRows; ++i) {
      float* out = c + i / 2 * pitch + i % 2 * 8;
      _mm256_storeu_ps(out, adds ? _mm256_add_ps(_mm256_loadu_ps(out), sums[i]) : sums[i]);
    }
  }
};

template <class T>
constexpr int64_t kDepthOfStep = sizeof(float) / sizeof(T);

// Copies `kWidth` columns from `left` into a panel, with zeros for what lies past the matrix.
template <int kWidth, class T>
void Pack(const Matrix<T>& matrix, int64_t left, float* panel) {
  const auto pack = [=](auto width) {
    for (int64_t row = 0; row < matrix.rows; row += kDepthOfStep<T>) {
      const T* in = matrix.data + row * matrix.pitch + left;
      float* out = panel + row / kDepthOfStep<T> * kWidth;
      if constexpr (std::is_same_v<T, float>) {
        Map(width, [](float value) { return value; }, out, in);
      } else if (row + 1 < matrix.rows) {
        // The instruction takes the upper half first.
        const auto pair = [](uint32_t a, uint32_t b) { return BitCast<float>(a << 16 | b); };
        Map(width, pair, out, in, in + matrix.pitch);
      } else {
        Map(width, [](uint32_t a) { return BitCast<float>(a << 16); }, out, in);
      }
      std::fill(out + width, out + kWidth, 0.0f);
    }
  };
  if (left + kWidth > matrix.columns) return pack(matrix.columns - left);
  Vectorized([=] { pack(std::integral_constant<int64_t, kWidth>()); });
}

template <class Microkernel, class T>
void MultiplyInBlocks(const Matrix<T>& a, const Matrix<T>& b, const Matrix<float>& c, bool adds,
                      Scratch& scratch) {
  constexpr int kRows = Microkernel::kRows, kColumns = Microkernel::kColumns;
  const int64_t steps = (a.rows - 1) / kDepthOfStep<T> + 1;
  float* a_panels = scratch.Take<float>(steps * (c.rows + kRows));
  float* b_panel = scratch.Take<float>(steps * kColumns);
  for (int64_t top = 0; top < c.rows; top += kRows) Pack<kRows>(a, top, a_panels + top * steps);
  for (int64_t left = 0; left < c.columns; left += kColumns) {
    Pack<kColumns>(b, left, b_panel);
    for (int64_t top = 0; top < c.rows; top += kRows) {
      const float* a_panel = a_panels + top * steps;
      float* out = c.data + top * c.pitch + left;
      const int64_t rows = c.rows - top, columns = c.columns - left;
      if (rows >= kRows && columns >= kColumns) {
        Microkernel::Multiply(a_panel, b_panel, steps, out, c.pitch, adds);
        continue;
      }
      float edge[kRows][kColumns];
      Microkernel::Multiply(a_panel, b_panel, steps, edge[0], kColumns, false);
      const auto finish = [adds](float old, float sum) { return adds ? old + sum : sum; };
      for (int i = 0; i < rows && i < kRows; ++i, out += c.pitch) {
        Map(std::min<int64_t>(columns, kColumns), finish, out, out, &edge[i][0]);
      }
    }
  }
}

// The biased exponent of the smallest element that is not zero.
int LeastExponent(const Matrix<uint16_t>& matrix) {
  uint16_t result;
  Vectorized([=, &result] {
    uint16_t least = 0x7ffe;  // One less than the magnitude, so that zero wraps to the top.
    for (int64_t row = 0; row < matrix.rows; ++row) {
      const uint16_t* in = matrix.data + row * matrix.pitch;
      for (int64_t i = 0; i < matrix.columns; ++i) {
        least = std::min<uint16_t>(least, (in[i] & 0x7fff) - 1);
      }
    }
    result = least + 1;
  });
  return result >> 7;
}

// The CPU flushes subnormal factors and sums to zero. There are none if the last place of every
// product, 14 bits below its exponent, is a normal number.
bool StaysNormal(const Matrix<uint16_t>& a, const Matrix<uint16_t>& b) {
  const int first = LeastExponent(a), second = LeastExponent(b);
  return first > 0 && second > 0 && first + second - 127 - 14 > 0;
}

#endif

}  // namespace

void SetSgemm(Sgemm sgemm) { installed = sgemm; }

void MultiplyTransposed(const Matrix<float>& a, const Matrix<float>& b, const Matrix<float>& c,
                        bool accumulate, [[maybe_unused]] Scratch& scratch) {
  RequireFit(a, b, c);
#if defined(__x86_64__)
  if (IsLarge(a.rows, c) && ActiveCpuLevel() == CpuLevel::kAvx512) {
    return MultiplyInBlocks<Avx512Microkernel<false>>(a, b, c, accumulate, scratch);
  }
  if (IsLarge(a.rows, c) && ActiveCpuLevel() == CpuLevel::kAvx2) {
    return MultiplyInBlocks<Avx2Microkernel>(a, b, c, accumulate, scratch);
  }
#endif
  MultiplyByBlas(a, b, c, accumulate);
}

bool TryMultiplyBfloat16(const Matrix<uint16_t>& a, const Matrix<uint16_t>& b,
                         const Matrix<float>& c, [[maybe_unused]] bool accumulate,
                         [[maybe_unused]] Scratch& scratch) {
  RequireFit(a, b, c);
#if defined(__x86_64__)
  // Intel's CPUs have the instruction too, but it has been measured only on AMD's.
  static const bool is_faster = ActiveCpuLevel() == CpuLevel::kAvx512 &&
                                __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
  if (is_faster && IsLarge(a.rows, c) && StaysNormal(a, b)) {
    MultiplyInBlocks<Avx512Microkernel<true>>(a, b, c, accumulate, scratch);
    return true;
  }
#endif
  return false;
}

}  // namespace jax_nki
