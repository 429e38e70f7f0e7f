#include "memory/view.h"

#include <algorithm>

#include "support/errors.h"

namespace jax_nki {

bool View::has_index_per_row() const {
  return addressing && addressing->index && addressing->index->per_row;
}

bool View::has_index_per_column() const {
  return addressing && addressing->index && addressing->index->columns > 0;
}

View View::Transposed() const {
  Require(!has_index_per_row() && !has_index_per_column(), name, " has many indices");
  std::vector<Dim> dims = layout->dims;
  std::rotate(dims.begin(), dims.begin() + 1, dims.end());
  View result = *this;
  result.layout = std::make_shared<Layout>(std::move(dims));
  return result;
}

void RequireTile(const View& view, int64_t rows, int64_t columns) {
  Require(view.rows() == rows && view.columns() == columns, view.name, " has ", view.rows(),
          " rows of ", view.columns(), ", not ", rows, " of ", columns);
}

}  // namespace jax_nki
