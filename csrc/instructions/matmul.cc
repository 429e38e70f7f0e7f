// Instructions of the tensor engine.

#include "blocks.h"
#include "instruction.h"
#include "microscaling.h"
#include "products.h"
#include "reached.h"

namespace jax_nki {
namespace {

// The region itself, if it is a matrix of `dtype`, whose elements are T.
template <class T>
std::optional<Matrix<T>> InPlace(const Region& region, const DType& dtype, int64_t rows,
                                 int64_t columns) {
  const Pattern& pattern = region.pattern;
  if (region.dtype != &dtype || region.starts || region.size() != rows * columns) return {};
  T* data = reinterpret_cast<T*>(region.base);
  if (pattern.is_dense()) return Matrix<T>{data, rows, columns, columns};
  const bool has_rows = pattern.rank() == 2 && pattern[1].stride == 1 &&
                        pattern[1].count == columns && pattern[0].stride >= columns;
  if (!has_rows) return {};
  return Matrix<T>{data, rows, columns, pattern[0].stride};
}

template <class T = float>
Matrix<T> AsMatrix(const Region& region, int64_t rows, int64_t columns, Scratch& scratch,
                   const DType& dtype = kFloat32) {
  if (const auto matrix = InPlace<T>(region, dtype, rows, columns)) return *matrix;
  const Region copy = Region::Temporary(scratch, dtype, rows * columns);
  Copy(copy, region);
  return *InPlace<T>(copy, dtype, rows, columns);
}

// On the tensor engine, 32 partitions share the offsets of an indirect operand.
View Operand(const Arguments& args, std::string_view name) {
  View view = args.view(name);
  if (view.has_index_per_column()) {
    const auto addressing = std::make_shared<Addressing>(*view.addressing);
    addressing->index->group = 32;
    view.addressing = addressing;
  }
  return view;
}

// A transpose is a move: a product with the identity would spread NaN.
Step Transpose(const View& dst, const View& data, bool accumulate) {
  RequireTile(dst, data.columns(), data.rows());
  const bool is_gathered = data.has_index_per_column();
  const Pattern by_column = {{data.columns(), 1}, {data.rows(), data.columns()}};
  return [=, source = is_gathered ? data : data.Transposed()](Core& core) {
    const Region to = core.Resolve(dst);
    Region from = core.Source(source, to);
    if (is_gathered) from = {Staged(from, core.scratch).base, from.dtype, by_column};
    if (accumulate) {
      from = Staged(from, core.scratch);  // Only a copy transposes quickly.
      Combine(FloatOperator("add"), to, to, from, core.scratch);
    } else {
      Copy(to, from);
    }
  };
}

// `factors(core)` gives the stationary and moving operands, and `product` takes them, the result,
// whether to add to that, and some scratch.
template <class Factors, class Product>
Step Multiply(const View& dst, const Value& accumulate, Factors factors, Product product) {
  Require(dst.tensor->writable, "dst is read-only");
  return [=, is_inferred = accumulate.is_none(), adds = accumulate.flag()](Core& core) {
    const int64_t m = dst.rows(), n = dst.columns();
    const Region to = core.Resolve(dst);
    const auto [a, b] = factors(core);
    Reached reached(core, dst, to);
    const Reached::Extent extent = is_inferred ? reached.Query() : Reached::kNone;
    if (extent == Reached::kSome) reached.ZeroTheRest();
    const Matrix<float> c = AsMatrix(to, m, n, core.scratch);
    product(a, b, c, adds || extent != Reached::kNone, core.scratch);
    if (!InPlace<float>(to, kFloat32, m, n)) Write(to, 0, m * n, c.data);
    reached.Mark();
  };
}

void MultiplyRegions(const Region& a, const Region& b, const Matrix<float>& c, bool adds,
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
  const View dst = Operand(args, "dst"), stationary = Operand(args, "stationary");
  const View moving = Operand(args, "moving");
  if (args["is_transpose"].flag() && dst.columns() == stationary.rows()) {
    return Transpose(dst, stationary, args["accumulate"].flag());
  }
  const int64_t per_partition = args["perf_mode"].text() == "double_row" ? 2 : 1;
  const int64_t m = dst.rows(), n = dst.columns();
  RequireTile(stationary, stationary.rows(), m * per_partition);
  RequireTile(moving, stationary.rows(), n * per_partition);
  const auto factors = [=, written = dst.tensor](Core& core) {
    const auto factor = [&](const View& view) {
      const Region region = core.Resolve(view);
      return view.tensor == written ? Staged(region, core.scratch) : region;
    };
    return std::pair{factor(stationary), factor(moving)};
  };
  return Multiply(dst, args["accumulate"], factors, MultiplyRegions);
}

NKI_INSTRUCTION(nc_matmul_mx) {
  const View dst = Operand(args, "dst");
  const View a = Operand(args, "stationary"), a_scales = Operand(args, "stationary_scale");
  const View b = Operand(args, "moving"), b_scales = Operand(args, "moving_scale");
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
