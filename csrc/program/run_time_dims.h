// Instructions whose operands have strides or counts that are read at run time.
#pragma once

#include "program/instruction.h"

namespace jax_nki {

// Makes `view` static, and checks it. Returns false, leaving it as it was, if it is empty. Each of
// `entries` is [dimension, whether it is the stride, register].
bool Substitute(Core& core, const Value::List& entries, View& view);

// An instruction checks its operands' shapes and plans around them when it is prepared. So this
// handler fills in the registers' values, and prepares it afresh each time that it is reached.
//
// `args["run_time_dims"]` has the entries for each operand, in order.
Handler WithRunTimeDims(Prepare prepare, const Arguments& args);

}  // namespace jax_nki
