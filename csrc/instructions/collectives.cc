// Every collective is encoded as the first of these, and every rank query as the second.

#include "program/instruction.h"
#include "runtime/collective.h"

namespace jax_nki {
namespace {

NKI_INSTRUCTION(collective) { return std::make_shared<const Collective>(args); }

NKI_INSTRUCTION(rank_query) {
  const size_t query = args["query"].integer();
  return [=, result = args.result()](Core& core) {
    Require(query < core.device.rank_answers.size(), "a rank query has no answer");
    core.Set(result, core.device.rank_answers[query]);
  };
}

}  // namespace
}  // namespace jax_nki
