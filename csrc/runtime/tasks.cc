#include "runtime/tasks.h"

#include <utility>

#include "support/errors.h"

namespace jax_nki {

Core& TaskRunner::Join(int worker, const Device& device) {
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

void TaskRunner::Run(const ParallelRegion& parallel, const std::vector<Op>& code, Core& core,
                     const Op*& blamed) {
  const Op* current[kMaxWorkers] = {};
  const auto failure = ParallelFor(pool_, parallel.bounds.size() - 1, [&](const WorkItem& task) {
    Core& own = task.worker == 0 ? core : Join(task.worker, core.device);
    for (int64_t pc = parallel.bounds[task.number]; pc < parallel.bounds[task.number + 1]; ++pc) {
      const Handler* handler = std::get_if<Handler>(&(current[task.worker] = &code[pc])->action);
      Require(handler != nullptr, code[pc].name, " cannot be in a task");
      own.scratch.Release();
      (*handler)(own);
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
  core.state.pc = parallel.bounds.back();
}

}  // namespace jax_nki
