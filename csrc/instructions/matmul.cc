// Instructions of the tensor engine.

#include "instructions/microscaling.h"
#include "instructions/row_chunks.h"
#include "numerics/gemm.h"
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

NKI_INSTRUCTION(nc_transpose) { return Transpose(args.view("dst"), args.view("data"), false); }

}  // namespace
}  // namespace jax_nki
