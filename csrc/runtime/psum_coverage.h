// Tracks which elements of a PSUM tensor a matmul has written. With `accumulate=None`, the first
// matmul to write an element overwrites it, and later ones add to it.
#pragma once

#include <cstdint>

#include "runtime/core.h"

namespace jax_nki {

class PsumCoverage {
 public:
  enum Extent : int64_t { kNone, kSome, kAll };

  // `dst` is what `view` resolved to. A tensor without a record counts as never written.
  PsumCoverage(Core& core, const View& view, const MemRef& dst);

  // Starts a new accumulation in the whole tensor.
  static void Reset(Core& core, const Tensor& tensor);

  // How much of `dst` has been written.
  Extent Query();

  // Sets the elements of `dst` that have not been written to zero. Only for kSome.
  void ZeroTheRest();

  // Records that a matmul has written `dst`.
  void Mark();

 private:
  Core& core_;
  const MemRef& dst_;
  // An Extent for the whole tensor. The marks mean something only while it is kSome.
  int64_t* summary_ = nullptr;
  MemRef marks_, all_marks_;
  bool is_whole_ = false;
};

}  // namespace jax_nki
