// Cuts a tile into chunks of a few rows, so that intermediate values stay in the CPU's cache.
#pragma once

#include <algorithm>
#include <cstdint>

#include "memory/memref.h"
#include "numerics/operators.h"
#include "program/arguments.h"
#include "runtime/core.h"

namespace jax_nki {

// Whole rows: `rows` of them from `row`, which are `size` elements from `begin`.
struct RowChunk {
  int64_t row, rows, columns, begin, size;
};

class RowChunks {
 public:
  RowChunks(int64_t rows, int64_t columns, Scratch& scratch)
      : rows_(rows),
        columns_(columns),
        height_(std::clamp<int64_t>(kPreferredSize / columns, 1, rows)),
        scratch_(scratch) {}

  RowChunks(const View& tile, Scratch& scratch) : RowChunks(tile.rows(), tile.columns(), scratch) {}

  // Room for one chunk.
  template <class T>
  T* Buffer() {
    return scratch_.Take<T>(height_ * columns_);
  }

  template <class Visit>
  void ForEach(Visit visit) const {
    for (int64_t row = 0; row < rows_; row += height_) {
      const int64_t rows = std::min(height_, rows_ - row);
      visit(RowChunk{row, rows, columns_, row * columns_, rows * columns_});
    }
  }

  // Writes `dst` a chunk at a time. `compute(chunk, out, buffer)` puts a chunk's values in `out`,
  // and may read its operand into `buffer`.
  template <class T, class Compute>
  void Produce(const MemRef& dst, Compute compute) {
    T* buffer = Buffer<T>();
    ForEach([&](const RowChunk& chunk) {
      T* out = Destination(dst, chunk.begin, chunk.size, buffer);
      compute(chunk, out, buffer);
      Write(dst, chunk.begin, chunk.size, out);
    });
  }

 private:
  static constexpr int64_t kPreferredSize = 2048;

  int64_t rows_, columns_, height_;
  Scratch& scratch_;
};

template <class T>
const T* Read(const MemRef& src, const RowChunk& chunk, T* buffer) {
  return Read(src, chunk.begin, chunk.size, buffer);
}

// `dst = op(a, b)`, element by element.
template <class T>
void Combine(const Operator<T>& op, const MemRef& dst, const MemRef& a, const MemRef& b,
             Scratch& scratch) {
  RowChunks chunks(dst.size(), 1, scratch);
  T* second = chunks.Buffer<T>();
  chunks.Produce<T>(dst, [&](const RowChunk& chunk, T* out, T* first) {
    op.pairwise(Read(a, chunk, first), Read(b, chunk, second), out, chunk.size);
  });
}

// An operand that is a constant, or a tile with one value a row. With T = int64_t, it is read as
// bits.
template <class T>
class PerRow {
 public:
  PerRow(const Value& value, int64_t rows, T if_none = 0) : rows_(rows), constant_(if_none) {
    if (value.is_view()) {
      RequireTile(view_.emplace(value.view()), rows, 1);
    } else if (!value.is_none()) {
      if constexpr (std::is_integral_v<T>) {
        constant_ = value.integer();
      } else {
        constant_ = value.number();
      }
    }
  }

  bool is_constant(T value) const { return !view_ && constant_ == value; }

  // Returns a copy, so the instruction may go on to overwrite the tile.
  T* Load(Core& core) const {
    if (view_) {
      const MemRef memref = core.Resolve(*view_);
      return ReadCopy<T>(std::is_integral_v<T> ? memref.Bits() : memref, rows_, core.scratch);
    }
    T* values = core.scratch.Take<T>(rows_);
    std::fill_n(values, rows_, constant_);
    return values;
  }

 private:
  int64_t rows_;
  T constant_;
  std::optional<View> view_;
};

}  // namespace jax_nki
