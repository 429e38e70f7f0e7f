// The binary operators and activation functions that instructions take as `op=`, as loops.
#pragma once

#include <cstdint>
#include <string_view>

namespace jax_nki {

// `out` may be one of the inputs. Unary operators ignore their second operand.
template <class T>
struct Operator {
  std::string_view name;
  void (*pairwise)(const T* a, const T* b, T* out, int64_t n);
  void (*by_row)(const T* a, const T* per_row, T* out, int64_t rows, int64_t columns);
  void (*by_row_reversed)(const T* b, const T* per_row, T* out, int64_t rows, int64_t columns);
  // Gives one value a row, in an order that is the same on every CPU. Null unless it reduces.
  void (*reduce)(const T* in, T* out, int64_t rows, int64_t columns);
};

const Operator<float>& FloatOperator(std::string_view name);

// Exact, and wrapping at 64 bits. Null if there is no such operator.
const Operator<int64_t>* IntegerOperator(std::string_view name);
const Operator<int64_t>* BitwiseOperator(std::string_view name);

// A unary function of the scalar engine. `out` may be `in`.
using Activation = void (*)(const float* in, float* out, int64_t n);
Activation ActivationNamed(std::string_view name);

}  // namespace jax_nki
