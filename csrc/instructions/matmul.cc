// Instructions of the tensor engine, and the quantisation of its microscaled (MX) operands.

#include <cmath>

#include "instructions/row_chunks.h"
#include "instructions/whole_tile.h"
#include "numerics/gemm.h"
#include "numerics/minifloat.h"
#include "program/instruction.h"
#include "runtime/psum_coverage.h"

namespace jax_nki {
namespace {

// Returns `memref` as a matrix of T without copying, if it is row-major and has that `dtype`.
template <class T>
std::optional<Matrix<T>> InPlace(const MemRef& memref, const DType& dtype, int64_t rows,
                                 int64_t columns) {
  if (memref.dtype != &dtype || memref.starts || memref.size() != rows * columns) return {};
  const std::optional<int64_t> pitch = memref.pattern.RowPitch(columns);
  if (!pitch || *pitch < columns) return {};
  return Matrix<T>{reinterpret_cast<T*>(memref.base), rows, columns, *pitch};
}

template <class T = float>
Matrix<T> AsMatrix(const MemRef& memref, int64_t rows, int64_t columns, Scratch& scratch,
                   const DType& dtype = kFloat32) {
  if (const auto matrix = InPlace<T>(memref, dtype, rows, columns)) return *matrix;
  Require(memref.size() == rows * columns, "an operand does not suit the product");
  return *InPlace<T>(CastCopy(memref, dtype, scratch), dtype, rows, columns);
}

// On the tensor engine, 32 partitions share the offsets of an indirect operand.
View MatmulView(const Arguments& args, std::string_view name) {
  View view = args.view(name);
  if (view.has_index_per_column()) {
    const auto addressing = std::make_shared<Addressing>(*view.addressing);
    addressing->index->group = 32;
    view.addressing = addressing;
  }
  return view;
}

// A transpose only moves elements. Multiplying by the identity instead would spread NaN.
Handler Transpose(const View& dst, const View& data, bool accumulate) {
  RequireTile(dst, data.columns(), data.rows());
  const bool is_gathered = data.has_index_per_column();
  const Pattern by_column = {{data.columns(), 1}, {data.rows(), data.columns()}};
  return [=, source = is_gathered ? data : data.Transposed()](Core& core) {
    const MemRef to = core.Resolve(dst);
    MemRef from = core.Source(source, to);
    if (is_gathered) from = {DenseCopy(from, core.scratch).base, from.dtype, by_column};
    if (accumulate) {
      from = DenseCopy(from, core.scratch);  // Only a copy transposes quickly.
      Combine(FloatOperator("add"), to, to, from, core.scratch);
    } else {
      Copy(to, from);
    }
  };
}

// `factors(core)` returns the stationary and moving operands `a` and `b`, and
// `product(a, b, c, accumulate, scratch)` multiplies them into `c`.
template <class Factors, class Product>
Handler Multiply(const View& dst, const Value& accumulate, Factors factors, Product product) {
  Require(dst.tensor->writable, "dst is read-only");
  return [=, is_automatic = accumulate.is_none(), adds = accumulate.flag()](Core& core) {
    const int64_t m = dst.rows(), n = dst.columns();
    const MemRef to = core.Resolve(dst);
    const auto [a, b] = factors(core);
    PsumCoverage coverage(core, dst, to);
    const PsumCoverage::Extent extent = is_automatic ? coverage.Query() : PsumCoverage::kNone;
    if (extent == PsumCoverage::kSome) coverage.ZeroTheRest();
    const Matrix<float> c = AsMatrix(to, m, n, core.scratch);
    product(a, b, c, adds || extent != PsumCoverage::kNone, core.scratch);
    if (!InPlace<float>(to, kFloat32, m, n)) Write(to, 0, m * n, c.data);
    coverage.Mark();
  };
}

void MultiplyMemRefs(const MemRef& a, const MemRef& b, const Matrix<float>& c, bool adds,
                     Scratch& scratch) {
  const int64_t depth = a.size() / c.rows;
  if (a.dtype->name == "bfloat16" && b.dtype == a.dtype &&
      TryMultiplyBfloat16(AsMatrix<uint16_t>(a, depth, c.rows, scratch, *a.dtype),
                          AsMatrix<uint16_t>(b, depth, c.columns, scratch, *b.dtype), c, adds,
                          scratch)) {
    return;
  }
  MultiplyTransposed(AsMatrix(a, depth, c.rows, scratch), AsMatrix(b, depth, c.columns, scratch), c,
                     adds, scratch);
}

NKI_INSTRUCTION(nc_matmul) {
  const View dst = MatmulView(args, "dst"), stationary = MatmulView(args, "stationary");
  const View moving = MatmulView(args, "moving");
  if (args["is_transpose"].flag() && dst.columns() == stationary.rows()) {
    return Transpose(dst, stationary, args["accumulate"].flag());
  }
  const int64_t per_partition = args["perf_mode"].text() == "double_row" ? 2 : 1;
  const int64_t m = dst.rows(), n = dst.columns();
  RequireTile(stationary, stationary.rows(), m * per_partition);
  RequireTile(moving, stationary.rows(), n * per_partition);
  const auto factors = [=, written = dst.tensor](Core& core) {
    const auto factor = [&](const View& view) {
      const MemRef memref = core.Resolve(view);
      return view.tensor == written ? DenseCopy(memref, core.scratch) : memref;
    };
    return std::pair{factor(stationary), factor(moving)};
  };
  return Multiply(dst, args["accumulate"], factors, MultiplyMemRefs);
}

NKI_INSTRUCTION(nc_transpose) { return Transpose(args.view("dst"), args.view("data"), false); }

// The MX formats are described in `jax_nki/ir/instructions/microscaling.py`.
constexpr int64_t kGroupRows = 8, kPacked = 4;
constexpr int kScaleBias = 127, kNanScale = 0xff;

int64_t ScaleRow(int64_t row) { return row - row % kQuadrant + row % kQuadrant / kGroupRows; }

float DecodeFloat4(uint8_t code) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code & 8 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

// Throws Malformed unless `data` is packed and `scales` has a byte for each of its groups.
void RequireMicroscaled(const View& data, const View& scales) {
  Require(data.dtype->family == Family::kPacked && data.rows() % kGroupRows == 0, data.name,
          " is not whole groups of a packed type");
  Require(scales.dtype->itemsize == 1 && scales.columns() == data.columns() &&
              scales.rows() > ScaleRow(data.rows() - 1),
          scales.name, " does not suit ", data.name);
}

// The scaled values, with four rows for each partition of `data`.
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

// Zeroes each row of either operand where the other's is all zeros. AWS's kernels pad weights with
// zeros and leave the other side unwritten, which here is NaN.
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

NKI_INSTRUCTION(nc_matmul_mx) {
  const View dst = MatmulView(args, "dst");
  const View a = MatmulView(args, "stationary"), a_scales = MatmulView(args, "stationary_scale");
  const View b = MatmulView(args, "moving"), b_scales = MatmulView(args, "moving_scale");
  RequireMicroscaled(a, a_scales);
  RequireMicroscaled(b, b_scales);
  RequireTile(dst, a.columns(), b.columns());
  RequireTile(b, a.rows(), b.columns());
  const auto factors = [=](Core& core) {
    const std::pair both{Dequantized(core, a, a_scales), Dequantized(core, b, b_scales)};
    DropPadding(both.first, both.second);
    return both;
  };
  return Multiply(dst, args["accumulate"], factors, MultiplyTransposed);
}

}  // namespace
}  // namespace jax_nki
