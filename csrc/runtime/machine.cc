#include "runtime/machine.h"

#include <algorithm>
#include <optional>
#include <string>

#include "runtime/interrupts.h"
#include "runtime/journal.h"
#include "runtime/tasks.h"

namespace jax_nki {
namespace {

// The head of the workspace. The registers follow it, and then the two arenas.
struct State {
  int64_t digest;
  int64_t call;
  int64_t lane;
  int64_t pending;
  int64_t sender;  // The core whose collective is pending.
  int64_t has_received_poison;
  int64_t collectives;  // How many this lane has been through.
  Trial trial;
  Interruption interruption;
  CoreState cores[kMaxCores];
};

int64_t ArenaOffset(const Program& program) {
  return (sizeof(State) + program.register_count * sizeof(int64_t) + 63) / 64 * 64;
}

int64_t CountLanes(const Program& program, const Call& call) {
  int64_t lanes = 1;
  for (int64_t size : call.lane_shape) {
    Require(1 <= size && size <= INT32_MAX / lanes, "the number of lanes is out of range");
    lanes *= size;
  }
  Require(call.lane_strides.size() == program.input_count * call.lane_shape.size(),
          "the lanes do not suit the inputs");
  for (int64_t stride : call.lane_strides) {
    Require(0 <= stride && stride <= lanes, "a lane's stride is out of range");
  }
  return lanes;
}

// Returns the position, within a buffer, of the tensor that this vmap lane uses.
int64_t Slot(const Program& program, const Call& call, int64_t buffer, int64_t lane) {
  if (buffer >= program.input_count) return lane;
  const int64_t rank = call.lane_shape.size();
  int64_t slot = 0;
  for (int64_t dim = rank - 1; dim >= 0; lane /= call.lane_shape[dim--]) {
    slot += lane % call.lane_shape[dim] * call.lane_strides[buffer * rank + dim];
  }
  return slot;
}

State& CheckedState(const Program& program, const Call& call, int64_t lanes) {
  Require(call.workspace.size >= WorkspaceBytes(program), "the workspace is too small");
  Require(call.buffers.size() == program.buffers.size(), "the number of buffers is wrong");
  for (size_t i = 0; i < call.buffers.size(); ++i) {
    const int64_t each = program.buffers[i].lane_bytes, size = call.buffers[i].size;
    Require(each == 0 || Slot(program, call, i, lanes - 1) < size / each, "buffer ", i, " has ",
            size, " bytes, too few for its lanes of ", each);
  }
  State& state = *reinterpret_cast<State*>(call.workspace.data);
  if (call.request.command == Command::kStart) {
    state = {};
    state.digest = program.digest;
    state.call = journal::call_count++;
    state.pending = kFinished;
    state.trial = call.request.trial;
    state.interruption.Reset();
  }
  const int64_t cores = program.cores.size();
  bool is_valid = state.digest == program.digest && 0 <= state.lane && state.lane < lanes &&
                  0 <= state.sender && state.sender < cores;
  for (int64_t i = 0; i < cores; ++i) {
    is_valid &= static_cast<uint64_t>(state.cores[i].pc) <= program.cores[i].size();
  }
  Require(is_valid, "the workspace does not hold this program's state");
  return state;
}

class Machine {
 public:
  Machine(const Program& program, const Call& call)
      : program_(program),
        call_(call),
        lanes_(CountLanes(program, call)),
        state_(CheckedState(program, call, lanes_)),
        tasks_(program, call.pool) {
    device_.registers = reinterpret_cast<int64_t*>(call.workspace.data + sizeof(State));
    device_.rank_answers = call.rank_answers;
    for (size_t i = 0; i < program.cores.size(); ++i) cores_.emplace_back(device_, state_.cores[i]);
    device_.trial = state_.trial;
    if (journal::is_recording && !is_trial()) {
      segment_ = Segment{state_.call, program.digest, call.device, 0, 0, {}};
    }
  }

  Status Run() {
    try {
      HandleCommand(call_.request.command);
    } catch (const std::bad_alloc&) {
      device_.races = {};
      Stop("it ran out of the host's memory; use smaller tensors, or copy them in pieces");
    } catch (const std::exception& error) {
      Stop(error.what());
    }
    // All ones are NaN in every float type.
    if (state_.pending == kStopped) std::fill_n(call_.outbox.data, call_.outbox.size, ~std::byte{});
    if (segment_) {
      segment_->skipped_hbm_bytes = device_.skipped_hbm_bytes;
      journal::RecordSegment(*segment_);
    }
    const Op* pending = state_.pending >= 0 ? Next(state_.sender) : nullptr;
    return {static_cast<int32_t>(state_.pending), static_cast<int32_t>(state_.lane),
            static_cast<int32_t>(pending ? pending->location - program_.locations.data() : -1)};
  }

 private:
  bool is_trial() const { return state_.trial.fill != 0; }

