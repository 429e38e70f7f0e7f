// Instructions whose operands have strides or counts that are read at run time.
#pragma once

#include "program/instruction.h"

namespace jax_nki {

// An instruction checks its operands' shapes and plans around them when it is prepared. So this
// handler fills in the registers' values, and prepares it afresh each time that it is reached.
//
// `args["run_time_dims"]` has a list for each operand, in order, of [dimension, whether it is the
// stride, register].
Handler WithRunTimeDims(Prepare prepare, const Arguments& args);

}  // namespace jax_nki
