// NKI's element types, and their conversions to and from the two types that the executor computes
// in: float, and int64_t for what must be exact.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace jax_nki {

enum class Family { kFloat, kSigned, kUnsigned, kPacked };

// There is one of each, so they compare by address.
struct DType {
  std::string_view name;
  Family family;
  int64_t itemsize;
  uint64_t uninitialized;  // The bits of memory that nothing has written: NaN, or 4 for integers.

  // Each converts `n` adjacent elements. Floats round to nearest even, and saturate into integers,
  // with NaN giving 0; integers wrap. Null where a type has no such conversion.
  void (*to_float)(const std::byte* in, float* out, int64_t n) = nullptr;
  void (*from_float)(const float* in, std::byte* out, int64_t n) = nullptr;
  void (*to_integer)(const std::byte* in, int64_t* out, int64_t n) = nullptr;
  void (*from_integer)(const int64_t* in, std::byte* out, int64_t n) = nullptr;

  bool is_integer() const { return family == Family::kSigned || family == Family::kUnsigned; }
};

extern const DType& kFloat32;
extern const DType& kInt64;

const DType& DTypeNamed(std::string_view name);

// The integer type that holds `itemsize` bytes, and reads them without a sign where it can.
const DType& BitsOfSize(int64_t itemsize);

}  // namespace jax_nki
