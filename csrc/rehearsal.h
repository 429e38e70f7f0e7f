// Runs a program without XLA, which is how the decoder and the instructions are fuzzed.
#pragma once

#include <cstdint>

#include "program.h"

namespace jax_nki {

// Runs `program` on buffers of its own, each exactly as large as the program says. Collectives
// receive zeros. Throws Fault if a buffer, an operand or a loop is larger than `budget` allows.
void Rehearse(const Program& program, int64_t budget);

}  // namespace jax_nki
