// The MX formats, as `jax_nki/ir/instructions/microscaling.py` describes them.
#pragma once

#include "numerics/gemm.h"
#include "runtime/core.h"

namespace jax_nki {

// Throws Malformed unless `data` is packed and `scales` has a byte for each of its groups.
void RequireMicroscaled(const View& data, const View& scales);

// The scaled values, with four rows for each partition of `data`.
Matrix<float> Dequantized(Core& core, const View& data, const View& scales);

// Zeroes each row of either operand where the other's is all zeros. AWS's kernels pad weights with
// zeros and leave the other side unwritten, which here is NaN.
void DropPadding(const Matrix<float>& a, const Matrix<float>& b);

}  // namespace jax_nki
