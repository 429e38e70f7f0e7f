// Makes an activation function err as the chip's may. The bands come from `jax_nki/ir/accuracy.py`.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "numerics/operators.h"
#include "support/errors.h"
#include "support/simd.h"

namespace jax_nki {

struct Band {
  float low, high, ulps;
};

class Approximation {
 public:
  Approximation(std::string_view name, std::vector<Band> bands)
      : name_(name), exact_(ActivationNamed(name)), bands_(std::move(bands)) {}

  // `out` may be `in`. Throws a Fault if an input is outside the valid range.
  void operator()(const float* in, float* out, int64_t n) const {
    if (bands_.empty()) return exact_(in, out, n);
    constexpr int64_t kChunk = 256;
    float values[kChunk];
    for (int64_t done = 0; done < n; done += kChunk) {
      const int64_t count = std::min(kChunk, n - done);
      exact_(in + done, values, count);
      for (int64_t i = 0; i < count; ++i) out[done + i] = Perturbed(in[done + i], values[i]);
    }
  }

 private:
  // The error depends only on the input, as a table's does. It is from half the bound to all of it,
  // less what the executor's own function may be off by.
  float Perturbed(float x, float y) const {
    if (std::isnan(x)) return y;
    const float bound = BandOf(x).ulps, size = std::fabs(y);
    // Limits stay exact, and no result crosses 1, so tanh and sigmoid keep their ranges.
    if (!std::isnormal(y) || size == 1) return y;
    uint32_t hash = BitCast<uint32_t>(x) * 0x9e3779b1u;
    hash = (hash ^ hash >> 15) * 0x85ebca6bu;
    hash ^= hash >> 13;
    const float share = 0.5f + static_cast<float>(hash >> 8) * 0x1p-25f;
    const float ulps = std::rint(share * std::max(bound - kOwnUlps, 1.0f));
    const float moved = size + std::ldexp(hash & 1 ? ulps : -ulps, std::ilogb(size) - 23);
    const float largest = std::numeric_limits<float>::max();
    return std::copysign(size < 1 ? std::min(moved, 1.0f) : std::clamp(moved, 1.0f, largest), y);
  }

  const Band& BandOf(float x) const {
    float low = INFINITY, high = -INFINITY;
    for (const Band& band : bands_) {
      if (band.low <= x && x <= band.high) return band;
      if (band.high > 0) low = std::min(low, band.low), high = std::max(high, band.high);
    }
    char text[128];
    std::snprintf(text, sizeof(text),
                  " is given %.9g, but on the chip it is valid only from %g to %g", x, low, high);
    Throw<Fault>("nl.", name_, text, bands_[0].high < 0 ? ", of either sign" : "",
                 "; clamp or scale the input into that range");
  }

  static constexpr float kOwnUlps = 2;

  std::string_view name_;
  Activation exact_;
  std::vector<Band> bands_;
};

}  // namespace jax_nki
