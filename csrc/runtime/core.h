// A NeuronCore, as an instruction sees it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "memory/memref.h"
#include "memory/view.h"
#include "runtime/races.h"
#include "support/scratch.h"

namespace jax_nki {

inline constexpr int kPartitions = 128;

// Each partition's generators, on the vector engine and on gpsimd.
struct RandomState {
  static constexpr int kWords = 24;

  struct Generators {
    int64_t is_seeded;
    uint32_t words[kPartitions][kWords];
  } engines[2];
};

// What a core keeps between instructions, beside tensors and registers. It lives in the workspace
// buffer, and is zero when a call begins.
struct CoreState {
  int64_t pc;  // The next instruction.
  float scalar_accumulators[kPartitions];
  float vector_accumulators[kPartitions];
  int64_t index;  // Which of the device's cores this is.
  RandomState random;

  // The generators are not reset, so the lanes of a vmap draw different numbers, as on the chip.
  void BeginLane(int64_t core) {
    pc = 0;
    index = core;
    std::fill_n(scalar_accumulators, kPartitions, 0.0f);
    std::fill_n(vector_accumulators, kPartitions, 0.0f);
  }
};

// An extra run whose only purpose is to show whether the outputs depend on uninitialised memory.
struct Trial {
  int32_t fill;     // Which values that memory holds: 1 or 2. It is 0 in a real run.
  int32_t sources;  // How many of the allocating lines get those values.
};

// What the cores of one device share during a call.
struct Device {
  std::vector<std::byte*> buffers;  // By Tensor::buffer, for the current lane.
  int64_t* registers = nullptr;
  std::vector<int32_t> rank_answers;  // What each rank query returns here.
  bool has_received_poison = false;
  int64_t skipped_hbm_bytes = 0;
  Trial trial = {};
  Races races;
};

enum class OutOfBounds { kFault, kSkip };

class Core {
 public:
  Core(Device& shared, CoreState& own) : device(shared), state(own) {}

  // Returns the memory that a view names now. This is where run-time addresses are checked.
  MemRef Resolve(const View& view, OutOfBounds mode = OutOfBounds::kFault);

  // The same, for an operand that is read while `dst` is written.
  MemRef Source(const View& view, const MemRef& dst, OutOfBounds mode = OutOfBounds::kFault) {
    return Unaliased(Resolve(view, mode), dst, scratch);
  }

  std::byte* Address(const Tensor& tensor) const {
    return device.buffers[tensor.buffer] + tensor.offset;
  }

  int64_t Get(Register reg) const { return device.registers[reg.id]; }
  int64_t Get(const Scalar& scalar) const {
    const Register* reg = std::get_if<Register>(&scalar);
    return reg ? Get(*reg) : std::get<int64_t>(scalar);
  }

  // Wraps `value` to the register's dtype.
  void Set(Register reg, int64_t value);

  Device& device;
  CoreState& state;
  Scratch scratch;

 private:
  const int64_t* Indices(const IndexSource& source, int64_t n);
  MemRef ResolveColumns(const View& view);
};

}  // namespace jax_nki
