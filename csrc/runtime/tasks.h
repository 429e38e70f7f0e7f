// Runs the tasks of a ParallelRegion on several threads. `backends/cpu/tasks.py` finds them.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "program/program.h"
#include "support/threads.h"

namespace jax_nki {

// The threads that work for one device. It keeps their tiles from one ParallelRegion to the next.
class TaskRunner {
 public:
  TaskRunner(const Program& program, const ThreadPool& pool) : program_(program), pool_(pool) {}

  // Has the effect of `core` running the tasks in turn. If one throws, `blamed` is the op.
  void Run(const ParallelRegion& parallel, const std::vector<Op>& code, Core& core,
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

 private:
  // What stands in for the core on another thread.
  struct Helper {
    Device device;
    CoreState state = {};
    Core core{device, state};
    Scratch tiles;
    bool has_joined = false;
  };

  Core& Join(int worker, const Device& device) {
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

  const Program& program_;
  const ThreadPool& pool_;
  std::unique_ptr<Helper> helpers_[kMaxWorkers];
};

}  // namespace jax_nki