  void HandleCommand(Command command) {
    if (command == Command::kStart) {
      // A profile needs the lanes in order.
      if (lanes_ > 1 && program_.has_independent_lanes && !segment_) return RunLanesInParallel();
      BeginLane(0);
      return Advance();
    }
    if (state_.pending < 0) return;
    state_.has_received_poison |= command == Command::kReceivePoison;
    PointAtLane();
    const Collective& collective = CollectiveAt(state_.sender);
    if (command == Command::kWait) return Send(state_.sender);
    if (command == Command::kAbandon) Abandon(call_.request.absent_rank, call_.request.absent);
    Receive(collective);
  }

  // Each helper thread runs its lanes on a Machine of its own.
  void RunLanesInParallel() {
    Call calls[kMaxWorkers];
    Scratch workspaces[kMaxWorkers];
    std::unique_ptr<Machine> machines[kMaxWorkers];
    const Interruption interruption = state_.interruption;
    const auto failure = ParallelFor(call_.pool, lanes_, [&](const WorkItem& lane) {
      std::unique_ptr<Machine>& helper = machines[lane.worker];
      if (lane.worker > 0 && !helper) {
        Call& call = calls[lane.worker] = call_;
        call.workspace.data = workspaces[lane.worker].Take<std::byte>(call.workspace.size);
        helper = std::make_unique<Machine>(program_, call);
        helper->state_.interruption = interruption;
      }
      (helper ? *helper : *this).RunOnly(lane);
    });
    only_lane_ = nullptr;
    if (!failure) return;
    if (const auto& helper = machines[failure->worker]) {
      current_ = helper->current_;
      state_.lane = helper->state_.lane;
      state_.interruption = helper->state_.interruption;
    }
    std::rethrow_exception(failure->error);
  }

  void RunOnly(const WorkItem& lane) {
    only_lane_ = &lane;
    BeginLane(lane.number);
    CheckForStop();
    Advance();
  }

  [[noreturn]] void Abandon(int64_t rank, const Status& status) const {
    std::string doing = "has finished";
    if (static_cast<size_t>(status.location) < program_.locations.size()) {
      doing = Concat("waits at ", program_.locations[status.location]);
      if (status.lane != state_.lane) doing += Concat(" in lane ", status.lane);
    }
    Throw<Fault>(
        "ranks disagree on which collective comes next, which would hang a chip: this one "
        "waits here, in its collective number ",
        state_.collectives + 1, ", for rank ", rank, ", which ", doing,
        "; give the ranks of a group the same trip counts and "
        "branches around their collectives");
  }

  // Called at every backward jump, so that no loop runs for long without being able to stop.
  void CheckForStop() {
    constexpr int64_t kJumpsBetweenListens = 1 << 16;
    if (jumps_++ % kJumpsBetweenListens == 0) Interruption::Listen();
    if (state_.interruption.IsDue(call_.run)) Throw<Fault>("it was interrupted");
    if (only_lane_ && only_lane_->is_cancelled()) Throw<Fault>("an earlier lane has faulted");
    if (jumps_ > call_.max_jumps) Throw<Fault>("it has looped more than it may");
  }

  void BeginLane(int64_t lane) {
    state_.lane = lane;
    state_.collectives = 0;
    for (int i = 0; i < kMaxCores; ++i) state_.cores[i].BeginLane(i);
    std::fill_n(device_.registers, program_.register_count, 0);
    PointAtLane();
  }

  void PointAtLane() {
    device_.has_received_poison = state_.has_received_poison;
    std::byte* arenas = call_.workspace.data + ArenaOffset(program_);
    device_.buffers = {arenas, arenas + program_.shared_bytes};
    for (size_t i = 0; i < call_.buffers.size(); ++i) {
      const int64_t slot = Slot(program_, call_, i, state_.lane);
      device_.buffers.push_back(call_.buffers[i].data + slot * program_.buffers[i].lane_bytes);
    }
  }

  // Runs until a collective is pending, or every lane is done.
  void Advance() {
    while (true) {
      for (size_t i = 0; i < cores_.size(); ++i) RunUntilBlocked(i);
      const Op* blocking = BlockingOp();
      const Rendezvous* rendezvous =
          blocking ? std::get_if<Rendezvous>(&blocking->action) : nullptr;
      if (rendezvous == nullptr || rendezvous->orders_memory) {
        current_ = nullptr;  // A race's message already names both lines.
        device_.races.Synchronize();
      }
      if (rendezvous) {
        RunRendezvous();
      } else if (blocking) {
        return Send(0);
      } else if (state_.lane + 1 < lanes_ && !only_lane_) {
        CheckForStop();
        BeginLane(state_.lane + 1);
      } else {
        state_.pending = kFinished;
        return;
      }
    }
  }

