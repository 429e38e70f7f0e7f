// A decoded program. The format is described in `jax_nki/backends/cpu/wire.py`.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "memory/view.h"
#include "program/instruction.h"

namespace jax_nki {

inline constexpr int kMaxCores = 2;

struct Location {
  std::string_view file;
  int64_t line;

  friend void Append(std::string& text, const Location& at) {
    text += Concat(at.file, ":", at.line);
  }
};

struct Op {
  Action action;
  std::string_view name;
  const Location* location;
};

// One of the kernel's own arrays, which XLA holds.
struct XlaBuffer {
  int64_t lane_bytes;
  const DType* dtype;
  bool is_result;  // It is a result of the call, and so may be written.
};

// Its parts point into one another, and into `bytes`.
struct Program {
  // Throws Malformed unless every instruction is safe to run.
  explicit Program(std::string_view encoded);
  Program(const Program&) = delete;

  const std::string bytes;
  int64_t digest = 0;
  std::string_view name;
  int64_t shared_bytes = 0, private_bytes = 0;  // The arenas.
  bool has_independent_lanes = false;
  int64_t register_count = 0;
  int64_t input_count = 0;
  int64_t largest_view = 0;        // In elements.
  std::vector<XlaBuffer> buffers;  // The inputs, then the outputs that are not inputs.
  std::vector<Tensor> tensors;
  std::vector<Location> locations;
  std::vector<std::vector<Op>> cores;
};

// Decodes a program, unless it is among those used lately.
std::shared_ptr<const Program> LoadProgram(std::string_view encoded);

}  // namespace jax_nki
