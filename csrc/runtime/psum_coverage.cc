#include "runtime/psum_coverage.h"

#include <cstring>

#include "support/errors.h"

namespace jax_nki {
namespace {

int64_t* Summary(Core& core, const Tensor& tensor) {
  return reinterpret_cast<int64_t*>(core.device.buffers[tensor.buffer] + tensor.coverage);
}

}  // namespace

// A mark is half as wide as its element, so views of either width agree.
PsumCoverage::PsumCoverage(Core& core, const View& view, const MemRef& dst)
    : core_(core), dst_(dst) {
  const Tensor& tensor = *view.tensor;
  if (tensor.coverage < 0 || dst.dtype->itemsize < 2) return;
  summary_ = Summary(core, tensor);
  std::byte* marks = reinterpret_cast<std::byte*>(summary_) + kCoverageHeaderBytes;
  all_marks_ = MemRef::Dense(marks, BitsOfSize(1), tensor.nbytes / 2);
  marks_ = {marks + (dst.base - core.Address(tensor)) / 2,
            &BitsOfSize(dst.dtype->itemsize / 2),
            dst.pattern,
            true,
            dst.starts,
            dst.repeats};
  is_whole_ = !dst.starts && dst.pattern.is_dense() && view.nbytes() == tensor.nbytes;
}

void PsumCoverage::Reset(Core& core, const Tensor& tensor) {
  if (tensor.coverage >= 0) *Summary(core, tensor) = kNone;
}

PsumCoverage::Extent PsumCoverage::Query() {
  if (summary_ == nullptr || *summary_ == kNone) return kNone;
  if (*summary_ == kAll) return kAll;
  const std::byte* marks = DenseCopy(marks_, core_.scratch).base;
  const int64_t n = marks_.size() * marks_.dtype->itemsize;
  if (std::memcmp(marks, marks + 1, n - 1) != 0) return kSome;
  return marks[0] == std::byte{0} ? kNone : kAll;
}

void PsumCoverage::ZeroTheRest() {
  const int64_t n = dst_.size();
  const float* marks = ReadAll<float>(marks_, core_.scratch);
  float* kept = core_.scratch.Take<float>(n);
  const float* values = Read(dst_, 0, n, kept);
  for (int64_t i = 0; i < n; ++i) kept[i] = marks[i] != 0 ? values[i] : 0.0f;
  Write(dst_, 0, n, kept);
}

void PsumCoverage::Mark() {
  if (summary_ == nullptr || *summary_ == kAll) return;
  if (!is_whole_) {
    if (*summary_ == kNone) Fill(all_marks_, 0);
    Fill(marks_, ~uint64_t{0});
  }
  *summary_ = is_whole_ ? kAll : kSome;
}

}  // namespace jax_nki
