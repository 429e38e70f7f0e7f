// Instructions of the DMA engines.

#include <algorithm>
#include <utility>

#include "program/instruction.h"
#include "support/simd.h"

namespace jax_nki {
namespace {

OutOfBounds Mode(const Arguments& args) {
  return args["oob_mode"].text() == "skip" ? OutOfBounds::kSkip : OutOfBounds::kFault;
}

// Keeps the HBM bytes that `oob_mode.skip` did not move out of the profile.
void CountSkipped(Core& core, std::initializer_list<const View*> views, int64_t elements) {
  for (const View* view : views) {
    if (view->tensor->space != Space::kHbm) continue;
    core.device.skipped_hbm_bytes += elements * view->dtype->itemsize;
  }
}

Handler CopyHandler(const View& dst, const View& src, OutOfBounds mode) {
  Require(dst.size() == src.size(), "dst and src differ in size");
  return [=](Core& core) {
    const MemRef to = core.Resolve(dst, mode);
    CountSkipped(core, {&dst, &src}, Copy(to, core.Source(src, to, mode)));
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

// A DMA reads a `vector_offset` down each column in turn.
View WithIndicesByColumn(View view) {
  if (!view.has_index_per_row()) return view;
  Addressing addressing = *view.addressing;
  if (View* tile = std::get_if<View>(&addressing.index->source)) {
    std::vector<Dim> dims = tile->Transposed().layout->dims;
    dims.insert(dims.begin(), {1, 0});
    tile->layout = std::make_shared<Layout>(std::move(dims));
  }
  view.addressing = std::make_shared<Addressing>(std::move(addressing));
  return view;
}

NKI_INSTRUCTION(dma_copy) {
  const View dst = WithIndicesByColumn(args.view("dst"));
  return CopyHandler(dst, WithIndicesByColumn(args.view("src")), Mode(args));
}

NKI_INSTRUCTION(dma_transpose) {
  const View dst = args.view("dst");
  View src = args.view("src");
  const OutOfBounds mode = Mode(args);
  if (!src.has_index_per_row()) {
    src.layout = WithEndsSwapped(src.layout->dims);
    return CopyHandler(dst, src, mode);
  }
  src = WithIndicesByColumn(src);
  // The rows are gathered over a transposed copy of dst, so that skipped ones leave it as it was.
  const Pattern transposed = WithEndsSwapped(RowMajor(src.layout->dims))->whole;
  return [=](Core& core) {
    const MemRef to = core.Resolve(dst, mode);
    const MemRef rows = MemRef::Temporary(core.scratch, *dst.dtype, src.size());
    const MemRef columns = {rows.base, rows.dtype, transposed};
    if (mode == OutOfBounds::kSkip) Copy(columns, to);
    CountSkipped(core, {&dst, &src}, Copy(rows, core.Resolve(src, mode)));
    Copy(to, columns);
  };
}

NKI_INSTRUCTION(dma_compute) {
  const View dst = args.view("dst");
  std::vector<std::pair<View, float>> terms;
  const Value::List& srcs = args["srcs"].list();
  const Value& scales = args["scales"];
  for (size_t i = 0; i < srcs.size(); ++i) {
    terms.emplace_back(srcs[i].view(), scales.is_none() ? 1 : scales.list(srcs.size())[i].number());
  }
  return [=, mode = Mode(args), n = dst.size()](Core& core) {
    float *total = core.scratch.Take<float>(n), *term = core.scratch.Take<float>(n);
    std::fill_n(total, n, -0.0f);
    for (const auto& [src, scale] : terms) {
      std::fill_n(term, n, -0.0f);  // What a skipped row adds.
      CountSkipped(core, {&src}, Copy(MemRef::Dense(term, kFloat32, n), core.Resolve(src, mode)));
      VectorMap(n, [by = scale](float a, float b) { return a + b * by; }, total, total, term);
    }
    CountSkipped(core, {&dst}, Copy(core.Resolve(dst, mode), MemRef::Dense(total, kFloat32, n)));
  };
}

}  // namespace
}  // namespace jax_nki
