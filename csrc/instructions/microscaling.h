// The MX formats, as `jax_nki/ir/instructions/microscaling.py` describes them.
#pragma once

#include "blas.h"
#include "core.h"

namespace jax_nki {

// Throws Malformed unless `data` is packed and `scales` has a byte for each of its groups.
void RequireMicroscaled(const View& data, const View& scales);

// The scaled values, with four rows for each partition of `data`.
Matrix<float> Dequantized(Core& core, const View& data, const View& scales);

}  // namespace jax_nki
