#include "runtime/core.h"

#include <algorithm>
#include <string>

#include "support/errors.h"

namespace jax_nki {
namespace {

std::string OutOfBoundsPrefix(const View& view, int64_t row, int64_t index) {
  const std::string which = view.has_index_per_row() ? Concat("row ", row, " of ") : "";
  return Concat(which, view.name, " is out of bounds: index ", index);
}

// Returns whether the index is within the guard's bounds. If not, it throws unless `mode` skips.
bool CheckGuard(const View& view, const Guard& guard, int64_t row, int64_t index,
                OutOfBounds mode) {
  if (0 <= index && index <= guard.extent - guard.length) return true;
  if (mode == OutOfBounds::kSkip && (index < 0 || index >= guard.extent)) return false;
  const std::string length = guard.length > 1 ? Concat(" with length ", guard.length) : "";
  Throw<Fault>(OutOfBoundsPrefix(view, row, index), length, ", dimension ", guard.dim, " of size ",
               guard.extent, ", in ", view.addressing->tensor, "; keep the index from 0 to ",
               guard.extent - guard.length);
}

// The element at which `pattern` starts for this index, or kSkipped.
int64_t Start(const View& view, const Pattern& pattern, int64_t row, int64_t index,
              OutOfBounds mode) {
  const int64_t stride = view.addressing->index->stride, size = view.tensor_size();
  int64_t shift;
  const bool is_huge = __builtin_mul_overflow(index, stride, &shift) || shift < -4 * kMaxExtent ||
                       shift > 4 * kMaxExtent;
  const int64_t start = is_huge ? -1 : view.offset + shift;
  if (mode == OutOfBounds::kSkip && (index < 0 || start < 0 || start >= size)) {
    return MemRef::kSkipped;
  }
  const int64_t low = start + pattern.low(), high = start + pattern.high();
  if (0 <= low && high < size) return start;
  const std::string reach = is_huge ? "far outside" : Concat("elements ", low, " to ", high, " of");
  Throw<Fault>(OutOfBoundsPrefix(view, row, index), " reaches ", reach, " ",
               view.addressing->tensor, ", which has ", size, " elements; ",
               mode == OutOfBounds::kSkip
                   ? "oob_mode.skip drops only what starts outside, so pad the tensor"
                   : "keep the index in range, or give a DMA oob_mode=nisa.oob_mode.skip");
}

}  // namespace

void Core::Set(Register reg, int64_t value) {
  alignas(int64_t) std::byte narrow[sizeof(int64_t)];
  reg.dtype->from_integer(&value, narrow, 1);
  reg.dtype->to_integer(narrow, &device.registers[reg.id], 1);
}

// Returns a copy of `n` indices, since the instruction may overwrite them. A single one is
// repeated.
const int64_t* Core::Indices(const IndexSource& source, int64_t n) {
  const View* view = std::get_if<View>(&source);
  if (view && view->size() > 1) {
    // Spare indices are in the later columns.
    return ReadCopy<int64_t>(Resolve(view->size() > n ? view->Transposed() : *view), n, scratch);
  }
  int64_t* indices = scratch.Take<int64_t>(n);
  const int64_t only =
      view ? *Read(Resolve(*view), 0, 1, indices) : Get(std::get<Register>(source));
  std::fill_n(indices, n, only);
  return indices;
}

// A group of partitions reads its offsets down the index tile's columns, one after another.
MemRef Core::ResolveColumns(const View& view) {
  const Index& index = *view.addressing->index;
  const View* tile = std::get_if<View>(&index.source);
  Require(tile && tile->rows() == view.rows(), view.name, " does not suit its index");
  const int64_t *offsets = Indices(*tile, tile->size()), columns = view.columns();
  int64_t* starts = scratch.Take<int64_t>(view.size());
  for (int64_t i = 0; i < view.size(); ++i) {
    const int64_t row = i / columns, column = i % columns;
    const int64_t holder = row - row % index.group + column % index.group;
    Require(holder < tile->rows() && column / index.group < tile->columns(), view.name,
            " has too few offsets");
    const int64_t offset = offsets[holder * tile->columns() + column / index.group];
    CheckGuard(view, {index.source, 1, 1, index.columns}, row, offset, OutOfBounds::kFault);
    starts[i] =
        Start(view, {}, row, offset, OutOfBounds::kFault) + row * view.layout->dims[0].stride;
    Require(0 <= starts[i] && starts[i] < view.tensor_size(), view.name, " leaves its tensor");
  }
  return {Address(*view.tensor), view.dtype, {}, view.tensor->writable, starts, view.size()};
}

MemRef Core::Resolve(const View& view, OutOfBounds mode) {
  if (view.has_index_per_column()) return ResolveColumns(view);
  const bool per_row = view.has_index_per_row();
  MemRef memref = {Address(*view.tensor), view.dtype,
                   per_row ? view.layout->row : view.layout->whole, view.tensor->writable};
  if (!view.addressing) {
    memref.base += view.offset * view.dtype->itemsize;
    return memref;
  }

  const int64_t rows = per_row ? view.rows() : 1;
  int64_t* starts = scratch.Take<int64_t>(rows);
  std::fill_n(starts, rows, view.offset);
  const auto for_each_kept_row = [&](const IndexSource& source, auto visit) {
    const int64_t* indices = Indices(source, rows);
    for (int64_t row = 0; row < rows; ++row) {
      if (starts[row] != MemRef::kSkipped) visit(row, indices[row]);
    }
  };
  for (const Guard& guard : view.addressing->guards) {
    for_each_kept_row(guard.source, [&](int64_t row, int64_t index) {
      if (!CheckGuard(view, guard, row, index, mode)) starts[row] = MemRef::kSkipped;
    });
  }
  if (view.addressing->index) {
    for_each_kept_row(view.addressing->index->source, [&](int64_t row, int64_t index) {
      starts[row] = Start(view, memref.pattern, row, index, mode);
    });
  }

  if (rows == 1 && starts[0] != MemRef::kSkipped) {
    memref.base += starts[0] * view.dtype->itemsize;
  } else {
    memref.starts = starts;
    memref.repeats = rows;
  }
  return memref;
}

}  // namespace jax_nki
