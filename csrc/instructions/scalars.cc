// Instructions on registers and NkiScalars.

#include "numerics/operators.h"
#include "program/instruction.h"

namespace jax_nki {
namespace {

// A float goes to and from a register as its bits.
MemRef AsInteger(const MemRef& memref) {
  return memref.dtype->is_integer() ? memref : memref.Bits();
}

Handler Move(Register dst, Scalar src) {
  return [=](Core& core) { core.Set(dst, core.Get(src)); };
}

Handler Load(Register dst, const View& src) {
  Require(src.size() == 1, src.name, " is not one element");
  return [=](Core& core) {
    int64_t value;
    core.Set(dst, *Read(AsInteger(core.Resolve(src)), 0, 1, &value));
  };
}

Handler Store(const View& dst, Register src) {
  Require(dst.size() == 1, dst.name, " is not one element");
  return [=](Core& core) {
    const int64_t value = core.Get(src);
    Write(AsInteger(core.Resolve(dst)), 0, 1, &value);
  };
}

int64_t Divide(int64_t a, int64_t b, bool remainder) {
  if (b == 0) Throw<Fault>("it divides ", a, " by 0; keep the divisor away from zero");
  if (b == -1) return remainder ? 0 : -static_cast<uint64_t>(a);
  return remainder ? a % b : a / b;
}

NKI_INSTRUCTION(register_alloc) {
  return Move(args.result(), args["x"].is_none() ? Scalar(int64_t{0}) : args["x"].scalar());
}

NKI_INSTRUCTION(register_move) { return Move(args["dst"].reg(), args["src"].scalar()); }
NKI_INSTRUCTION(register_load) { return Load(args["dst"].reg(), args.view("src")); }
NKI_INSTRUCTION(register_store) { return Store(args.view("dst"), args["src"].reg()); }
NKI_INSTRUCTION(scalar_load) { return Load(args.result(), args.view("src")); }
NKI_INSTRUCTION(scalar_store) { return Store(args.view("dst"), args["value"].reg()); }

NKI_INSTRUCTION(scalar_alu) {
  const Register result = args.result();
  const Scalar first = args["data1"].scalar(), second = args["data2"].scalar();
  const std::string_view name = args["op"].text();
  if (name == "divide" || name == "fmod") {
    return [=, remainder = name == "fmod"](Core& core) {
      core.Set(result, Divide(core.Get(first), core.Get(second), remainder));
    };
  }
  const Operator<int64_t>* op = IntegerOperator(name);
  Require(op != nullptr, "there is no scalar operator '", name, "'");
  return [=](Core& core) {
    int64_t a = core.Get(first), b = core.Get(second);
    op->pairwise(&a, &b, &a, 1);
    core.Set(result, a);
  };
}

}  // namespace
}  // namespace jax_nki
