// Instructions that rearrange a tile's elements on the chip, bit for bit.

#include "instructions/whole_tile.h"
#include "program/instruction.h"

namespace jax_nki {
namespace {

void CheckIndex(const View& data, int64_t row, int64_t index, int64_t length) {
  if (0 <= index && index <= data.columns() - length) return;
  Throw<Fault>("partition ", row, " of ", data.name, " is out of bounds: index ", index, " of ",
               data.columns(), " elements; keep the index from 0 to ", data.columns() - length);
}

NKI_INSTRUCTION(nc_n_gather) {
  const View dst = args.view("dst"), data = args.view("data"), indices = args.view("indices");
  RequireSameTile(indices, dst);
  RequireTile(data, dst.rows(), data.columns());
  return [=](Core& core) {
    const int64_t* values = LoadBitsAs(core, data, dst);
    int64_t* picked = Load<int64_t>(core, indices);
    for (int64_t i = 0; i < dst.size(); ++i) {
      const int64_t row = i / dst.columns();
      CheckIndex(data, row, picked[i], 1);
      picked[i] = values[row * data.columns() + picked[i]];
    }
    StoreBits(core, dst, picked);
  };
}

NKI_INSTRUCTION(local_gather) {
  const View dst = args.view("dst"), src = args.view("src_buffer"), index = args.view("index");
  const int64_t held = index.columns() * kGpsimdPartitions;
  const Value& valid = args["num_valid_indices"];
  const int64_t count = valid.is_none() ? held : valid.integer();
  Require(src.rows() % kGpsimdPartitions == 0 && dst.rows() == src.rows() &&
              index.rows() == src.rows() && 1 <= count && count <= held &&
              dst.columns() % count == 0,
          "its operands do not suit one another");
  const int64_t length = dst.columns() / count;
  return [=](Core& core) {
    const int64_t *values = LoadBitsAs(core, src, dst), *indices = Load<int64_t>(core, index);
    int64_t* picked = core.scratch.Take<int64_t>(dst.size());
    for (int64_t row = 0; row < dst.rows(); ++row) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t top = row - row % kGpsimdPartitions;
        const int64_t at = indices[SnakePosition(top, i, index.columns())];
        CheckIndex(src, row, at, length);
        std::copy_n(values + row * src.columns() + at, length, picked + (row * count + i) * length);
      }
    }
    StoreBits(core, dst, picked);
  };
}

NKI_INSTRUCTION(nc_stream_shuffle) {
  constexpr int64_t kKeep = 255;
  const View dst = args.view("dst"), src = args.view("src");
  const int64_t n = dst.columns();
  RequireTile(src, src.rows(), n);
  std::vector<int64_t> mask;
  for (const Value& entry : args["shuffle_mask"].list(kQuadrant)) {
    mask.push_back(entry.integer());
    Require(0 <= mask.back() && mask.back() <= kKeep, "shuffle_mask holds ", mask.back());
  }
  return [=](Core& core) {
    const int64_t* values = LoadBitsAs(core, src, dst);
    int64_t* undefined = core.scratch.Take<int64_t>(n);
    std::fill_n(undefined, n, dst.dtype->uninitialized);
    const MemRef to = core.Resolve(dst).Bits();
    for (int64_t row = 0; row < dst.rows(); ++row) {
      if (mask[row % kQuadrant] == kKeep) continue;
      const int64_t from = row - row % kQuadrant + mask[row % kQuadrant];
      Write(to, row * n, n, from < src.rows() ? values + from * n : undefined);
    }
  };
}

}  // namespace
}  // namespace jax_nki
