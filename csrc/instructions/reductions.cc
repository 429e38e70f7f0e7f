// Reductions, scans and statistics of a tile.

#include "instructions/row_chunks.h"
#include "instructions/whole_tile.h"
#include "program/instruction.h"

namespace jax_nki {
namespace {

// The reduced dimensions are the last, so each element of dst comes from one run of data.
template <class T>
Handler Reduce(const View& dst, const View& data, const Operator<T>* op, bool negate) {
  Require(op->reduce != nullptr, op->name, " does not reduce");
  Require(dst.rows() == data.rows() && data.size() % dst.size() == 0, "dst does not suit data");
  return [=](Core& core) {
    const MemRef to = core.Resolve(dst), from = core.Resolve(data);
    T* totals = core.scratch.Take<T>(dst.size());
    RowChunks chunks(dst.size(), data.size() / dst.size(), core.scratch);
    T* buffer = chunks.Buffer<T>();
    chunks.ForEach([&](const RowChunk& chunk) {
      const T* in = Read(std::is_integral_v<T> ? from.Bits() : from, chunk, buffer);
      op->reduce(in, totals + chunk.row, chunk.rows, chunk.columns);
    });
    for (int64_t i = 0; negate && i < dst.size(); ++i) totals[i] = -totals[i];
    Write(to, 0, dst.size(), totals);
  };
}

NKI_INSTRUCTION(tensor_reduce) {
  const View dst = args.view("dst"), data = args.view("data");
  const std::string_view name = args["op"].text();
  if (const auto* bitwise = BitwiseOperator(name)) return Reduce(dst, data, bitwise, false);
  return Reduce(dst, data, &FloatOperator(name), args["negate"].flag());
}

// Works on transposed copies, so that each step is one vector operation over the partitions.
NKI_INSTRUCTION(tensor_tensor_scan) {
  const View dst = args.view("dst"), first = args.view("data0"), second = args.view("data1");
  RequireSameTile(first, dst);
  RequireSameTile(second, dst);
  const int64_t rows = dst.rows(), columns = dst.columns();
  const PerRow<float> initial(args["initial"], rows);
  const auto op0 = FloatOperator(args["op0"].text()).pairwise;
  const auto op1 = FloatOperator(args["op1"].text()).pairwise;
  const bool reverse0 = args["reverse0"].flag(), reverse1 = args["reverse1"].flag();
  const Pattern by_column = {{rows, 1}, {columns, rows}};
  return [=](Core& core) {
    const auto transposed = [&](float* values) {
      return MemRef{reinterpret_cast<std::byte*>(values), &kFloat32, by_column};
    };
    float *a = core.scratch.Take<float>(dst.size()), *b = core.scratch.Take<float>(dst.size());
    Copy(transposed(a), core.Resolve(first));
    Copy(transposed(b), core.Resolve(second));
    const float* state = initial.Load(core);
    for (int64_t at = 0; at < dst.size(); at += rows) {
      float *x = a + at, *y = b + at;
      op0(reverse0 ? state : x, reverse0 ? x : state, x, rows);
      op1(reverse1 ? y : x, reverse1 ? x : y, x, rows);
      state = x;
    }
    Copy(core.Resolve(dst), transposed(a));
  };
}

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
