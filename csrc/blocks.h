// Work on a tile a few rows at a time, so that what lies between two operations stays in cache.
#pragma once

#include <algorithm>
#include <cstdint>

#include "arguments.h"
#include "core.h"
#include "operators.h"
#include "region.h"

namespace jax_nki {

// Whole rows: `rows` of them from `row`, which are `size` elements from `begin`.
struct Block {
  int64_t row, rows, columns, begin, size;
};

class Blocks {
 public:
  Blocks(int64_t rows, int64_t columns, Scratch& scratch)
      : rows_(rows),
        columns_(columns),
        height_(std::clamp<int64_t>(kPreferredSize / columns, 1, rows)),
        scratch_(scratch) {}

  Blocks(const View& tile, Scratch& scratch) : Blocks(tile.rows(), tile.columns(), scratch) {}

  // Room for one block.
  template <class T>
  T* Buffer() {
    return scratch_.Take<T>(height_ * columns_);
  }

  template <class Visit>
  void ForEach(Visit visit) const {
    for (int64_t row = 0; row < rows_; row += height_) {
      const int64_t rows = std::min(height_, rows_ - row);
      visit(Block{row, rows, columns_, row * columns_, rows * columns_});
    }
  }

 private:
  static constexpr int64_t kPreferredSize = 2048;

  int64_t rows_, columns_, height_;
  Scratch& scratch_;
};

template <class T>
const T* Read(const Region& src, const Block& block, T* buffer) {
  return Read(src, block.begin, block.size, buffer);
}

template <class T>
T* Destination(const Region& dst, const Block& block, T* buffer) {
  return Destination(dst, block.begin, block.size, buffer);
}

template <class T>
void Write(const Region& dst, const Block& block, const T* values) {
  Write(dst, block.begin, block.size, values);
}

// `dst = op(a, b)`, element by element.
template <class T>
void Combine(const Operator<T>& op, const Region& dst, const Region& a, const Region& b,
             Scratch& scratch) {
  Blocks blocks(dst.size(), 1, scratch);
  T *first = blocks.Buffer<T>(), *second = blocks.Buffer<T>();
  blocks.ForEach([&](const Block& block) {
    T* out = Destination(dst, block, first);
    op.pairwise(Read(a, block, first), Read(b, block, second), out, block.size);
    Write(dst, block, out);
  });
}

// An operand that is a constant, or a tile with one value a row. As int64_t, it is bits.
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

  // A copy, so the instruction may go on to overwrite the tile.
  T* Load(Core& core) const {
    T* values = core.scratch.Take<T>(rows_);
    if (!view_) {
      std::fill_n(values, rows_, constant_);
      return values;
    }
    const Region region = core.Resolve(*view_);
    const T* read = Read(std::is_integral_v<T> ? region.Bits() : region, 0, rows_, values);
    if (read != values) std::copy_n(read, rows_, values);
    return values;
  }

 private:
  int64_t rows_;
  T constant_;
  std::optional<View> view_;
};

}  // namespace jax_nki
