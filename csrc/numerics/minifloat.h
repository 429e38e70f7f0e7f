// Floats narrower than float32, converted as ml_dtypes does, without branches so as to vectorise.
#pragma once

#include <cstdint>
#include <type_traits>

#include "support/simd.h"

namespace jax_nki {

inline constexpr uint32_t kSignBit = 0x80000000;
inline constexpr uint32_t kInfinityBits = 0x7f800000;
inline constexpr uint32_t kNanBits = 0x7fc00000;

// Drops the low `shift` bits, rounding to nearest even.
inline uint32_t RoundOff(uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

struct Bfloat16 {
  using Bits = uint16_t;

  static float Decode(Bits code) { return BitCast<float>(uint32_t{code} << 16); }

  static Bits Encode(float value) {
    const uint32_t bits = BitCast<uint32_t>(value);
    return value != value ? ((bits & kSignBit) | kNanBits) >> 16 : RoundOff(bits, 16);
  }
};

// Without `kHasInfinity`, the top exponent holds numbers too, and overflow gives NaN.
template <int kExponentBits, int kMantissaBits, bool kHasInfinity>
struct Minifloat {
  static constexpr int kWidth = 1 + kExponentBits + kMantissaBits;
  using Bits = std::conditional_t<(kWidth > 8), uint16_t, uint8_t>;

  static float Decode(Bits code) {
    const uint32_t magnitude = code & kMagnitudeMask;
    const float subnormal = static_cast<int32_t>(magnitude) * kSmallest;
    uint32_t bits = (magnitude << kShift) + kRebias;
    bits = magnitude < kFirstNormal ? BitCast<uint32_t>(subnormal) : bits;
    bits = magnitude >= kOverflow ? kNanBits : bits;
    bits = kHasInfinity && magnitude == kOverflow ? kInfinityBits : bits;
    return BitCast<float>(bits | (uint32_t{code} << (32 - kWidth) & kSignBit));
  }

  static Bits Encode(float value) {
    const uint32_t bits = BitCast<uint32_t>(value);
    const uint32_t magnitude = bits & ~kSignBit;
    // Adding a number whose last place is worth kSmallest makes the processor do the rounding.
    constexpr float kAnchor = kSmallest * (1 << 23);
    const uint32_t subnormal =
        BitCast<uint32_t>(BitCast<float>(magnitude) + kAnchor) - BitCast<uint32_t>(kAnchor);
    uint32_t code = RoundOff(magnitude - kRebias, kShift);
    code = magnitude < kRebias + (1 << 23) ? subnormal : code;
    code = code > kOverflow ? kOverflow : code;
    code = magnitude > kInfinityBits ? kNan : code;
    return code | (bits & kSignBit) >> (32 - kWidth);
  }

 private:
  static constexpr int kBias = (1 << (kExponentBits - 1)) - 1;
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr uint32_t kRebias = (127 - kBias) << 23;
  static constexpr uint32_t kMagnitudeMask = (1 << (kWidth - 1)) - 1;
  static constexpr uint32_t kFirstNormal = 1 << kMantissaBits;
  static constexpr uint32_t kOverflow = kMagnitudeMask - (kHasInfinity ? kFirstNormal - 1 : 0);
  static constexpr uint32_t kNan = kOverflow | kFirstNormal / 2;
  static constexpr float kSmallest = 1.0f / (1 << (kBias - 1 + kMantissaBits));
};

using Float16 = Minifloat<5, 10, true>;
using Float8E4m3 = Minifloat<4, 3, true>;
using Float8E4m3fn = Minifloat<4, 3, false>;
using Float8E5m2 = Minifloat<5, 2, true>;

// A bare exponent: it has no sign, zero or infinity.
struct Float8E8m0 {
  using Bits = uint8_t;

  static float Decode(Bits code) {
    return BitCast<float>(code == 0xff ? kNanBits : code == 0 ? kHalf : uint32_t{code} << 23);
  }

  static Bits Encode(float value) {
    const uint32_t bits = BitCast<uint32_t>(value);
    const uint32_t code = bits < kHalf + kHalf / 2 ? 0 : (bits + kHalf) >> 23;
    return bits == 0 || bits >= kInfinityBits ? 0xff : code;
  }

 private:
  static constexpr uint32_t kHalf = 1 << 22;  // Half a step of the exponent; as a float, 2**-127.
};

}  // namespace jax_nki
