// Instructions of the tensor engine.

#include "blas.h"
#include "blocks.h"
#include "instruction.h"
#include "reached.h"

namespace jax_nki {
namespace {

// The region itself, if BLAS can work on it where it is.
std::optional<Matrix> InPlace(const Region& region, int64_t rows, int64_t columns) {
  const Pattern& pattern = region.pattern;
  if (region.dtype != &kFloat32 || region.starts || region.size() != rows * columns) return {};
  float* data = reinterpret_cast<float*>(region.base);
  if (pattern.is_dense()) return Matrix{data, rows, columns, columns};
  const bool has_rows = pattern.rank() == 2 && pattern[1].stride == 1 &&
                        pattern[1].count == columns && pattern[0].stride >= columns;
  return has_rows ? Matrix{data, rows, columns, pattern[0].stride} : std::optional<Matrix>();
}

Matrix AsMatrix(const Region& region, int64_t rows, int64_t columns, Scratch& scratch) {
  if (const auto matrix = InPlace(region, rows, columns)) return *matrix;
  const Region copy = Region::Temporary(scratch, kFloat32, rows * columns);
  Copy(copy, region);
  return *InPlace(copy, rows, columns);
}

// A transpose is a move: a product with the identity would spread NaN.
Step Transpose(const View& dst, const View& data, bool accumulate) {
  RequireTile(dst, data.columns(), data.rows());
  return [=, transposed = data.Transposed()](Core& core) {
    const Region to = core.Resolve(dst), from = core.Source(transposed, to);
    if (accumulate) {
      Combine(FloatOperator("add"), to, to, from, core.scratch);
    } else {
      Copy(to, from);
    }
  };
}

NKI_INSTRUCTION(nc_matmul) {
  const View dst = args.view("dst"), stationary = args.view("stationary");
  const View moving = args.view("moving");
  const bool is_inferred = args["accumulate"].is_none(), accumulate = args["accumulate"].flag();
  if (args["is_transpose"].flag() && dst.columns() == stationary.rows()) {
    return Transpose(dst, stationary, accumulate);
  }
  const int64_t per_partition = args["perf_mode"].text() == "double_row" ? 2 : 1;
  const int64_t m = dst.rows(), n = dst.columns(), k = stationary.rows() * per_partition;
  RequireTile(stationary, stationary.rows(), m * per_partition);
  RequireTile(moving, stationary.rows(), n * per_partition);
  Require(dst.tensor->writable, "dst is read-only");

  return [=](Core& core) {
    const Region to = core.Resolve(dst);
    const auto operand = [&](const View& view, int64_t columns) {
      const Region region = core.Resolve(view);
      const bool may_overlap = view.tensor == dst.tensor;
      return AsMatrix(may_overlap ? Staged(region, core.scratch) : region, k, columns,
                      core.scratch);
    };
    const Matrix a = operand(stationary, m), b = operand(moving, n);
    Reached reached(core, dst, to);
    const Reached::Extent extent = is_inferred ? reached.Query() : Reached::kNone;
    if (extent == Reached::kSome) reached.ZeroTheRest();
    const Matrix c = AsMatrix(to, m, n, core.scratch);
    MultiplyTransposed(a, b, c, accumulate || extent != Reached::kNone);
    if (!InPlace(to, m, n)) Write(to, 0, m * n, c.data);
    reached.Mark();
  };
}

NKI_INSTRUCTION(nc_transpose) { return Transpose(args.view("dst"), args.view("data"), false); }

}  // namespace
}  // namespace jax_nki
