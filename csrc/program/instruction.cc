#include "program/instruction.h"

#include <map>

namespace jax_nki {
namespace {

std::map<std::string_view, Prepare>& Registry() {
  static auto& registry = *new std::map<std::string_view, Prepare>;
  return registry;
}

}  // namespace

bool RegisterInstruction(std::string_view name, Prepare prepare) {
  return Registry().emplace(name, prepare).second;
}

Prepare InstructionNamed(std::string_view name) {
  const auto found = Registry().find(name);
  Require(found != Registry().end(), "there is no instruction '", name,
          "'; if jax_nki's source has changed, rebuild it");
  return found->second;
}

}  // namespace jax_nki
