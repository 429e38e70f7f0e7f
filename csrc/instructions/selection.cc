// Instructions that make index patterns, and that choose between values.

#include <utility>

#include "blocks.h"
#include "instruction.h"
#include "simd.h"
#include "stages.h"

namespace jax_nki {
namespace {

// `offset + partition * channel_multiplier + sum(step * position)`, wrapping at 32 bits.
class IndexPattern {
 public:
  IndexPattern(const Arguments& args, const View& dst)
      : offset_(args["offset"].integer()), multiplier_(args["channel_multiplier"].integer()) {
    std::vector<Dim> dims;
    for (const Value& pair : args["pattern"].list()) {
      dims.push_back({pair.list(2)[1].integer(), static_cast<int32_t>(pair.list()[0].integer())});
    }
    Require(dims.size() <= Pattern::kMaxRank, "pattern has too many dimensions");
    int64_t left = dst.columns();
    for (const Dim& dim : dims) {
      Require(dim.count >= 1 && left % dim.count == 0, "pattern does not suit dst");
      left /= dim.count;
    }
    Require(left == 1, "pattern does not suit dst");
    dims_ = std::move(dims);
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

  void Generate(const uint32_t* first_row, const Block& block, float* out) const {
    Vectorized([=, multiplier = multiplier_] { Rows(first_row, multiplier, block, out); });
  }

  void Generate(const uint32_t* first_row, const Block& block, int64_t* out) const {
    Rows(first_row, multiplier_, block, out);
  }

 private:
  template <class T>
  static void Rows(const uint32_t* first_row, uint32_t multiplier, Block block, T* out) {
    for (int64_t i = 0; i < block.rows; ++i) {
      const uint32_t shift = static_cast<uint32_t>(block.row + i) * multiplier;
      const auto value = [=](uint32_t index) { return T(static_cast<int32_t>(index + shift)); };
      Map(block.columns, value, out + i * block.columns, first_row);
    }
  }

  uint32_t offset_, multiplier_;
  std::vector<Dim> dims_;
};

template <class T>
Step Iota(const View& dst, const IndexPattern& pattern) {
  return [=](Core& core) {
    const Region to = core.Resolve(dst);
    const uint32_t* first_row = pattern.FirstRow(dst.columns(), core.scratch);
    Blocks blocks(dst, core.scratch);
    T* buffer = blocks.Buffer<T>();
    blocks.ForEach([&](const Block& block) {
      T* out = Destination(to, block, buffer);
      pattern.Generate(first_row, block, out);
      Write(to, block, out);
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
    const Region to = core.Resolve(dst), from = core.Source(on_true, to);
    const uint32_t* first_row = pattern.FirstRow(dst.columns(), core.scratch);
    const float* zeros = zero.Load(core);
    const auto select = [on_false](float keep, float value) { return keep ? value : on_false; };
    Blocks blocks(dst, core.scratch);
    float *mask = blocks.Buffer<float>(), *buffer = blocks.Buffer<float>();
    blocks.ForEach([&](const Block& block) {
      pattern.Generate(first_row, block, mask);
      ApplyByRow(*compare, false, block, mask, zeros, mask);
      float* out = Destination(to, block, buffer);
      VectorMap(block.size, select, out, mask, Read(from, block, buffer));
      Write(to, block, out);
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
    const Region to = core.Resolve(dst), mask = core.Source(predicate, to);
    Region from = src ? core.Source(*src, to) : to;
    if (from.dtype != to.dtype) {
      const Region cast = Region::Temporary(core.scratch, *to.dtype, to.size());
      Copy(cast, std::exchange(from, cast));
    }
    const auto select = [reverse](float flag, int64_t fresh, int64_t old) {
      return (flag != 0) != reverse ? fresh : old;
    };
    Blocks blocks(dst, core.scratch);
    float* flags = blocks.Buffer<float>();
    int64_t *chosen = blocks.Buffer<int64_t>(), *kept = blocks.Buffer<int64_t>();
    blocks.ForEach([&](const Block& block) {
      if (!src) std::fill_n(chosen, block.size, constant);
      VectorMap(block.size, select, kept, Read(mask, block, flags),
                src ? Read(from.Bits(), block, chosen) : chosen, Read(to.Bits(), block, kept));
      Write(to.Bits(), block, kept);
    });
  };
}

}  // namespace
}  // namespace jax_nki
