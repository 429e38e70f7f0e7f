// Matrix products. In each, `c = a.T @ b`, or `+=`.
#pragma once

#include <cstdint>

#include "blas.h"
#include "scratch.h"

namespace jax_nki {

void MultiplyTransposed(const Matrix<float>& a, const Matrix<float>& b, const Matrix<float>& c,
                        bool accumulate, Scratch& scratch);

// For the bits of bfloat16. It declines, changing nothing, unless the CPU's own instructions for
// that type would give the same result as those for float32.
bool TryMultiplyBfloat16(const Matrix<uint16_t>& a, const Matrix<uint16_t>& b,
                         const Matrix<float>& c, bool accumulate, Scratch& scratch);

}  // namespace jax_nki
