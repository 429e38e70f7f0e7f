#include "program/run_time_dims.h"

#include <memory>
#include <utility>

namespace jax_nki {
namespace {

void CollectViews(Value::List& values, std::vector<View*>& views) {
  for (Value& value : values) {
    if (auto* view = std::get_if<View>(&value.content)) views.push_back(view);
    if (auto* list = std::get_if<Value::List>(&value.content)) CollectViews(*list, views);
  }
}

}  // namespace

bool Substitute(Core& core, const Value::List& entries, View& view) {
  std::vector<Dim> dims = view.layout->dims;
  for (const Value& entry : entries) {
    const Value::List& fields = entry.list(3);
    Dim& dim = dims.at(fields[0].integer());
    (fields[1].flag() ? dim.stride : dim.count) = core.Get(fields[2].reg());
  }
  bool is_empty = false;
  for (const Dim& dim : dims) {
    if (dim.count < 0)
      Throw<Fault>(view.name, " has a count of ", dim.count, "; keep it from 0 up");
    is_empty |= dim.count == 0;
  }
  if (is_empty) return false;
  if (view.tensor->space != Space::kHbm && dims[0].count > kPartitions) {
    Throw<Fault>(view.name, " spans ", dims[0].count, " partitions, but there are ", kPartitions);
  }
  // The recorded stride is a whole partition's.
  const int64_t stride = dims[0].stride, recorded = view.layout->dims[0].stride;
  if (view.tensor->space != Space::kHbm && dims[0].count > 1 && stride != recorded &&
      (stride <= 0 || recorded <= 0 || stride % recorded != 0)) {
    Throw<Fault>("the first stride of ", view.name, " is ", stride,
                 ", but on chip it steps over partitions; make it ", recorded);
  }
  view.layout = std::make_shared<Layout>(std::move(dims));
  const Pattern& pattern = view.layout->whole;
  const int64_t low = view.offset + pattern.low(), high = view.offset + pattern.high();
  Require(view.addressing != nullptr, view.name, " is static");
  if (low < 0 || high >= view.tensor_size()) {
    Throw<Fault>(view.name, " is out of bounds: its strides and counts reach elements ", low,
                 " to ", high, " of ", view.addressing->tensor, "; keep them inside it");
  }
  view.addressing = nullptr;
  return true;
}

Handler WithRunTimeDims(Prepare prepare, const Arguments& args) {
  return [=](Core& core) {
    Arguments now = args;
    std::vector<View*> views;
    CollectViews(now.values, views);
    const Value::List& entries = args["run_time_dims"].list(views.size());
    bool is_empty = false;
    int64_t counted = 0, moved = 0;  // The profiler goes by the recorded sizes.
    for (size_t i = 0; i < views.size(); ++i) {
      View& view = *views[i];
      const bool in_hbm = view.tensor->space == Space::kHbm;
      counted += in_hbm ? view.nbytes() : 0;
      if (!entries[i].list().empty()) is_empty |= !Substitute(core, entries[i].list(), view);
      moved += in_hbm ? view.nbytes() : 0;
    }
    core.device.skipped_hbm_bytes += is_empty ? counted : counted - moved;
    if (is_empty) return;
    Action action;
    try {
      action = prepare(now);
    } catch (const Malformed& error) {
      Throw<Fault>("with its run-time counts, ", error.what(), "; make the counts agree");
    }
    Require(std::holds_alternative<Handler>(action), "it takes no run-time stride or count");
    std::get<Handler>(action)(core);
  };
}

}  // namespace jax_nki