  void RunUntilBlocked(int64_t i) {
    Core& core = cores_[i];
    int64_t& pc = core.state.pc;
    int64_t begin = pc;
    while ((current_ = Next(i))) {
      const Handler* handler = std::get_if<Handler>(&current_->action);
      if (handler == nullptr) {
        const ParallelRegion* parallel = std::get_if<ParallelRegion>(&current_->action);
        if (parallel == nullptr) break;
        tasks_.Run(*parallel, program_.cores[i], core, current_);
        continue;
      }
      const int64_t next_pc = ++pc;
      core.scratch.Release();
      (*handler)(core);
      if (pc != next_pc) {
        if (segment_) segment_->Add(i, begin, next_pc);
        begin = pc;
        if (pc < next_pc) CheckForStop();
      }
    }
    if (segment_) segment_->Add(i, begin, pc);
    core.scratch.Release();
  }

  // Null if the core has finished.
  const Op* Next(int64_t core) const {
    const size_t pc = state_.cores[core].pc;
    return pc < program_.cores[core].size() ? &program_.cores[core][pc] : nullptr;
  }

  void StepOver(int64_t core) {
    const int64_t pc = state_.cores[core].pc++;
    if (segment_) segment_->Add(core, pc, pc + 1);
  }

  // The instruction at which the cores are all blocked, or null if they have all finished.
  const Op* BlockingOp() {
    const Op *first = Next(0), *last = Next(cores_.size() - 1);
    current_ = first ? first : last;
    if (first == last || (first && last && first->name == last->name)) return first;
    const std::string other =
        first && last ? Concat("waits in ", last->name, " at ", *last->location) : "has finished";
    Throw<Fault>("core ", first ? 0 : 1, " waits here, but the other ", other,
                 ", which would hang a chip; give both cores the same barriers and collectives, "
                 "in the same order and in the same loops");
  }

  void RunRendezvous() {
    const int64_t n = cores_.size();
    std::optional<MemRef> offers[kMaxCores];
    for (int64_t i = 0; i < n; ++i) {
      const Rendezvous& own = std::get<Rendezvous>((current_ = Next(i))->action);
      if (own.offer) offers[i] = DenseCopy(own.offer(cores_[i]), cores_[i].scratch);
    }
    for (int64_t i = 0; i < n; ++i) {
      const Rendezvous& own = std::get<Rendezvous>((current_ = Next(i))->action);
      if (own.accept) own.accept(cores_[i], offers[n - 1 - i].value());
      StepOver(i);
    }
  }

  const Collective& CollectiveAt(int64_t core) {
    current_ = Next(core);
    Require(current_ && std::holds_alternative<Collective>(current_->action),
            "no collective is pending");
    return std::get<Collective>(current_->action);
  }

  void Send(int64_t core) {
    const Collective& collective = CollectiveAt(core);
    collective.send(cores_[core], call_.outbox);
    state_.sender = core;
    state_.pending = collective.exchange;
  }

  void Receive(const Collective& collective) {
    collective.receive(cores_[state_.sender], call_.inbox);
    if (segment_) segment_->sent_bytes += collective.sent_bytes;
    StepOver(state_.sender);
    for (size_t core = state_.sender + 1; core < cores_.size(); ++core) {
      if (collective.sharing == 0 || collective.sharing != CollectiveAt(core).sharing) {
        return Send(core);
      }
      StepOver(core);
    }
    ++state_.collectives;
    Advance();
  }

  void Report(std::string_view problem) {
    // After Ctrl-C, other faults are only its consequences, such as poison from a stopped rank.
    const bool is_interrupted = state_.interruption.IsDue(call_.run);
    std::string message = Concat("kernel '", program_.name, "'");
    if (current_) message += Concat(" at ", *current_->location);
    message += Concat(": ", is_interrupted ? "it was interrupted" : problem);
    if (lanes_ > 1) message += Concat(" (in lane ", state_.lane, " of vmap)");
    if (call_.faults_raise) throw Fault(message);
    // Python raises KeyboardInterrupt, so a later check_faults has nothing to add.
    if (is_interrupted) return journal::PrintFault(call_.device, message);
    journal::RecordFault(call_.owner, call_.device, message);
  }

  void Stop(std::string_view problem) {
    if (!is_trial()) Report(problem);
    state_.pending = kStopped;
    for (size_t i = 0; i < call_.buffers.size(); ++i) {
      const DType& dtype = *program_.buffers[i].dtype;
      const int64_t n = call_.buffers[i].size / dtype.itemsize;
      if (program_.buffers[i].is_result && n > 0) {
        Fill(MemRef::Dense(call_.buffers[i].data, dtype, n), dtype.uninitialized);
      }
    }
  }

  const Program& program_;
  const Call& call_;
  const int64_t lanes_;
  State& state_;
  TaskRunner tasks_;
  const WorkItem* only_lane_ = nullptr;  // Set while the lanes are shared among threads.
  Device device_;
  std::vector<Core> cores_;
  const Op* current_ = nullptr;  // The one to blame for a fault.
  std::optional<Segment> segment_;
  int64_t jumps_ = 0;
};

}  // namespace

int64_t WorkspaceBytes(const Program& program) {
  return ArenaOffset(program) + program.shared_bytes + program.private_bytes;
}

Status Execute(const Program& program, const Call& call) {
  const BusyThread busy;
  return Machine(program, call).Run();
}

}  // namespace jax_nki
