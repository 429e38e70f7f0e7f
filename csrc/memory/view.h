// What instructions operate on, as `jax_nki/ir/values.py` describes it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "memory/pattern.h"
#include "numerics/dtype.h"
#include "support/errors.h"

namespace jax_nki {

enum class Space { kSbuf, kPsum, kHbm };

// A PSUM tensor that is the target of `accumulate=None` has a coverage record (see
// runtime/psum_coverage.h): a header of this size, then a byte for every two of the tensor's.
inline constexpr int64_t kCoverageHeaderBytes = 64;

// Tiles that carry nothing from one task to another are in the private arena, of which each
// thread has its own.
enum : int64_t { kSharedArena, kPrivateArena, kFirstBuffer };

struct Tensor {
  int64_t buffer;  // An arena, or kFirstBuffer plus its place in Program::buffers.
  int64_t offset;  // In bytes, like the next two.
  int64_t nbytes;
  int64_t coverage;  // Where in its arena that record is, or -1.
  Space space;
  bool writable;
};

struct Register {
  int64_t id;
  const DType* dtype;
};

using Scalar = std::variant<int64_t, Register>;

struct Addressing;

struct View {
  const Tensor* tensor;
  const DType* dtype;
  int64_t offset;
  std::shared_ptr<const Layout> layout;
  std::shared_ptr<const Addressing> addressing;  // Null if it was bounds-checked when decoded.
  std::string_view name;                         // Of the parameter that it was passed as.

  int rank() const { return static_cast<int>(layout->dims.size()); }
  int64_t size() const { return layout->whole.size(); }
  int64_t nbytes() const { return size() * dtype->itemsize; }
  int64_t rows() const { return layout->dims[0].count; }
  int64_t columns() const { return layout->row.size(); }
  int64_t tensor_size() const { return tensor->nbytes / dtype->itemsize; }
  bool has_index_per_row() const;
  bool has_index_per_column() const;

  // The same elements, with the first dimension visited last.
  View Transposed() const {
    Require(!has_index_per_row() && !has_index_per_column(), name, " has many indices");
    std::vector<Dim> dims = layout->dims;
    std::rotate(dims.begin(), dims.begin() + 1, dims.end());
    View result = *this;
    result.layout = std::make_shared<Layout>(std::move(dims));
    return result;
  }
};

using IndexSource = std::variant<Register, View>;

struct Index {
  IndexSource source;
  int64_t stride;
  bool per_row;
  int64_t columns = 0;  // If not 0, `source` picks each column of the view from this many.
  int64_t group = 16;   // How many partitions share those picks.
};

struct Guard {
  IndexSource source;
  int64_t dim, length, extent;
};

// The part of a view's address that can be checked only at run time.
struct Addressing {
  std::string_view tensor;  // The tensor's description, for messages.
  std::optional<Index> index;
  std::vector<Guard> guards;
};

inline bool View::has_index_per_row() const {
  return addressing && addressing->index && addressing->index->per_row;
}

inline bool View::has_index_per_column() const {
  return addressing && addressing->index && addressing->index->columns > 0;
}

// Engines pair elements by partition and position, whatever the shapes.
inline void RequireTile(const View& view, int64_t rows, int64_t columns) {
  Require(view.rows() == rows && view.columns() == columns, view.name, " has ", view.rows(),
          " rows of ", view.columns(), ", not ", rows, " of ", columns);
}

inline void RequireSameTile(const View& view, const View& like) {
  RequireTile(view, like.rows(), like.columns());
}

}  // namespace jax_nki
