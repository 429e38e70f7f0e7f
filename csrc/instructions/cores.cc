// Instructions between the two cores of an LNC2 device.

#include "instruction.h"

namespace jax_nki {
namespace {

NKI_INSTRUCTION(core_barrier) { return Rendezvous{}; }

}  // namespace
}  // namespace jax_nki
