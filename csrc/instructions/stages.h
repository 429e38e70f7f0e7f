// Applies binary operators whose second operand is a constant, or one value for each row.
#pragma once

#include <array>
#include <cstring>
#include <type_traits>
#include <vector>

#include "instructions/row_chunks.h"
#include "support/errors.h"
#include "support/simd.h"

namespace jax_nki {

template <class T>
struct Stage {
  Stage(const Operator<T>* function, const Value& value, int64_t rows, bool is_reversed = false)
      : op(function), operand(value, rows), reverse(is_reversed && !value.is_none()) {
    Require(op != nullptr, "its operators are not all of one kind");
  }

  Stage(std::string_view name, const Value& value, int64_t rows, bool is_reversed = false)
      : Stage(&FloatOperator(name), value, rows, is_reversed) {}

  const Operator<T>* op;
  PerRow<T> operand;
  bool reverse;
};

// Returns the chunk as one long row, if all its rows have the same operands.
template <class... T>
RowChunk Flattened(const RowChunk& chunk, const T*... per_row) {
  const auto is_uniform = [&](const auto* values) {
    values += chunk.row;
    return std::memcmp(values, values + 1, (chunk.rows - 1) * sizeof(*values)) == 0;
  };
  return (is_uniform(per_row) && ...) ? RowChunk{chunk.row, 1, chunk.size, chunk.begin, chunk.size}
                                      : chunk;
}

// `out = op(in, per_row)`, or with the two swapped. `per_row` is for the whole tile.
template <class T>
void ApplyByRow(const Operator<T>& op, bool reverse, const RowChunk& chunk, const T* in,
                const T* per_row, T* out) {
  const T* own = per_row + chunk.row;
  if (chunk.columns == 1) {
    op.pairwise(reverse ? own : in, reverse ? in : own, out, chunk.size);
  } else {
    const RowChunk flat = Flattened(chunk, per_row);
    (reverse ? op.by_row_reversed : op.by_row)(in, own, out, flat.rows, flat.columns);
  }
}

// Up to two operators that are applied in turn, with their operands loaded.
template <class T>
class Chain {
 public:
  Chain(const std::vector<Stage<T>>& stages, Core& core) : stages_(stages) {
    for (size_t i = 0; i < stages.size(); ++i) operands_.at(i) = stages[i].operand.Load(core);
  }

  // Returns where the result is: `out`, or `in` if there is no stage. `after` follows each stage.
  const T* Apply(const RowChunk& chunk, const T* in, T* out,
                 void (*after)(T*, int64_t) = nullptr) const {
    if constexpr (std::is_same_v<T, float>) {
      if (IsAffine() && chunk.columns > 1) return ApplyAffine(chunk, in, out);
    }
    for (size_t i = 0; i < stages_.size(); ++i, in = out) {
      ApplyByRow(*stages_[i].op, stages_[i].reverse, chunk, in, operands_[i], out);
      if (after) after(out, chunk.size);
    }
    return in;
  }

  bool is_one_pass() const { return stages_.size() == 1 || IsAffine(); }

 private:
  // The commonest pair by far, and so worth a loop of its own.
  bool IsAffine() const {
    return stages_.size() == 2 && stages_[0].op->name == "multiply" && stages_[1].op->name == "add";
  }

  const T* ApplyAffine(const RowChunk& chunk, const T* in, T* out) const {
    const T *scales = operands_[0], *biases = operands_[1];
    Vectorized([=, flat = Flattened(chunk, scales, biases)] {
      for (int64_t i = 0, at = 0; i < flat.rows; ++i, at += flat.columns) {
        const T scale = scales[flat.row + i], bias = biases[flat.row + i];
        Map(flat.columns, [=](T x) { return x * scale + bias; }, out + at, in + at);
      }
    });
    return out;
  }

  const std::vector<Stage<T>>& stages_;
  std::array<const T*, 2> operands_ = {};
};

}  // namespace jax_nki
