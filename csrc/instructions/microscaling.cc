#include "instructions/microscaling.h"

#include <algorithm>
#include <cmath>

#include "instructions/whole_tile.h"
#include "numerics/minifloat.h"
#include "program/instruction.h"

namespace jax_nki {
namespace {

constexpr int64_t kGroupRows = 8, kPacked = 4;
constexpr int kScaleBias = 127, kNanScale = 0xff;

int64_t ScaleRow(int64_t row) { return row - row % kQuadrant + row % kQuadrant / kGroupRows; }

float DecodeFloat4(uint8_t code) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code & 8 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

}  // namespace

void RequireMicroscaled(const View& data, const View& scales) {
  Require(data.dtype->family == Family::kPacked && data.rows() % kGroupRows == 0, data.name,
          " is not whole groups of a packed type");
  Require(scales.dtype->itemsize == 1 && scales.columns() == data.columns() &&
              scales.rows() > ScaleRow(data.rows() - 1),
          scales.name, " does not suit ", data.name);
}

Matrix<float> Dequantized(Core& core, const View& data, const View& scales) {
  const int64_t n = data.columns(), width = data.dtype->itemsize * 8 / kPacked;
  const auto decode = width == 4                             ? DecodeFloat4
                      : data.dtype->name == "float8_e5m2_x4" ? Float8E5m2::Decode
                                                             : Float8E4m3fn::Decode;
  float table[256];
  for (int code = 0; code < 256; ++code) table[code] = decode(code);
  const int64_t *words = LoadBits(core, data), *exponents = LoadBits(core, scales);
  float* values = core.scratch.Take<float>(kPacked * data.size());
  for (int64_t row = 0; row < data.rows(); ++row) {
    for (int64_t i = 0; i < n; ++i) {
      const float scale = Float8E8m0::Decode(exponents[ScaleRow(row) * n + i]);
      for (int64_t part = 0; part < kPacked; ++part) {
        const uint8_t code = words[row * n + i] >> (part * width);
        values[(row * kPacked + part) * n + i] = table[code] * scale;
      }
    }
  }
  return {values, kPacked * data.rows(), n, n};
}

void DropPadding(const Matrix<float>& a, const Matrix<float>& b) {
  const auto is_zero = [](float value) { return value == 0; };
  for (int64_t row = 0; row < a.rows; ++row) {
    float *x = a.data + row * a.pitch, *y = b.data + row * b.pitch;
    if (std::all_of(x, x + a.columns, is_zero) || std::all_of(y, y + b.columns, is_zero)) {
      std::fill_n(x, a.columns, 0.0f);
      std::fill_n(y, b.columns, 0.0f);
    }
  }
}

namespace {

NKI_INSTRUCTION(quantize_mx) {
  const View dst = args.view("dst"), src = args.view("src"), scales = args.view("dst_scale");
  RequireMicroscaled(dst, scales);
  const int64_t n = dst.columns();
  RequireTile(src, dst.rows(), kPacked * n);
  const bool is_e5m2 = dst.dtype->name == "float8_e5m2_x4";
  const auto encode = is_e5m2 ? Float8E5m2::Encode : Float8E4m3fn::Encode;
  // One less than the format allows, so that rounding up cannot saturate.
  const int largest_exponent = is_e5m2 ? 14 : 7;
  return [=](Core& core) {
    const float* values = Load<float>(core, src);
    int64_t *words = core.scratch.Take<int64_t>(dst.size()), *codes = core.scratch.Take<int64_t>(n);
    const MemRef scales_to = core.Resolve(scales).Bits();
    for (int64_t top = 0; top < dst.rows(); top += kGroupRows) {
      for (int64_t i = 0; i < n; ++i) {
        const auto element = [&](int64_t row) { return values + ((top + row) * n + i) * kPacked; };
        uint32_t largest = 0;  // As bits, which order magnitudes and put NaN on top.
        for (int64_t j = 0; j < kGroupRows * kPacked; ++j) {
          const float value = element(j / kPacked)[j % kPacked];
          largest = std::max(largest, BitCast<uint32_t>(value) & ~kSignBit);
        }
        const int exponent = largest >> 23;
        codes[i] = largest >= kInfinityBits ? kNanScale : std::max(exponent - largest_exponent, 0);
        const float inverse = codes[i] == kNanScale ? NAN : std::ldexp(1.0f, kScaleBias - codes[i]);
        for (int64_t row = 0; row < kGroupRows; ++row) {
          int64_t& word = words[(top + row) * n + i] = 0;
          for (int64_t part = 0; part < kPacked; ++part) {
            word |= int64_t{encode(element(row)[part] * inverse)} << (8 * part);
          }
        }
      }
      Write(scales_to, ScaleRow(top) * n, n, codes);
    }
    StoreBits(core, dst, words);
  };
}

}  // namespace
}  // namespace jax_nki
