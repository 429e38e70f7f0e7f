#include "rehearsal.h"

#include <list>
#include <vector>

#include "errors.h"
#include "machine.h"

namespace jax_nki {

void Rehearse(const Program& program, int64_t budget) {
  constexpr int64_t kMaxJumps = 64, kMaxCollectives = 8, kRankQueries = 8;
  const auto afford = [&](int64_t size) {
    if (size > budget) Throw<Fault>(size, " is over the budget of ", budget);
    return size;
  };
  std::list<std::vector<std::byte>> memory;
  const auto allocate = [&](int64_t size) {
    return Bytes{memory.emplace_back(afford(size)).data(), size};
  };
  afford(program.largest_view);

  Call call;
  for (const Buffer& buffer : program.buffers) call.buffers.push_back(allocate(buffer.lane_bytes));
  call.workspace = allocate(WorkspaceBytes(program));
  call.inbox = allocate(budget / 16);
  call.outbox = allocate(budget / 16);
  call.rank_answers.resize(kRankQueries);
  call.max_jumps = kMaxJumps;
  for (int64_t i = 0; i < kMaxCollectives && Execute(program, call).pending >= 0; ++i) {
    call.order.command = Command::kReceive;
  }
}

}  // namespace jax_nki
