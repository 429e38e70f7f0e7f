#include "memory/pattern.h"

#include <algorithm>
#include <utility>

#include "support/errors.h"

namespace jax_nki {
namespace {

int64_t BoundedProduct(int64_t a, int64_t b) {
  int64_t product;
  Require(
      !__builtin_mul_overflow(a, b, &product) && -kMaxExtent <= product && product <= kMaxExtent,
      "an access pattern is too large");
  return product;
}

}  // namespace

Pattern::Pattern(const Dim* begin, const Dim* end) {
  int rank = 0;
  for (const Dim* dim = begin; dim != end; ++dim) {
    Require(dim->count >= 1, "an access pattern has a dimension of ", dim->count);
    if (dim->count == 1) continue;
    size_ = BoundedProduct(size_, dim->count);
    const int64_t length = BoundedProduct(dim->count, dim->stride);
    (length < 0 ? low_ : high_) += length - dim->stride;
    if (rank > 0 && dims_[rank - 1].stride == length) {
      dims_[rank - 1] = {dims_[rank - 1].count * dim->count, dim->stride};
    } else {
      Require(rank < kMaxRank, "an access pattern has over ", kMaxRank, " separate strides");
      dims_[rank++] = *dim;
    }
  }
  rank_ = std::max(rank, 1);
}

bool Pattern::operator==(const Pattern& other) const {
  const auto same = [](Dim a, Dim b) { return a.count == b.count && a.stride == b.stride; };
  return rank_ == other.rank_ &&
         std::equal(dims_.begin(), dims_.begin() + rank_, other.dims_.begin(), same);
}

Layout::Layout(std::vector<Dim> dimensions) : dims(std::move(dimensions)) {
  Require(!dims.empty(), "an access pattern has no dimensions");
  whole = Pattern(dims.data(), dims.data() + dims.size());
  row = Pattern(dims.data() + 1, dims.data() + dims.size());
}

}  // namespace jax_nki
