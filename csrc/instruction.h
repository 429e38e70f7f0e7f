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
#include <memory>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "arguments.h"
#include "core.h"
#include "errors.h"

namespace jax_nki {

class Collective;

using Step = std::function<void(Core&)>;

// An instruction at which the cores wait for each other. Once all have arrived, each offers some
// memory, and then each accepts a copy of what the other offered. Either function may be empty.
struct Rendezvous {
  std::function<Region(Core&)> offer;
  std::function<void(Core&, const Region&)> accept;
  bool orders_memory = true;  // False if it is only a check, which the chip does not run.
};

// The instructions that follow it are strands, of which none touches what another writes.
struct Fork {
  std::vector<int64_t> bounds;  // Where each starts, and then where the last ends.
};

using Action = std::variant<Step, Fork, Rendezvous, std::shared_ptr<const Collective>>;
using Prepare = Action (*)(const Arguments&);

bool RegisterInstruction(std::string_view name, Prepare prepare);
Prepare InstructionNamed(std::string_view name);

#define NKI_INSTRUCTION(name)                                                          \
  Action Prepare_##name(const Arguments& args);                                        \
  [[maybe_unused]] const bool has_##name = RegisterInstruction(#name, Prepare_##name); \
  Action Prepare_##name([[maybe_unused]] const Arguments& args)

}  // namespace jax_nki
