// Lets Ctrl-C stop a loop. Python's own handler only sets a flag, which nothing reads while a
// kernel runs.
#pragma once

#include <cstdint>

namespace jax_nki {

// One kernel call's view of SIGINT. It lives in the workspace.
class Interruption {
 public:
  // Begins a call. Signals that came earlier do not concern it.
  void Reset();

  // Puts a handler in front of the process's own, unless the signal is ignored or fatal.
  static void Listen();

  // Whether to stop. A call has a moment to finish first, so that a program that handles SIGINT
  // and carries on keeps its results. Once one call has stopped, so does the rest of its `run`,
  // which is XLA's name for one execution of a jitted function, on all its devices.
  bool IsDue(int64_t run);

 private:
  int64_t signals_seen_;
  int64_t noticed_at_;
};

}  // namespace jax_nki
