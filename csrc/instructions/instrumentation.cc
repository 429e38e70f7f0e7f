// The run-time checks that `backends/cpu/instrumentation.py` adds. None of these is an NKI call.

#include "program/instruction.h"
#include "program/run_time_dims.h"
#include "runtime/races.h"

namespace jax_nki {
namespace {

constexpr std::string_view kHang =
    ", which would hang a chip; compute it from values that both cores share, and split a static "
    "dimension between them";

// Faults unless `compute` gives the same number on both cores. `describe` words the difference.
template <class Compute, class Describe>
Rendezvous Agreement(Compute compute, Describe describe) {
  const auto offer = [=](Core& core) {
    int64_t* own = core.scratch.Take<int64_t>(1);
    *own = compute(core);
    return MemRef::Dense(own, kInt64, 1);
  };
  const auto accept = [=](Core& core, const MemRef& offered) {
    const int64_t own = compute(core), other = *ReadCopy<int64_t>(offered.Bits(), 1, core.scratch);
    if (own != other) Throw<Fault>("the cores disagree on ", describe(core, own, other), kHang);
  };
  return {offer, accept, /*orders_memory=*/false};
}

NKI_INSTRUCTION(loop_entry) {
  const Scalar lower = args["lower"].scalar(), upper = args["upper"].scalar();
  const int64_t step = args["step"].integer();
  Require(step > 0, "step is ", step);
  const auto trips = [=](Core& core) -> int64_t {
    const int64_t first = core.Get(lower), end = core.Get(upper);
    return first < end ? (static_cast<uint64_t>(end) - first - 1) / step + 1 : 0;
  };
  return Agreement(trips, [](Core&, int64_t first, int64_t second) {
    return Concat("this loop's trip count: it is ", first, " on core 0 and ", second, " on core 1");
  });
}

auto IsSet(Register condition) {
  return [=](Core& core) -> int64_t { return core.Get(condition) != 0; };
}

NKI_INSTRUCTION(loop_test) {
  const auto describe = [trips = args["trips"].reg()](Core& core, int64_t first, int64_t second) {
    return Concat("this loop's trip count: it is ", core.Get(trips), " on core ", first,
                  " and more on core ", second);
  };
  return Agreement(IsSet(args["condition"].reg()), describe);
}

NKI_INSTRUCTION(branch_test) {
  return Agreement(IsSet(args["condition"].reg()), [](Core&, int64_t first, int64_t second) {
    return Concat("this branch's condition: it is true on core ", second, " and false on core ",
                  first);
  });
}

NKI_INSTRUCTION(count_trip) {
  const int64_t limit = args["limit"].is_none() ? INT64_MAX : args["limit"].integer();
  return [=, trips = args["trips"].reg()](Core& core) {
    if (core.Get(trips) >= limit) {
      Throw<Fault>("this loop has not ended after max_trips=", limit,
                   " trips; correct its bounds or its condition, or raise max_trips");
    }
    core.Set(trips, core.Get(trips) + 1);
  };
}

NKI_INSTRUCTION(note_access) {
  SharedAccess access = {args["core"].flag(),       args["is_write"].flag(),
                         args["line"].text(),       args["key"].integer(),
                         args["granule"].integer(), args["tensor"].text(),
                         args["itemsize"].integer()};
  for (const Value& size : args["shape"].list()) {
    Require(access.shape.emplace_back(size.integer()) > 0, "a dimension is empty");
  }
  const View view = args.view("view");
  const int64_t granule = access.granule;
  Require((granule == 1 || granule == 2 || granule == 4) && granule <= view.dtype->itemsize &&
              access.itemsize > 0,
          "its sizes are out of range");
  const OutOfBounds mode = args["skips"].flag() ? OutOfBounds::kSkip : OutOfBounds::kFault;
  const Value::List dims = args.find("dims") ? args["dims"].list() : Value::List();
  return [=](Core& core) {
    try {
      View now = view;
      if (!dims.empty() && !Substitute(core, dims, now)) return;
      core.device.races.Note(access, core.Resolve(now, mode), core.Address(*view.tensor));
    } catch (const Fault&) {
      // The instruction itself reports an address that is out of bounds, by its operand's name.
    }
  };
}

// The fills of the two trials. Together with the usual NaN or 4, they set and clear every bit, and
// make comparisons go both ways.
uint64_t TrialBits(const DType& dtype, bool is_first) {
  if (dtype.family == Family::kFloat) return Value{"", is_first ? 1e4 : -1e4}.bits(dtype);
  if (is_first) return 0;
  return dtype.is_integer() ? Value{"", int64_t{-1}}.bits(dtype) : 0x3333333333333333;
}

NKI_INSTRUCTION(fill_for_trial) {
  return [dst = args.view("dst"), source = args["source"].integer()](Core& core) {
    const Trial& trial = core.device.trial;
    Fill(core.Resolve(dst), source < trial.sources ? TrialBits(*dst.dtype, trial.fill == 1)
                                                   : dst.dtype->uninitialized);
  };
}

}  // namespace
}  // namespace jax_nki
