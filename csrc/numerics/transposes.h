// Transposing a matrix a square at a time, which uses whole cache lines on both sides.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jax_nki {

// `out[i][j] = in[j][i]`, for `out` of `rows` by `columns`. The pitches count elements, which have
// 1, 2, 4 or 8 bytes.
void Transpose(std::byte* out, int64_t out_pitch, const std::byte* in, int64_t in_pitch,
               int64_t rows, int64_t columns, int64_t itemsize);

}  // namespace jax_nki
