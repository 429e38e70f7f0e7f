#include "strands.h"

#include <utility>

#include "errors.h"

namespace jax_nki {

Core& Crew::Join(int worker, const Device& device) {
  if (!helpers_[worker]) helpers_[worker] = std::make_unique<Helper>();
  Helper& helper = *helpers_[worker];
  if (!helper.has_joined) {
    helper.tiles.Release();
    helper.device.buffers = device.buffers;
    helper.device.buffers[kPrivateArena] = helper.tiles.Take<std::byte>(program_.private_bytes);
    helper.device.registers = device.registers;
    helper.device.trial = device.trial;
    helper.has_joined = true;
  }
  return helper.core;
}

void Crew::Run(const Fork& fork, const std::vector<Op>& code, Core& core, const Op*& blamed) {
  const Op* current[kMaxWorkers] = {};
  const auto failure = ShareOut(pool_, fork.bounds.size() - 1, [&](const Item& strand) {
    Core& own = strand.worker == 0 ? core : Join(strand.worker, core.device);
    for (int64_t pc = fork.bounds[strand.number]; pc < fork.bounds[strand.number + 1]; ++pc) {
      const Step* step = std::get_if<Step>(&(current[strand.worker] = &code[pc])->action);
      Require(step != nullptr, code[pc].name, " cannot be in a strand");
      own.scratch.Release();
      (*step)(own);
    }
  });
  for (const auto& helper : helpers_) {
    if (!helper) continue;
    core.device.skipped_hbm_bytes += std::exchange(helper->device.skipped_hbm_bytes, 0);
    helper->has_joined = false;
  }
  if (failure) {
    blamed = current[failure->worker];
    std::rethrow_exception(failure->error);
  }
  core.state.pc = fork.bounds.back();
}

}  // namespace jax_nki
