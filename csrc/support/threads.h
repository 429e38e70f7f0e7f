// Sharing work with XLA's threads.
#pragma once

#include <atomic>
#include <cfenv>
#include <cstdint>
#include <exception>
#include <functional>
#include <optional>

namespace jax_nki {

// Each worker has its own tiles, so this also bounds the memory of a call.
inline constexpr int kMaxWorkers = 16;

struct ThreadPool {
  int64_t size = 1;
  std::function<void(std::function<void()>)> schedule;
};

// Restores IEEE arithmetic while it lives, because XLA's threads flush denormals to zero.
class DefaultFloatEnvironment {
 public:
  DefaultFloatEnvironment() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }

  ~DefaultFloatEnvironment() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// Marks a thread as running a kernel, so that devices do not ask for cores that others are using.
class BusyThread {
 public:
  BusyThread();
  ~BusyThread();
  BusyThread(const BusyThread&) = delete;
};

struct WorkItem {
  int64_t number;
  int worker;  // The calling thread is worker 0.
  const std::atomic<int64_t>& first_failed;

  // Whether an earlier item has failed, so that a plain loop would never have reached this one.
  bool is_cancelled() const { return first_failed.load(std::memory_order_relaxed) < number; }
};

struct Failure {
  int worker;  // It took no further item.
  std::exception_ptr error;
};

// Runs `work` for items 0 up to `count`, on this thread and any idle ones. Returns the failure that
// a serial loop would meet first. It never waits for a thread to start, so it cannot deadlock.
std::optional<Failure> ParallelFor(const ThreadPool& pool, int64_t count,
                                   const std::function<void(const WorkItem&)>& work);

}  // namespace jax_nki
