// What `jax_nki/backends/cpu/library.py` calls through ctypes.
//
// Functions that can fail return -1. They pass their message, like any other bytes, to a callback.

#include <exception>
#include <list>
#include <vector>

#include "numerics/gemm.h"
#include "runtime/journal.h"
#include "runtime/machine.h"
#include "support/simd.h"

namespace jax_nki {
namespace {

using Sink = void (*)(const void* data, int64_t size);

void Send(Sink sink, std::string_view text) { sink(text.data(), text.size()); }

template <class Body>
int64_t Guarded(Sink sink, Body body) {
  try {
    const DefaultFloatEnvironment environment;
    return body();
  } catch (const std::exception& error) {
    Send(sink, error.what());
    return -1;
  }
}

// Runs `program` without XLA, for fuzzing. Each buffer has exactly the size that the program asks
// for, and collectives receive zeros. Throws Fault if a buffer, operand or loop exceeds `budget`.
void RunStandalone(const Program& program, int64_t budget) {
  constexpr int64_t kMaxJumps = 64, kMaxCollectives = 8, kRankQueries = 8;
  const auto within_budget = [&](int64_t size) {
    if (size > budget) Throw<Fault>(size, " is over the budget of ", budget);
    return size;
  };
  std::list<std::vector<std::byte>> memory;
  const auto allocate = [&](int64_t size) {
    return Bytes{memory.emplace_back(within_budget(size)).data(), size};
  };
  within_budget(program.largest_view);

  Call call;
  for (const XlaBuffer& buffer : program.buffers)
    call.buffers.push_back(allocate(buffer.lane_bytes));
  call.workspace = allocate(WorkspaceBytes(program));
  call.inbox = allocate(budget / 16);
  call.outbox = allocate(budget / 16);
  call.rank_answers.resize(kRankQueries);
  call.max_jumps = kMaxJumps;
  for (int64_t i = 0; i < kMaxCollectives && Execute(program, call).pending >= 0; ++i) {
    call.request.command = Command::kReceive;
  }
}

}  // namespace

// Sends the name of the CPU level in use.
JAX_NKI_EXPORT int64_t jax_nki_initialize(Sink sink, Sgemm sgemm) {
  return Guarded(sink, [&] {
    SetSgemm(sgemm);
    Send(sink, Name(ActiveCpuLevel()));
    return 0;
  });
}

// Decodes a program without running it, and returns the size of its workspace.
JAX_NKI_EXPORT int64_t jax_nki_validate(Sink sink, const char* encoded, size_t size) {
  return Guarded(sink, [&] { return WorkspaceBytes(*LoadProgram({encoded, size})); });
}

JAX_NKI_EXPORT int64_t jax_nki_run_standalone(Sink sink, const char* encoded, size_t size,
                                              int64_t budget) {
  return Guarded(sink, [&] {
    RunStandalone(Program({encoded, size}), budget);
    return 0;
  });
}

// Sends each fault as its owner, a space, and its message.
JAX_NKI_EXPORT int64_t jax_nki_take_faults(Sink sink) {
  return Guarded(sink, [&] {
    for (const auto& [owner, message] : journal::TakeFaults()) {
      Send(sink, Concat(owner, " ", message));
    }
    return 0;
  });
}

// Sends the segments recorded so far, and turns recording on or off.
JAX_NKI_EXPORT int64_t jax_nki_take_segments(Sink sink, bool keep_recording) {
  return Guarded(sink, [&] {
    journal::is_recording = keep_recording;
    const std::vector<int64_t> segments = journal::TakeSegments();
    sink(segments.data(), segments.size() * sizeof(int64_t));
    return 0;
  });
}

}  // namespace jax_nki
