#include "program/program.h"

#include <algorithm>
#include <list>
#include <mutex>

#include "program/run_time_dims.h"
#include "support/simd.h"

namespace jax_nki {
namespace {

constexpr std::string_view kMagic = "JNKI";
constexpr int64_t kFormatVersion = 3;

// These are stated in `docs/faults.md`. The recorder's own limits are lower.
constexpr int64_t kMaxProgramBytes = int64_t{1} << 30;
constexpr int64_t kMaxInstructions = int64_t{1} << 24;  // On each core.
constexpr int64_t kMaxMemory = int64_t{1} << 40;        // A buffer's bytes, or a view's elements.
constexpr int kMaxNesting = 16;

constexpr size_t kCachedPrograms = 64;

enum Tag { kNone, kInteger, kFloat, kText, kRegister, kView, kList, kTagCount };

int64_t AtMost(int64_t limit, int64_t count, std::string_view things) {
  Require(count <= limit, "it has ", count, " ", things, ", but the limit is ", limit);
  return count;
}

class Decoder {
 public:
  explicit Decoder(Program& program) : program_(program), rest_(program.bytes) {}

  void Decode() {
    Require(Take(std::min(kMagic.size(), rest_.size())) == kMagic, "it is not a jax_nki program");
    const int64_t version = Integer();
    Require(version == kFormatVersion, "it has format ", version, ", but this library reads ",
            kFormatVersion, "; rebuild jax_nki, and lower the function again");
    program_.digest = Integer();
    const std::vector<int64_t> lengths = Table([&] { return Extent(); });
    for (int64_t length : lengths) strings_.push_back(Take(length));

    program_.name = Text();
    program_.has_independent_lanes = Flag();
    program_.shared_bytes = Memory();
    program_.private_bytes = Memory();
    Require(program_.shared_bytes % 64 == 0, "the private arena is misaligned");
    program_.buffers = Table([&] { return XlaBuffer{Memory(), &Type(), Flag()}; });
    program_.input_count = InRange(0, program_.buffers.size());
    for (size_t i = program_.input_count; i < program_.buffers.size(); ++i) {
      Require(program_.buffers[i].is_result, "an output is not a result");
    }
    program_.tensors = Table([&] { return NextTensor(); });
    program_.locations = Table([&] { return Location{Text(), Integer()}; });
    registers_ = Table([&] { return NextRegisterType(); });
    program_.register_count = registers_.size();
    layouts_ = Table([&] { return NextLayout(); });
    opcodes_ = Table([&] { return NextOpcode(); });
    program_.cores = Table([&] { return NextCore(); });
    Require(!program_.cores.empty() && program_.cores.size() <= kMaxCores, "it has ",
            program_.cores.size(), " cores");
    Require(rest_.empty(), "it has ", rest_.size(), " bytes after its end");
  }

 private:
  struct Opcode {
    std::string_view name;
    Prepare prepare;
    std::vector<std::string_view> parameters;
  };

  std::string_view Take(size_t n) {
    Require(n <= rest_.size(), "it ends early");
    const std::string_view taken = rest_.substr(0, n);
    rest_.remove_prefix(n);
    return taken;
  }

  int64_t Integer() {
    uint64_t zigzag = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const uint64_t byte = static_cast<uint8_t>(Take(1)[0]);
      zigzag |= (byte & 0x7f) << shift;
      if (byte < 0x80) return static_cast<int64_t>((zigzag >> 1) ^ -(zigzag & 1));
    }
    Throw<Malformed>("an integer is too long");
  }

  int64_t InRange(int64_t lowest, int64_t highest) {
    const int64_t value = Integer();
    Require(lowest <= value && value <= highest, value, " is not from ", lowest, " to ", highest);
    return value;
  }

  int64_t Extent() { return InRange(0, kMaxExtent); }
  int64_t Memory() { return AtMost(kMaxMemory, Extent(), "bytes in one buffer"); }
  int64_t Offset() { return InRange(-kMaxExtent, kMaxExtent); }
  int64_t Count() { return InRange(0, rest_.size()); }  // Every entry takes a byte at least.
  bool Flag() { return InRange(0, 1); }

  template <class T>
  const T& EntryOf(const std::vector<T>& table) {
    return table[InRange(0, static_cast<int64_t>(table.size()) - 1)];
  }

  template <class Next>
  auto Table(Next next) -> std::vector<decltype(next())> {
    std::vector<decltype(next())> table;
    for (int64_t n = Count(); n > 0; --n) table.push_back(next());
    return table;
  }

  std::string_view Text() { return EntryOf(strings_); }
  const DType& Type() { return DTypeNamed(Text()); }

  Tensor NextTensor() {
    Tensor tensor = {};
    tensor.buffer = InRange(0, kFirstBuffer + program_.buffers.size() - 1);
    const XlaBuffer* buffer =
        tensor.buffer >= kFirstBuffer ? &program_.buffers[tensor.buffer - kFirstBuffer] : nullptr;
    const int64_t room = buffer                          ? buffer->lane_bytes
                         : tensor.buffer == kSharedArena ? program_.shared_bytes
                                                         : program_.private_bytes;
    tensor.offset = InRange(0, room);
    tensor.nbytes = InRange(0, room - tensor.offset);
    tensor.coverage = InRange(-1, kMaxExtent);
    const std::string_view space = Text();
    tensor.space = space == "sbuf" ? Space::kSbuf : space == "psum" ? Space::kPsum : Space::kHbm;
    tensor.writable = buffer == nullptr || buffer->is_result;
    Require(tensor.offset % 8 == 0, "a tensor is misaligned");
    if (tensor.coverage >= 0) {
      const int64_t end = tensor.coverage + kCoverageHeaderBytes + tensor.nbytes / 2;
      Require(tensor.coverage % 8 == 0 && !buffer && end <= room,
              "a PSUM tensor's coverage record lies outside its arena");
    }
    return tensor;
  }

