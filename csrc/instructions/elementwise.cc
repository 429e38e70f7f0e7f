// Instructions that make each element of a tile from the same element of others.

#include "instructions/stages.h"
#include "program/instruction.h"

namespace jax_nki {
namespace {

bool IsWordInSbuf(const View& view) {
  return view.dtype->is_integer() && view.dtype->itemsize == 4 &&
         view.tensor->space != Space::kPsum;
}

template <class T>
Handler TensorTensor(const Arguments& args, const Operator<T>* op, bool as_bits) {
  const View dst = args.view("dst"), first = args.view("data1"), second = args.view("data2");
  RequireSameTile(first, dst);
  RequireSameTile(second, dst);
  return [=](Core& core) {
    const MemRef to = core.Resolve(dst), a = core.Source(first, to), b = core.Source(second, to);
    Combine(*op, to, as_bits ? a.Bits() : a, as_bits ? b.Bits() : b, core.scratch);
  };
}

// The ALU is 32 bits wide, so what the first bitwise operator shifts out is lost to the second.
void KeepLowWord(int64_t* values, int64_t n) {
  for (int64_t i = 0; i < n; ++i) values[i] &= 0xffffffff;
}

template <class T, class Find>
Handler TensorScalar(const Arguments& args, Find find) {
  const View dst = args.view("dst"), data = args.view("data");
  RequireSameTile(data, dst);
  std::vector<Stage<T>> stages;
  for (int64_t n : {0, 1}) {
    const std::string_view op = args[Concat("op", n)].text();
    if (n == 1 && (op.empty() || op == "bypass")) break;
    stages.emplace_back(find(op), args[Concat("operand", n)], dst.rows(),
                        args[Concat("reverse", n)].flag());
  }
  constexpr bool kIsBitwise = std::is_integral_v<T>;
  void (*after_each)(T*, int64_t) = nullptr;
  if constexpr (kIsBitwise) after_each = data.dtype->itemsize <= 4 ? KeepLowWord : nullptr;
  return [=, rows = dst.rows()](Core& core) {
    const MemRef to = core.Resolve(dst), source = core.Source(data, to);
    const Chain<T> chain(stages, core);
    if constexpr (!kIsBitwise) {
      // Chunks keep values in cache between passes. A single pass in place does not need them.
      if (to.writable && to.floats() && source.floats() && chain.is_one_pass()) {
        chain.Apply({0, rows, to.size() / rows, 0, to.size()}, source.floats(), to.floats());
        return;
      }
    }
    const MemRef from = kIsBitwise ? source.Bits() : source;
    RowChunks(dst, core.scratch).Produce<T>(to, [&](const RowChunk& chunk, T* out, T* buffer) {
      chain.Apply(chunk, Read(from, chunk, buffer), out, after_each);
    });
  };
}

NKI_INSTRUCTION(tensor_copy) {
  const View dst = args.view("dst"), src = args.view("src");
  RequireSameTile(src, dst);
  return [=](Core& core) {
    const MemRef to = core.Resolve(dst);
    Copy(to, core.Source(src, to));
  };
}

NKI_INSTRUCTION(memset) {
  const View dst = args.view("dst");
  return [=, bits = args["value"].bits(*dst.dtype)](Core& core) { Fill(core.Resolve(dst), bits); };
}

NKI_INSTRUCTION(tensor_tensor) {
  const std::string_view name = args["op"].text();
  if (const auto* bitwise = BitwiseOperator(name)) return TensorTensor(args, bitwise, true);
  const bool is_exact = IsWordInSbuf(args.view("dst")) && IsWordInSbuf(args.view("data1")) &&
                        IsWordInSbuf(args.view("data2")) && args["engine"].text() != "vector";
  if (is_exact && IntegerOperator(name)) return TensorTensor(args, IntegerOperator(name), false);
  return TensorTensor(args, &FloatOperator(name), false);
}

NKI_INSTRUCTION(tensor_scalar) {
  if (BitwiseOperator(args["op0"].text())) return TensorScalar<int64_t>(args, BitwiseOperator);
  return TensorScalar<float>(args, [](std::string_view name) { return &FloatOperator(name); });
}

NKI_INSTRUCTION(reciprocal) {
  const View dst = args.view("dst"), data = args.view("data");
  RequireSameTile(data, dst);
  return [=, function = ActivationNamed("reciprocal")](Core& core) {
    const MemRef to = core.Resolve(dst), from = core.Source(data, to);
    RowChunks(dst, core.scratch)
        .Produce<float>(to, [&](const RowChunk& chunk, float* out, float* in) {
          function(Read(from, chunk, in), out, chunk.size);
        });
  };
}

}  // namespace
}  // namespace jax_nki
