// Instructions that make index patterns, and that choose between values.

#include "instructions/stages.h"
#include "program/instruction.h"
#include "support/simd.h"

namespace jax_nki {
namespace {

// `offset + partition * channel_multiplier + sum(step * position)`, wrapping at 32 bits.
class IndexPattern {
 public:
  IndexPattern(const Arguments& args, const View& dst)
      : offset_(args["offset"].integer()), multiplier_(args["channel_multiplier"].integer()) {
    int64_t left = dst.columns();
    for (const Value& pair : args["pattern"].list()) {
      const int64_t count = pair.list(2)[1].integer();
      Require(count >= 1 && left % count == 0, "pattern does not suit dst");
      left /= count;
      dims_.push_back({count, static_cast<int32_t>(pair.list()[0].integer())});
    }
    Require(dims_.size() <= Pattern::kMaxRank, "pattern has too many dimensions");
    Require(left == 1, "pattern does not suit dst");
  }

  const uint32_t* FirstRow(int64_t columns, Scratch& scratch) const {
    uint32_t* row = scratch.Take<uint32_t>(columns);
    row[0] = offset_;
    int64_t done = 1;
    for (auto dim = dims_.rbegin(); dim != dims_.rend(); done *= dim++->count) {
      const uint32_t step = dim->stride;
      for (int64_t i = done; i < done * dim->count; ++i) row[i] = row[i - done] + step;
    }
    return row;
  }

  template <class T>
  void Generate(const uint32_t* first_row, const RowChunk& chunk, T* out) const {
    VectorizedIfFloat<T>([=, multiplier = multiplier_] {
      for (int64_t i = 0; i < chunk.rows; ++i) {
        const uint32_t shift = static_cast<uint32_t>(chunk.row + i) * multiplier;
        const auto value = [=](uint32_t index) { return T(static_cast<int32_t>(index + shift)); };
        Map(chunk.columns, value, out + i * chunk.columns, first_row);
      }
    });
  }

 private:
  uint32_t offset_, multiplier_;
  std::vector<Dim> dims_;
};

template <class T>
Handler Iota(const View& dst, const IndexPattern& pattern) {
  return [=](Core& core) {
    const MemRef to = core.Resolve(dst);
    const uint32_t* first_row = pattern.FirstRow(dst.columns(), core.scratch);
    RowChunks(dst, core.scratch).Produce<T>(to, [&](const RowChunk& chunk, T* out, T*) {
      pattern.Generate(first_row, chunk, out);
    });
  };
}

NKI_INSTRUCTION(iota) {
  const View dst = args.view("dst");
  const bool is_exact = dst.dtype->is_integer() && dst.dtype->itemsize >= 4;
  return (is_exact ? Iota<int64_t> : Iota<float>)(dst, IndexPattern(args, dst));
}

NKI_INSTRUCTION(affine_select) {
  const View dst = args.view("dst"), on_true = args.view("on_true_tile");
  RequireSameTile(on_true, dst);
  const IndexPattern pattern(args, dst);
  const Operator<float>* compare = &FloatOperator(args["cmp_op"].text());
  const PerRow<float> zero(Value{}, dst.rows());
  return [=, on_false = args["on_false_value"].number()](Core& core) {
    const MemRef to = core.Resolve(dst), from = core.Source(on_true, to);
    const uint32_t* first_row = pattern.FirstRow(dst.columns(), core.scratch);
    const float* zeros = zero.Load(core);
    const auto select = [on_false](float keep, float value) { return keep ? value : on_false; };
    RowChunks chunks(dst, core.scratch);
    float* mask = chunks.Buffer<float>();
    chunks.Produce<float>(to, [&](const RowChunk& chunk, float* out, float* buffer) {
      pattern.Generate(first_row, chunk, mask);
      ApplyByRow(*compare, false, chunk, mask, zeros, mask);
      VectorMap(chunk.size, select, out, mask, Read(from, chunk, buffer));
    });
  };
}

NKI_INSTRUCTION(tensor_copy_predicated) {
  const View dst = args.view("dst"), predicate = args.view("predicate");
  RequireSameTile(predicate, dst);
  const std::optional<View> src = args["src"].is_view() ? args.view("src") : std::optional<View>();
  if (src) RequireSameTile(*src, dst);
  const int64_t constant = src ? 0 : args["src"].bits(*dst.dtype);
  return [=, reverse = args["reverse_pred"].flag()](Core& core) {
    const MemRef to = core.Resolve(dst), mask = core.Source(predicate, to);
    MemRef from = src ? core.Source(*src, to) : to;
    if (from.dtype != to.dtype) from = CastCopy(from, *to.dtype, core.scratch);
    const auto select = [reverse](float flag, int64_t value, int64_t old) {
      return (flag != 0) != reverse ? value : old;
    };
    RowChunks chunks(dst, core.scratch);
    float* flags = chunks.Buffer<float>();
    int64_t *chosen = chunks.Buffer<int64_t>(), *kept = chunks.Buffer<int64_t>();
    chunks.ForEach([&](const RowChunk& chunk) {
      if (!src) std::fill_n(chosen, chunk.size, constant);
      VectorMap(chunk.size, select, kept, Read(mask, chunk, flags),
                src ? Read(from.Bits(), chunk, chosen) : chosen, Read(to.Bits(), chunk, kept));
      Write(to.Bits(), chunk.begin, chunk.size, kept);
    });
  };
}

}  // namespace
}  // namespace jax_nki
