// Matrix products. Each computes `c = a.T @ b`, or `c += a.T @ b` with `accumulate`.
#pragma once

#include <cstdint>

#include "support/scratch.h"

namespace jax_nki {

// The sgemm of the BLAS that SciPy has loaded. Fortran passes integers by address, so on a
// little-endian machine this signature suits a BLAS with either 32-bit or 64-bit integers.
using Sgemm = void (*)(const char* transa, const char* transb, const int64_t* m, const int64_t* n,
                       const int64_t* k, const float* alpha, const float* a, const int64_t* lda,
                       const float* b, const int64_t* ldb, const float* beta, float* c,
                       const int64_t* ldc);

void SetSgemm(Sgemm sgemm);

// Row-major, with `pitch` elements from one row to the next.
template <class T>
struct Matrix {
  T* data;
  int64_t rows, columns, pitch;
};

void MultiplyTransposed(const Matrix<float>& a, const Matrix<float>& b, const Matrix<float>& c,
                        bool accumulate, Scratch& scratch);

// Multiplies bfloat16 matrices, given as their bits. Returns false, and changes nothing, unless the
// CPU's bfloat16 instructions would give the same result as its float32 ones.
bool TryMultiplyBfloat16(const Matrix<uint16_t>& a, const Matrix<uint16_t>& b,
                         const Matrix<float>& c, bool accumulate, Scratch& scratch);

}  // namespace jax_nki
