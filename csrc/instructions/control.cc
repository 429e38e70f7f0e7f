// The ops for loops, branches, parallel regions and allocations. None of these is an NKI call.

#include "program/instruction.h"
#include "runtime/psum_coverage.h"

namespace jax_nki {
namespace {

NKI_INSTRUCTION(jump) {
  return [target = args.jump_target("target")](Core& core) { core.state.pc = target; };
}

NKI_INSTRUCTION(jump_if_zero) {
  return [condition = args["condition"].reg(), target = args.jump_target("target")](Core& core) {
    if (core.Get(condition) == 0) core.state.pc = target;
  };
}

NKI_INSTRUCTION(while_next) {
  return [condition = args["condition"].reg(), body = args.jump_target("body")](Core& core) {
    if (core.Get(condition) == 0) return;
    if (core.device.has_received_poison) {
      Throw<Fault>("this loop might never end, because another rank faulted and sent it poison; ",
                   "fix that rank's fault");
    }
    core.state.pc = body;
  };
}

NKI_INSTRUCTION(for_begin) {
  const Register index = args["index"].reg(), limit = args["limit"].reg();
  const Scalar lower = args["lower"].scalar(), upper = args["upper"].scalar();
  return [=, exit = args.jump_target("exit")](Core& core) {
    const int64_t first = core.Get(lower), end = core.Get(upper);
    core.device.registers[index.id] = first;
    core.device.registers[limit.id] = end;
    if (first >= end) core.state.pc = exit;
  };
}

NKI_INSTRUCTION(for_next) {
  const Register index = args["index"].reg(), limit = args["limit"].reg();
  const int64_t step = args["step"].integer();
  Require(step > 0, "step is ", step);
  return [=, body = args.jump_target("body")](Core& core) {
    int64_t next;
    if (__builtin_add_overflow(core.Get(index), step, &next) || next >= core.Get(limit)) return;
    core.device.registers[index.id] = next;
    core.state.pc = body;
  };
}

NKI_INSTRUCTION(fork) {
  ParallelRegion parallel;
  for (const Value& bound : args["bounds"].list()) {
    const int64_t least = parallel.bounds.empty() ? args.position + 1 : parallel.bounds.back();
    Require(least <= bound.integer() && bound.integer() <= args.code_size, "a task is misplaced");
    parallel.bounds.push_back(bound.integer());
  }
  Require(parallel.bounds.size() > 1, "it has no task");
  return parallel;
}

NKI_INSTRUCTION(fill_fresh) {
  const View dst = args.view("dst");
  return [=](Core& core) { Fill(core.Resolve(dst), dst.dtype->uninitialized); };
}

NKI_INSTRUCTION(fill_constant) {
  const View dst = args.view("dst");
  const std::string_view bytes = args["bytes"].text();
  Require(static_cast<int64_t>(bytes.size()) == dst.nbytes(), "a constant has the wrong size");
  return [=](Core& core) {
    Copy(core.Resolve(dst), MemRef::Dense(const_cast<char*>(bytes.data()), *dst.dtype, dst.size()));
  };
}

NKI_INSTRUCTION(start_accumulation) {
  return [tensor = args.view("dst").tensor](Core& core) { PsumCoverage::Reset(core, *tensor); };
}

}  // namespace
}  // namespace jax_nki
