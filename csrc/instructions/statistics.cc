// Means and variances of a tile's partitions, and reductions across them.

#include "instructions/whole_tile.h"
#include "numerics/operators.h"
#include "program/instruction.h"

namespace jax_nki {
namespace {

template <class T>
Handler PartitionReduce(const View& dst, const View& data, const Operator<T>* op, bool averages) {
  RequireTile(dst, 1, data.columns());
  return [=](Core& core) {
    const MemRef from = core.Resolve(data);
    T* rows = ReadCopy<T>(std::is_integral_v<T> ? from.Bits() : from, data.size(), core.scratch);
    const int64_t n = data.columns();
    for (int64_t row = 1; row < data.rows(); ++row) op->pairwise(rows, rows + row * n, rows, n);
    for (int64_t i = 0; averages && i < n; ++i) rows[i] /= data.rows();
    Store(core, dst, rows);
  };
}

NKI_INSTRUCTION(tensor_partition_reduce) {
  const View dst = args.view("dst"), data = args.view("data");
  const std::string_view op = args["op"].text();
  if (const auto* bitwise = BitwiseOperator(op)) return PartitionReduce(dst, data, bitwise, false);
  return PartitionReduce(dst, data, &FloatOperator(op == "average" ? "add" : op), op == "average");
}

NKI_INSTRUCTION(bn_stats) {
  const View dst = args.view("dst"), data = args.view("data");
  RequireTile(dst, data.rows(), 6);
  return [=, n = data.columns()](Core& core) {
    const float* values = Load<float>(core, data);
    float* triples = core.scratch.Take<float>(dst.size());
    for (int64_t half = 0; half < 2 * data.rows(); ++half) {
      const float* row = values + half / 2 * n;
      const int64_t first = half % 2, count = (n + 1 - first) / 2;
      double mean = 0, squares = 0;
      for (int64_t i = first; i < n; i += 2) mean += row[i];
      if (count > 0) mean /= count;
      for (int64_t i = first; i < n; i += 2) squares += (row[i] - mean) * (row[i] - mean);
      triples[3 * half] = count;
      triples[3 * half + 1] = mean;
      triples[3 * half + 2] = squares;
    }
    Store(core, dst, triples);
  };
}

NKI_INSTRUCTION(bn_aggr) {
  const View dst = args.view("dst"), data = args.view("data");
  RequireTile(dst, data.rows(), 2);
  Require(data.columns() % 3 == 0, "data does not hold whole triples");
  return [=, n = data.columns()](Core& core) {
    const float* row = Load<float>(core, data);
    float* pairs = core.scratch.Take<float>(dst.size());
    for (float* out = pairs; out < pairs + dst.size(); out += 2, row += n) {
      double count = 0, mean = 0, squares = 0;
      for (int64_t i = 0; i < n; i += 3) {
        count += row[i];
        mean += double{row[i]} * row[i + 1];
      }
      mean /= count;
      for (int64_t i = 0; i < n; i += 3) {
        squares += row[i + 2] + row[i] * (row[i + 1] - mean) * (row[i + 1] - mean);
      }
      out[0] = mean;
      out[1] = squares / count;
    }
    Store(core, dst, pairs);
  };
}

}  // namespace
}  // namespace jax_nki
