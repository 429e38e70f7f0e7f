#include "support/threads.h"

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

namespace jax_nki {
namespace {

std::atomic<int64_t> busy_threads = 0;

int CountWorkers(const ThreadPool& pool, int64_t items) {
  static const int64_t cores = std::thread::hardware_concurrency();
  const int64_t idle = std::min(pool.size, cores) - busy_threads;
  return std::clamp<int64_t>(std::min(idle + 1, items), 1, kMaxWorkers);
}

// A helper may start after the work is over, so the helpers share ownership of this.
class Job {
 public:
  Job(int64_t count, int workers, const std::function<void(const WorkItem&)>& work)
      : count_(count), workers_(workers), work_(work), first_failed_(count) {}

  void Work(int worker) {
    std::unique_lock lock(mutex_);
    ++working_;
    busy_threads += worker > 0;
    while (next_ < first_failed_) {
      // Neighbouring items share pages, so take several; fewer towards the end, to end together.
      const int64_t begin = next_, end = next_ += 1 + (count_ - begin - 1) / (4 * workers_);
      lock.unlock();
      WorkItem item = {begin, worker, first_failed_};
      const std::exception_ptr error = WorkUpTo(end, item);
      lock.lock();
      if (error && !item.is_cancelled()) {
        first_failed_ = item.number;
        failure_ = {worker, error};
      }
    }
    busy_threads -= worker > 0;
    if (--working_ == 0) is_over_.notify_all();
  }

  std::optional<Failure> Wait() {
    std::unique_lock lock(mutex_);
    is_over_.wait(lock, [&] { return working_ == 0; });
    return failure_;
  }

 private:
  std::exception_ptr WorkUpTo(int64_t end, WorkItem& item) const {
    try {
      for (; item.number < end && !item.is_cancelled(); ++item.number) work_(item);
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  const int64_t count_;
  const int workers_;
  const std::function<void(const WorkItem&)>& work_;  // It dangles only once no item is left.
  std::mutex mutex_;
  std::condition_variable is_over_;
  int64_t next_ = 0, working_ = 0;
  std::atomic<int64_t> first_failed_;
  std::optional<Failure> failure_;
};

}  // namespace

BusyThread::BusyThread() { ++busy_threads; }
BusyThread::~BusyThread() { --busy_threads; }

std::optional<Failure> ParallelFor(const ThreadPool& pool, int64_t count,
                                   const std::function<void(const WorkItem&)>& work) {
  const int workers = CountWorkers(pool, count);
  const auto job = std::make_shared<Job>(count, workers, work);
  try {
    for (int worker = 1; worker < workers; ++worker) {
      pool.schedule([=] {
        const DefaultFloatEnvironment environment;
        job->Work(worker);
      });
    }
  } catch (const std::bad_alloc&) {
    // Helpers that have started still use `work`, so this thread must see it through.
  }
  job->Work(0);
  return job->Wait();
}

}  // namespace jax_nki
