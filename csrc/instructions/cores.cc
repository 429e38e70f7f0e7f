// Instructions between the two cores of an LNC2 device.

#include "instructions/row_chunks.h"
#include "program/instruction.h"

namespace jax_nki {
namespace {

// Without `op`, what arrives is stored; with it, that is first combined with what was sent.
Rendezvous Exchange(const Arguments& args, const Operator<float>* op) {
  const View src = args.view("src"), dst = args.view("dst");
  RequireSameTile(src, dst);
  const auto accept = [=, sender = args["recv_from_rank"].integer()](Core& core,
                                                                     const MemRef& offered) {
    const MemRef to = core.Resolve(dst), own = core.Source(src, to);
    const MemRef& arrival = sender == core.state.index ? own : offered;
    if (arrival.size() != to.size() || arrival.dtype != src.dtype) {
      Throw<Fault>("core ", core.state.index, " expects ", to.size(), " elements of ",
                   src.dtype->name, ", but the other sends ", arrival.size(), " of ",
                   arrival.dtype->name, "; give both cores the same exchanges, in the same order");
    }
    if (op) return Combine(*op, to, own, arrival, core.scratch);
    Copy(to, arrival);
  };
  return {[=](Core& core) { return core.Resolve(src); }, accept};
}

NKI_INSTRUCTION(core_barrier) { return Rendezvous{}; }
NKI_INSTRUCTION(sendrecv) { return Exchange(args, nullptr); }
NKI_INSTRUCTION(sendrecv_compute) {
  return Exchange(args, &FloatOperator(args["reduce_op"].text()));
}

}  // namespace
}  // namespace jax_nki
