// The order in which a view visits memory.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <vector>

namespace jax_nki {

// No size, offset or stride exceeds this, so sums and small multiples of them cannot overflow.
inline constexpr int64_t kMaxExtent = int64_t{1} << 48;

struct Dim {
  int64_t count;
  int64_t stride;  // In elements.
};

// Nested strides, outermost first, with neighbours merged wherever the order allows.
class Pattern {
 public:
  static constexpr int kMaxRank = 8;

  Pattern() = default;  // One element.
  Pattern(const Dim* begin, const Dim* end);
  Pattern(std::initializer_list<Dim> dims) : Pattern(dims.begin(), dims.end()) {}

  int rank() const { return rank_; }
  const Dim& operator[](int i) const { return dims_[i]; }
  const Dim& inner() const { return dims_[rank_ - 1]; }
  int64_t size() const { return size_; }
  bool is_dense() const { return rank_ == 1 && dims_[0].stride == 1; }

  // The lowest and highest element reached, counting from the first one visited.
  int64_t low() const { return low_; }
  int64_t high() const { return high_; }

  // Returns the distance between rows, if this is a row-major matrix with that many columns.
  std::optional<int64_t> RowPitch(int64_t columns) const {
    if (is_dense()) return columns;
    if (rank_ != 2 || dims_[1].stride != 1 || dims_[1].count != columns) return {};
    return dims_[0].stride;
  }

  bool operator==(const Pattern& other) const;

 private:
  int rank_ = 1;
  std::array<Dim, kMaxRank> dims_ = {{{1, 1}}};
  int64_t size_ = 1, low_ = 0, high_ = 0;
};

// A view's dimensions, as the kernel wrote them.
struct Layout {
  explicit Layout(std::vector<Dim> dimensions);

  std::vector<Dim> dims;
  Pattern whole;
  Pattern row;  // One position of the first dimension.
};

}  // namespace jax_nki
