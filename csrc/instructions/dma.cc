// Instructions of the DMA engines.

#include <utility>

#include "instruction.h"

namespace jax_nki {
namespace {

OutOfBounds Mode(const Arguments& args) {
  return args["oob_mode"].text() == "skip" ? OutOfBounds::kSkip : OutOfBounds::kFault;
}

void CountSkipped(Core& core, const View& dst, const View& src, int64_t elements) {
  for (const View* view : {&dst, &src}) {
    if (view->tensor->space != Space::kHbm) continue;
    core.device.skipped_hbm_bytes += elements * view->dtype->itemsize;
  }
}

Step CopyStep(const View& dst, const View& src, OutOfBounds mode) {
  Require(dst.size() == src.size(), "dst and src differ in size");
  return [=](Core& core) {
    const Region to = core.Resolve(dst, mode);
    CountSkipped(core, dst, src, Copy(to, core.Source(src, to, mode)));
  };
}

std::shared_ptr<const Layout> WithEndsSwapped(std::vector<Dim> dims) {
  std::swap(dims.front(), dims.back());
  return std::make_shared<Layout>(std::move(dims));
}

std::vector<Dim> RowMajor(std::vector<Dim> dims) {
  int64_t stride = 1;
  for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
    dim->stride = std::exchange(stride, stride * dim->count);
  }
  return dims;
}

NKI_INSTRUCTION(dma_copy) { return CopyStep(args.view("dst"), args.view("src"), Mode(args)); }

NKI_INSTRUCTION(dma_transpose) {
  const View dst = args.view("dst");
  View src = args.view("src");
  const OutOfBounds mode = Mode(args);
  if (!src.has_index_per_row()) {
    src.layout = WithEndsSwapped(src.layout->dims);
    return CopyStep(dst, src, mode);
  }
  // The rows are gathered over a transposed copy of dst, so that skipped ones leave it as it was.
  const Pattern transposed = WithEndsSwapped(RowMajor(src.layout->dims))->whole;
  return [=](Core& core) {
    const Region to = core.Resolve(dst, mode);
    const Region rows = Region::Temporary(core.scratch, *dst.dtype, src.size());
    const Region columns = {rows.base, rows.dtype, transposed};
    if (mode == OutOfBounds::kSkip) Copy(columns, to);
    CountSkipped(core, dst, src, Copy(rows, core.Resolve(src, mode)));
    Copy(to, columns);
  };
}

}  // namespace
}  // namespace jax_nki
