// Tracks which elements of a PSUM tensor a matmul has written. With `accumulate=None`, the first
// matmul to write an element overwrites it, and later ones add to it.
#pragma once

#include <cstring>

#include "runtime/core.h"

namespace jax_nki {

class PsumCoverage {
 public:
  enum Extent : int64_t { kNone, kSome, kAll };

  // `dst` is what `view` resolved to. A tensor without a record counts as never written.
  PsumCoverage(Core& core, const View& view, const MemRef& dst) : core_(core), dst_(dst) {
    const Tensor& tensor = *view.tensor;
    if (tensor.coverage < 0 || dst.dtype->itemsize < 2) return;
    summary_ = Summary(core, tensor);
    std::byte* marks = reinterpret_cast<std::byte*>(summary_) + kCoverageHeaderBytes;
    all_marks_ = MemRef::Dense(marks, BitsOfSize(1), tensor.nbytes / 2);
    marks_ = dst;  // A mark is half as wide as its element, so views of either width agree.
    marks_.base = marks + (dst.base - core.Address(tensor)) / 2;
    marks_.dtype = &BitsOfSize(dst.dtype->itemsize / 2);
    is_whole_ = !dst.starts && dst.pattern.is_dense() && view.nbytes() == tensor.nbytes;
  }

  // Starts a new accumulation in the whole tensor.
  static void Reset(Core& core, const Tensor& tensor) {
    if (tensor.coverage >= 0) *Summary(core, tensor) = kNone;
  }

  // How much of `dst` has been written.
  Extent Query() {
    if (summary_ == nullptr || *summary_ == kNone) return kNone;
    if (*summary_ == kAll) return kAll;
    const std::byte* marks = DenseCopy(marks_, core_.scratch).base;
    const int64_t n = marks_.size() * marks_.dtype->itemsize;
    if (std::memcmp(marks, marks + 1, n - 1) != 0) return kSome;
    return marks[0] == std::byte{0} ? kNone : kAll;
  }

  // Sets the elements of `dst` that have not been written to zero. Only for kSome.
  void ZeroTheRest() {
    const int64_t n = dst_.size();
    const float* marks = Read(marks_, 0, n, core_.scratch.Take<float>(n));
    float* kept = core_.scratch.Take<float>(n);
    const float* values = Read(dst_, 0, n, kept);
    for (int64_t i = 0; i < n; ++i) kept[i] = marks[i] != 0 ? values[i] : 0.0f;
    Write(dst_, 0, n, kept);
  }

  // Records that a matmul has written `dst`.
  void Mark() {
    if (summary_ == nullptr || *summary_ == kAll) return;
    if (!is_whole_) {
      if (*summary_ == kNone) Fill(all_marks_, 0);
      Fill(marks_, ~uint64_t{0});
    }
    *summary_ = is_whole_ ? kAll : kSome;
  }

 private:
  static int64_t* Summary(Core& core, const Tensor& tensor) {
    return reinterpret_cast<int64_t*>(core.device.buffers[tensor.buffer] + tensor.coverage);
  }

  Core& core_;
  const MemRef& dst_;
  // An Extent for the whole tensor. The marks mean something only while it is kSome.
  int64_t* summary_ = nullptr;
  MemRef marks_, all_marks_;
  bool is_whole_ = false;
};

}  // namespace jax_nki
