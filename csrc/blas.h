// Matrix products, by the BLAS that SciPy has already loaded.
#pragma once

#include <cstdint>

namespace jax_nki {

// Fortran passes integers by address, so on a little-endian machine these suit a BLAS whose
// integers have 32 bits as well as one whose have 64.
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

// `c = a.T @ b`, or `+=`, for matrices that fit together.
void MultiplyByBlas(const Matrix<float>& a, const Matrix<float>& b, const Matrix<float>& c,
                    bool accumulate);

}  // namespace jax_nki
