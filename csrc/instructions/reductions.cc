// Reductions and scans along the free dimensions of a tile.

#include "instructions/row_chunks.h"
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

}  // namespace
}  // namespace jax_nki
