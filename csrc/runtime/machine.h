// Runs a program on one device, from its start or a collective to the next collective or its end.
#pragma once

#include <cstdint>
#include <vector>

#include "program/program.h"
#include "support/threads.h"

// Marks an entry point of the library, which is all that `api/` defines.
#define JAX_NKI_EXPORT extern "C" __attribute__((visibility("default")))

namespace jax_nki {

// These match `jax_nki/backends/cpu/calls.py`.
enum class Command : int32_t {
  kStart,
  kReceive,        // The inbox holds what the pending collective was waiting for.
  kReceivePoison,  // The same, but a rank of the group has faulted.
  kWait,           // Other ranks were served; send again.
  kAbandon,        // The ranks that the pending collective needs will never come.
};

// What a device waits for: one of these, or the number of an exchange.
enum Pending : int32_t { kFinished = -1, kStopped = -2 };

struct Status {
  int32_t pending;
  int32_t lane;
  int32_t location;  // Of the pending collective, in Program::locations.
};

// What the JAX code asks of one call: a command and its arguments.
struct Request {
  Command command;
  Trial trial;          // For kStart.
  int32_t absent_rank;  // For kAbandon: one that will never come, and what it is doing instead.
  Status absent;
};

struct Call {
  Request request = {};
  std::vector<Bytes> buffers;  // As in Program::buffers, with all their lanes.
  Bytes workspace = {}, inbox = {}, outbox = {};
  std::vector<int32_t> rank_answers;
  std::vector<int64_t> lane_shape;
  std::vector<int64_t> lane_strides;  // For each input, for each dimension of `lane_shape`.
  int64_t device = 0;
  int64_t run = 0;  // See Interruption::IsDue.
  // False on a mesh, where a device that raised would leave the others waiting for it.
  bool faults_raise = true;
  int64_t owner = 0;              // Whose fault it is, if one is recorded instead.
  int64_t max_jumps = INT64_MAX;  // A limit on backward jumps between collectives.
  ThreadPool pool = {};
};

int64_t WorkspaceBytes(const Program& program);

// All state is in `call.workspace`. Throws Malformed if the buffers do not suit the program.
Status Execute(const Program& program, const Call& call);

}  // namespace jax_nki
