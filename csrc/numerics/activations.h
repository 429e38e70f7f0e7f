// The unary functions of the scalar engine, as loops.
#pragma once

#include <cstdint>
#include <string_view>

namespace jax_nki {

// `out` may be `in`.
using Activation = void (*)(const float* in, float* out, int64_t n);

Activation ActivationNamed(std::string_view name);

}  // namespace jax_nki
