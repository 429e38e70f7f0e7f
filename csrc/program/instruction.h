// How an instruction is defined. In any file of `instructions/`:
//
//   NKI_INSTRUCTION(reciprocal) {
//     const View dst = args.view("dst"), data = args.view("data");
//     RequireSameTile(data, dst);
//     return [=](Core& core) { ... };
//   }
//
// The body runs once, when the program is decoded. It checks the arguments, which have the names
// of the Python description, and returns what to do each time the instruction is reached. That may
// run on several devices at once, so it keeps its state in the Core.
#pragma once

#include <functional>
#include <map>
#include <string_view>
#include <variant>
#include <vector>

#include "program/arguments.h"
#include "runtime/core.h"
#include "support/errors.h"

namespace jax_nki {

using Handler = std::function<void(Core&)>;

// An instruction at which the cores wait for each other. Once all have arrived, each offers some
// memory, and then each accepts a copy of what the other offered. Either function may be empty.
struct Rendezvous {
  std::function<MemRef(Core&)> offer;
  std::function<void(Core&, const MemRef&)> accept;
  bool orders_memory = true;  // False if it is only a check, which the chip does not run.
};

// A device's side of a collective: packing its outbox, and then unpacking its inbox. XLA moves the
// bytes, so who sends to whom is known only to `jax_nki/backends/cpu/exchanges.py`.
struct Collective {
  int64_t exchange;    // Which movement of bytes it waits for.
  int64_t sharing;     // If not 0, cores that meet with the same value do it once between them.
  int64_t sent_bytes;  // For the profile.
  std::function<void(Core&, Bytes)> send, receive;
};

// Marks the instructions that follow as independent tasks: none touches what another writes.
struct ParallelRegion {
  std::vector<int64_t> bounds;  // Where each starts, and then where the last ends.
};

using Action = std::variant<Handler, ParallelRegion, Rendezvous, Collective>;
using Prepare = Action (*)(const Arguments&);

inline std::map<std::string_view, Prepare>& Registry() {
  static auto& registry = *new std::map<std::string_view, Prepare>;
  return registry;
}

#define NKI_INSTRUCTION(name)                                                                \
  Action Prepare_##name(const Arguments& args);                                              \
  [[maybe_unused]] const bool has_##name = Registry().emplace(#name, Prepare_##name).second; \
  Action Prepare_##name([[maybe_unused]] const Arguments& args)

}  // namespace jax_nki
