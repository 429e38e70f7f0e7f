// Runs the tasks of a ParallelRegion on several threads. `backends/cpu/tasks.py` finds them.
#pragma once

#include <memory>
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
           const Op*& blamed);

 private:
  // What stands in for the core on another thread.
  struct Helper {
    Device device;
    CoreState state = {};
    Core core{device, state};
    Scratch tiles;
    bool has_joined = false;
  };

  Core& Join(int worker, const Device& device);

  const Program& program_;
  const ThreadPool& pool_;
  std::unique_ptr<Helper> helpers_[kMaxWorkers];
};

}  // namespace jax_nki
