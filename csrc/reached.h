// Which elements of a PSUM tensor a matmul has reached. With `accumulate=None`, the first to reach
// an element overwrites it and the rest add.
#pragma once

#include <cstdint>

#include "core.h"

namespace jax_nki {

class Reached {
 public:
  enum Extent : int64_t { kNone, kSome, kAll };

  // `dst` is what `view` resolved to. A tensor without a record reads as never reached.
  Reached(Core& core, const View& view, const Region& dst);

  // Starts a new accumulation in the whole tensor.
  static void Reset(Core& core, const Tensor& tensor);

  // How much of `dst` has been reached.
  Extent Query();

  // Sets the elements of `dst` that have not been reached to zero. Only for kSome.
  void ZeroTheRest();

  // Records that a matmul has reached `dst`.
  void Mark();

 private:
  Core& core_;
  const Region& dst_;
  int64_t* summary_ =
      nullptr;  // An Extent, for the tensor. `marks_` mean something only for kSome.
  Region marks_, all_marks_;
  bool is_whole_ = false;
};

}  // namespace jax_nki