  const DType* NextRegisterType() {
    const DType& dtype = Type();
    Require(dtype.is_integer(), "a register is ", dtype.name);
    return &dtype;
  }

  std::shared_ptr<const Layout> NextLayout() {
    auto layout = std::make_shared<Layout>(Table([&] { return Dim{Extent(), Offset()}; }));
    const int64_t size = AtMost(kMaxMemory, layout->whole.size(), "elements in one view");
    program_.largest_view = std::max(program_.largest_view, size);
    return layout;
  }

  Opcode NextOpcode() {
    const std::string_view name = Text();
    Require(Registry().count(name), "there is no instruction '", name,
            "'; if jax_nki's source has changed, rebuild it");
    return {name, Registry().at(name), Table([&] { return Text(); })};
  }

  std::vector<Op> NextCore() {
    Arguments args = {{}, std::nullopt, AtMost(kMaxInstructions, Extent(), "instructions")};
    std::vector<Op> ops;
    while (static_cast<int64_t>(ops.size()) < args.code_size) {
      const Opcode& opcode = EntryOf(opcodes_);
      const Location& location = EntryOf(program_.locations);
      try {
        const Value result = NextValue("the result", 0);
        args.returned = result.is_none() ? std::nullopt : std::optional(result.reg());
        args.position = ops.size();
        args.values.clear();
        for (std::string_view name : opcode.parameters) args.values.push_back(NextValue(name, 0));
        const bool is_static = args.find("run_time_dims") == nullptr;
        ops.push_back({is_static ? opcode.prepare(args) : WithRunTimeDims(opcode.prepare, args),
                       opcode.name, &location});
      } catch (const std::runtime_error& error) {
        Throw<Malformed>(opcode.name, " at ", location, ": ", error.what());
      }
    }
    return ops;
  }

  Value NextValue(std::string_view name, int depth) {
    Require(depth < kMaxNesting, name, " is nested too deeply");
    switch (InRange(0, kTagCount - 1)) {
      case kInteger:
        return {name, Integer()};
      case kFloat:
        return {name, BitCast<double>(Integer())};
      case kText:
        return {name, Text()};
      case kRegister: {
        const int64_t id = InRange(0, program_.register_count - 1);
        return {name, Register{id, registers_[id]}};
      }
      case kView:
        return {name, NextView(name, depth)};
      case kList:
        return {name, Table([&] { return NextValue(name, depth + 1); })};
      default:
        return {name, std::monostate()};
    }
  }

  View NextView(std::string_view name, int depth) {
    View view = {&EntryOf(program_.tensors), &Type(), Offset(), EntryOf(layouts_), nullptr, name};
    if (Flag()) {
      auto addressing = std::make_shared<Addressing>();
      addressing->tensor = Text();
      if (Flag()) addressing->index = NextIndex(depth);
      addressing->guards =
          Table([&] { return Guard{NextSource(depth), Extent(), Extent(), Extent()}; });
      view.addressing = std::move(addressing);
    }
    if (!view.addressing || !view.addressing->index) {
      const Pattern& pattern = view.layout->whole;
      Require(view.offset + pattern.low() >= 0 && view.offset + pattern.high() < view.tensor_size(),
              name, " lies outside its tensor");
    }
    return view;
  }

  Index NextIndex(int depth) {
    const IndexSource source = NextSource(depth);
    const int64_t stride = Offset(), kind = InRange(-kMaxExtent, 1);
    return {source, stride, kind > 0, std::max<int64_t>(-kind, 0)};
  }

  IndexSource NextSource(int depth) {
    const Value source = NextValue("an index", depth + 1);
    return source.is_view() ? IndexSource(source.view()) : IndexSource(source.reg());
  }

  Program& program_;
  std::string_view rest_;
  std::vector<std::string_view> strings_;
  std::vector<const DType*> registers_;
  std::vector<std::shared_ptr<const Layout>> layouts_;
  std::vector<Opcode> opcodes_;
};

}  // namespace

Program::Program(std::string_view encoded) : bytes(encoded) { Decoder(*this).Decode(); }

std::shared_ptr<const Program> LoadProgram(std::string_view encoded) {
  AtMost(kMaxProgramBytes, encoded.size(), "bytes");
  // Never destroyed, since XLA's threads may outlive static destructors.
  static auto& mutex = *new std::mutex;
  static auto& recent = *new std::list<std::shared_ptr<const Program>>;
  const std::lock_guard lock(mutex);
  const auto found = std::find_if(recent.begin(), recent.end(),
                                  [&](const auto& program) { return program->bytes == encoded; });
  if (found != recent.end()) {
    recent.splice(recent.begin(), recent, found);
  } else {
    recent.push_front(std::make_shared<Program>(encoded));
    if (recent.size() > kCachedPrograms) recent.pop_back();
  }
  return recent.front();
}

}  // namespace jax_nki
