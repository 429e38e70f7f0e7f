#include "numerics/dtype.h"

#include <limits>

#include "numerics/minifloat.h"
#include "support/errors.h"
#include "support/simd.h"

namespace jax_nki {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "NKI's views assume little-endian bytes");

struct Float32 {
  using Bits = float;
  static float Decode(float value) { return value; }
  static float Encode(float value) { return value; }
};

template <class T>
struct Integer {
  using Bits = T;
  static float Decode(T value) { return static_cast<float>(value); }
  static T Wrap(int64_t value) { return static_cast<T>(value); }

  static T Encode(float value) {
    constexpr T kLowest = std::numeric_limits<T>::min(), kHighest = std::numeric_limits<T>::max();
    constexpr float kBeyond = 2.0f * (kHighest / 2 + 1);  // Exact, unlike kHighest.
    const float rounded = __builtin_rintf(value);
    const float inside = rounded >= kLowest && rounded < kBeyond ? rounded : 0.0f;
    return rounded >= kBeyond ? kHighest : rounded < kLowest ? kLowest : static_cast<T>(inside);
  }
};

struct Bool {
  using Bits = uint8_t;
  static float Decode(uint8_t value) { return value != 0; }
  static uint8_t Encode(float value) { return value != 0; }
  static uint8_t Wrap(int64_t value) { return value != 0; }
};

template <class Format>
constexpr DType Numeric(std::string_view name, Family family, uint64_t uninitialized) {
  using Bits = typename Format::Bits;
  DType dtype = {name, family, sizeof(Bits), uninitialized};
  dtype.to_float = [](const std::byte* in, float* out, int64_t n) {
    const auto decode = [](Bits bits) { return Format::Decode(bits); };
    VectorMap(n, decode, out, reinterpret_cast<const Bits*>(in));
  };
  dtype.from_float = [](const float* in, std::byte* out, int64_t n) {
    const auto encode = [](float value) { return Format::Encode(value); };
    VectorMap(n, encode, reinterpret_cast<Bits*>(out), in);
  };
  return dtype;
}

template <class Format>
constexpr DType Integral(std::string_view name, uint64_t uninitialized = 4) {
  using Bits = typename Format::Bits;
  DType dtype = Numeric<Format>(name, std::is_signed_v<Bits> ? Family::kSigned : Family::kUnsigned,
                                uninitialized);
  dtype.to_integer = [](const std::byte* in, int64_t* out, int64_t n) {
    Map(n, [](Bits bits) { return int64_t{bits}; }, out, reinterpret_cast<const Bits*>(in));
  };
  dtype.from_integer = [](const int64_t* in, std::byte* out, int64_t n) {
    Map(n, [](int64_t value) { return Format::Wrap(value); }, reinterpret_cast<Bits*>(out), in);
  };
  return dtype;
}

constexpr DType kTypes[] = {
    Numeric<Float32>("float32", Family::kFloat, kNanBits),
    Integral<Integer<int64_t>>("int64"),
    Integral<Integer<uint8_t>>("uint8"),
    Integral<Integer<uint16_t>>("uint16"),
    Integral<Integer<uint32_t>>("uint32"),
    Integral<Integer<int8_t>>("int8"),
    Integral<Integer<int16_t>>("int16"),
    Integral<Integer<int32_t>>("int32"),
    Integral<Bool>("bool", 1),
    Numeric<Float32>("tfloat32", Family::kFloat, kNanBits),  // It keeps all of float32's bits.
    Numeric<Bfloat16>("bfloat16", Family::kFloat, 0x7fc0),
    Numeric<Float16>("float16", Family::kFloat, 0x7e00),
    Numeric<Float8E4m3>("float8_e4m3", Family::kFloat, 0x7c),
    Numeric<Float8E4m3fn>("float8_e4m3fn", Family::kFloat, 0x7f),
    Numeric<Float8E5m2>("float8_e5m2", Family::kFloat, 0x7e),
    Numeric<Float8E8m0>("float8_e8m0fnu", Family::kFloat, 0xff),
    {"float8_e4m3fn_x4", Family::kPacked, 4, ~uint64_t{0}},
    {"float8_e5m2_x4", Family::kPacked, 4, ~uint64_t{0}},
    {"float4_e2m1fn_x4", Family::kPacked, 2, ~uint64_t{0}},
};

}  // namespace

const DType& kFloat32 = kTypes[0];
const DType& kInt64 = kTypes[1];

const DType& DTypeNamed(std::string_view name) {
  for (const DType& dtype : kTypes) {
    if (dtype.name == name) return dtype;
  }
  Throw<Malformed>("there is no dtype '", name, "'");
}

const DType& BitsOfSize(int64_t itemsize) {
  for (const DType& dtype : kTypes) {
    if (dtype.family == Family::kUnsigned && dtype.itemsize == itemsize) return dtype;
  }
  return kInt64;
}

}  // namespace jax_nki
