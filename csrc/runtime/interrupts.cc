#include "runtime/interrupts.h"

#include <signal.h>

#include <atomic>
#include <chrono>
#include <mutex>

namespace jax_nki {
namespace {

constexpr int64_t kNever = -1;
constexpr int64_t kGraceMilliseconds = 500;
// XLA may use a run's number again, so the one that was stopped is soon forgotten.
constexpr int64_t kMemoryMilliseconds = 1000;

std::atomic<int64_t> signals = 0, stopped_run = 0, stopped_at = kNever;
std::atomic<bool> is_handling = false;
struct sigaction first_displaced, last_displaced;

int64_t Now() {
  const auto elapsed = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::milliseconds>(elapsed).count();
}

void Handle(int signal, siginfo_t* info, void* context) {
  ++signals;
  // The handler that this one displaced may in turn have displaced this one, and call it.
  const bool is_nested = is_handling.exchange(true);
  const struct sigaction& next = is_nested ? first_displaced : last_displaced;
  if (next.sa_flags & SA_SIGINFO) {
    next.sa_sigaction(signal, info, context);
  } else {
    next.sa_handler(signal);
  }
  is_handling = is_nested;
}

}  // namespace

void Interruption::Reset() {
  signals_seen_ = signals;
  noticed_at_ = kNever;
}

// Once is not enough: `signal.signal` replaces the handler, and Jupyter calls that for every cell.
void Interruption::Listen() {
  static auto& mutex = *new std::mutex;
  const std::lock_guard lock(mutex);
  struct sigaction action;
  if (sigaction(SIGINT, nullptr, &action) != 0 || action.sa_handler == SIG_DFL ||
      action.sa_handler == SIG_IGN || action.sa_sigaction == Handle) {
    return;
  }
  last_displaced = action;
  if (first_displaced.sa_handler == nullptr) first_displaced = action;
  action.sa_sigaction = Handle;
  action.sa_flags |= SA_SIGINFO;
  sigaction(SIGINT, &action, nullptr);
}

bool Interruption::IsDue(int64_t run) {
  const bool follows_another = stopped_at != kNever && stopped_run == run;
  if (signals == signals_seen_ && !follows_another) return false;
  const int64_t now = Now();
  if (signals != signals_seen_ && noticed_at_ == kNever) noticed_at_ = now;
  const bool is_due = (noticed_at_ != kNever && noticed_at_ <= now - kGraceMilliseconds) ||
                      (follows_another && now - stopped_at < kMemoryMilliseconds);
  if (is_due) {
    stopped_run = run;
    stopped_at = now;
  }
  return is_due;
}

}  // namespace jax_nki
