// Instructions that can also reduce their result into an engine's accumulators.

#include <limits>

#include "instructions/stages.h"
#include "numerics/approximation.h"
#include "program/instruction.h"
#include "support/simd.h"

namespace jax_nki {
namespace {

using Accumulators = float (CoreState::*)[kPartitions];
constexpr Accumulators kScalarEngine = &CoreState::scalar_accumulators;
constexpr Accumulators kVectorEngine = &CoreState::vector_accumulators;

float Identity(std::string_view op) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  if (op == "minimum" || op == "abs_min") return kInfinity;
  return op == "maximum" ? -kInfinity : op == "multiply" ? 1.0f : 0.0f;
}

// What one instruction does to its engine's accumulators.
class Accumulation {
 public:
  Accumulation(Accumulators engine, int64_t rows, std::string_view op, std::string_view command,
               const Value& result, const Value& initial = {}, bool negate = false)
      : engine_(engine),
        rows_(rows),
        op_(&FloatOperator(op)),
        starts_(command != "idle" && command != "reduce"),
        reduces_(command != "idle" && command != "reset"),
        negate_(negate),
        initial_(command == "load_reduce" ? initial : Value{}, rows, Identity(op)),
        result_(result.optional_view()) {
    Require(op_->reduce != nullptr, op, " does not reduce");
    Require(rows <= kPartitions || !(starts_ || reduces_ || result_), "it reduces over more than ",
            kPartitions, " partitions");
    if (result_) RequireTile(*result_, rows, 1);
  }

  // From the arguments that most of these instructions share.
  Accumulation(Accumulators engine, const Arguments& args, std::string_view default_op)
      : Accumulation(engine, args.view("dst").rows(),
                     args["reduce_op"].is_none() ? default_op : args["reduce_op"].text(),
                     args["reduce_cmd"].text(), args["reduce_res"]) {}

  float* Begin(Core& core) const {
    float* totals = core.state.*engine_;
    if (starts_) std::copy_n(initial_.Load(core), rows_, totals);
    return totals;
  }

  void Add(float* totals, const RowChunk& chunk, const float* values) const {
    if (!reduces_) return;
    float parts[kPartitions];
    op_->reduce(values, parts, chunk.rows, chunk.columns);
    op_->pairwise(totals + chunk.row, parts, totals + chunk.row, chunk.rows);
  }

  void End(Core& core, const float* totals) const {
    if (!result_) return;
    float values[kPartitions];
    for (int64_t i = 0; i < rows_; ++i) values[i] = negate_ ? -totals[i] : totals[i];
    Write(core.Resolve(*result_), 0, rows_, values);
  }

 private:
  Accumulators engine_;
  int64_t rows_;
  const Operator<float>* op_;
  bool starts_, reduces_, negate_;
  PerRow<float> initial_;
  std::optional<View> result_;
};

// Runs an elementwise function and its reduction in one pass. `begin(core, dst, chunks)` loads any
// other operands, and returns the function as `compute(chunk, in, out)`. `out` may be `in`.
template <class Begin>
Handler Fused(const View& dst, const View& data, const Accumulation& accumulation, Begin begin) {
  RequireSameTile(data, dst);
  return [=](Core& core) {
    const MemRef to = core.Resolve(dst), from = core.Source(data, to);
    RowChunks chunks(dst, core.scratch);
    const auto compute = begin(core, to, chunks);
    float* totals = accumulation.Begin(core);
    chunks.Produce<float>(to, [&](const RowChunk& chunk, float* out, float* buffer) {
      compute(chunk, Read(from, chunk, buffer), out);
      accumulation.Add(totals, chunk, out);
    });
    accumulation.End(core, totals);
  };
}

// An instruction has `bands` only under `simulate(chip_accuracy=True)`.
std::vector<Band> BandsOf(const Arguments& args) {
  std::vector<Band> bands;
  if (const Value* listed = args.find("bands")) {
    for (const Value& band : listed->list()) {
      const Value::List& fields = band.list(3);
      bands.push_back({fields[0].number(), fields[1].number(), fields[2].number()});
    }
  }
  return bands;
}

// Applies up to two binary operators to `data`, and then the activation named `function`.
Handler Pipeline(const Arguments& args, const View& data, const std::vector<Stage<float>>& stages,
                 std::string_view function, const Accumulation& accumulation,
                 const Value& slope = {}) {
  const View dst = args.view("dst");
  const bool is_done = function == "prelu" || (function == "copy" && !stages.empty());
  const Approximation activate(function, BandsOf(args));
  const PerRow<float> slope_operand(slope, dst.rows());
  const bool has_slope = function == "prelu";
  return Fused(dst, data, accumulation, [=](Core& core, const MemRef&, RowChunks&) {
    const Chain<float> chain(stages, core);
    const float* slopes = has_slope ? slope_operand.Load(core) : nullptr;
    return [chain, &activate, is_done, slopes](const RowChunk& chunk, const float* in, float* out) {
      in = chain.Apply(chunk, in, out);
      for (int64_t row = 0; slopes && row < chunk.rows; ++row) {
        const auto leak = [by = slopes[chunk.row + row]](float x) { return x < 0 ? x * by : x; };
        Map(chunk.columns, leak, out + row * chunk.columns, in + row * chunk.columns);
      }
      if (!is_done) activate(in, out, chunk.size);
    };
  });
}

Handler Activate(const Arguments& args, std::string_view command) {
  const View dst = args.view("dst");
  std::vector<Stage<float>> stages;
  if (!PerRow<float>(args["scale"], dst.rows(), 1).is_constant(1)) {
    stages.emplace_back("multiply", args["scale"], dst.rows());
  }
  if (!args["bias"].is_none()) stages.emplace_back("add", args["bias"], dst.rows());
  const std::string_view op = args["reduce_op"].is_none() ? "add" : args["reduce_op"].text();
  return Pipeline(args, args.view("data"), stages, args["op"].text(),
                  {kScalarEngine, dst.rows(), op, command, args["reduce_res"]});
}

NKI_INSTRUCTION(activation) { return Activate(args, args["reduce_cmd"].text()); }
NKI_INSTRUCTION(activation_reduce) { return Activate(args, "reset_reduce"); }

NKI_INSTRUCTION(activate2) {
  const View dst = args.view("dst");
  std::vector<Stage<float>> stages;
  for (int64_t n : {0, 1}) {
    const std::string_view op = args[Concat("op", n)].text();
    if (op == "bypass") continue;
    stages.emplace_back(op, args[Concat("imm", n)], dst.rows(), args[Concat("reverse", n)].flag());
  }
  return Pipeline(args, args.view("data"), stages, args["op"].text(), {kScalarEngine, args, "add"},
                  args["relu_param"]);
}

NKI_INSTRUCTION(exponential) {
  const View dst = args.view("dst");
  return Pipeline(args, args.view("src"), {{"subtract", args["max_value"], dst.rows()}}, "exp",
                  {kVectorEngine, dst.rows(), "add", args["reduce_cmd"].text(), args["reduce_res"],
                   args["reduce_init"]});
}

NKI_INSTRUCTION(tensor_scalar_reduce) {
  const View dst = args.view("dst");
  const Stage<float> stage(args["op0"].text(), args["operand0"], dst.rows(),
                           args["reverse0"].flag());
  return Pipeline(args, args.view("data"), {stage}, "copy",
                  {kVectorEngine, dst.rows(), args["reduce_op"].text(), args["reduce_cmd"].text(),
                   args["reduce_res"], args["reduce_init"], args["reduce_res_negate"].flag()});
}

NKI_INSTRUCTION(scalar_tensor_tensor) {
  const View dst = args.view("dst"), other = args.view("operand1");
  RequireSameTile(other, dst);
  const Stage<float> first(args["op0"].text(), args["operand0"], dst.rows(),
                           args["reverse0"].flag());
  const auto second = FloatOperator(args["op1"].text()).pairwise;
  const bool reverse = args["reverse1"].flag();
  const auto begin = [=](Core& core, const MemRef& to, RowChunks& chunks) {
    const MemRef with = core.Source(other, to);
    const float* operand = first.operand.Load(core);
    float *partial = chunks.Buffer<float>(), *buffer = chunks.Buffer<float>();
    return [=, &first](const RowChunk& chunk, const float* in, float* out) {
      ApplyByRow(*first.op, first.reverse, chunk, in, operand, partial);
      const float* tile = Read(with, chunk, buffer);
      second(reverse ? tile : partial, reverse ? partial : tile, out, chunk.size);
    };
  };
  return Fused(dst, args.view("data"), {kVectorEngine, args, "add"}, begin);
}

NKI_INSTRUCTION(tensor_scalar_cumulative) {
  const View dst = args.view("dst"), src = args.view("src");
  RequireSameTile(src, dst);
  const int64_t rows = dst.rows(), columns = dst.columns();
  Require(rows <= kPartitions, "it scans more than ", kPartitions, " partitions");
  const Stage<float> first(args["op0"].text(), args["imm0"], rows);
  const auto second = FloatOperator(args["op1"].text()).pairwise;
  const Accumulation accumulation(kVectorEngine, rows, args["op1"].text(),
                                  args["reduce_cmd"].text(), {}, args["imm1"]);
  // On a transposed copy, each step is one vector operation over the partitions.
  const Pattern by_column = {{rows, 1}, {columns, rows}};
  return [=](Core& core) {
    float* values = core.scratch.Take<float>(dst.size());
    const MemRef transposed = {reinterpret_cast<std::byte*>(values), &kFloat32, by_column};
    Copy(transposed, core.Resolve(src));
    const float* operand = first.operand.Load(core);
    float* totals = accumulation.Begin(core);
    for (float* column = values; column < values + dst.size(); column += rows) {
      first.op->pairwise(column, operand, column, rows);
      second(column, totals, column, rows);
      std::copy_n(column, rows, totals);
    }
    Copy(core.Resolve(dst), transposed);
  };
}

NKI_INSTRUCTION(range_select) {
  const View dst = args.view("dst");
  const Stage<float> first(args["comp_op0"].text(), args["bound0"], dst.rows());
  const Stage<float> second(args["comp_op1"].text(), args["bound1"], dst.rows());
  const float start = args["range_start"].number();
  const auto begin = [=](Core& core, const MemRef&, RowChunks& chunks) {
    const float *bounds0 = first.operand.Load(core), *bounds1 = second.operand.Load(core);
    float *passes0 = chunks.Buffer<float>(), *passes1 = chunks.Buffer<float>();
    float* positions = core.scratch.Take<float>(dst.columns());
    for (int64_t i = 0; i < dst.columns(); ++i) positions[i] = start + static_cast<float>(i);
    return [=, &first, &second](const RowChunk& chunk, const float* in, float* out) {
      const auto select = [](float a, float b, float value) {
        return a * b != 0 ? value : std::numeric_limits<float>::lowest();
      };
      for (int64_t i = 0, at = 0; i < chunk.rows; ++i, at += chunk.columns) {
        first.op->by_row(positions, bounds0 + chunk.row + i, passes0 + at, 1, chunk.columns);
        second.op->by_row(positions, bounds1 + chunk.row + i, passes1 + at, 1, chunk.columns);
      }
      VectorMap(chunk.size, select, out, passes0, passes1, in);
    };
  };
  return Fused(dst, args.view("on_true_tile"), {kVectorEngine, args, "maximum"}, begin);
}

NKI_INSTRUCTION(select_reduce) {
  const View dst = args.view("dst"), predicate = args.view("predicate");
  RequireSameTile(predicate, dst);
  const PerRow<float> on_false(args["on_false"], dst.rows());
  const bool reverse = args["reverse_pred"].flag();
  const auto begin = [=](Core& core, const MemRef& to, RowChunks& chunks) {
    const MemRef mask = core.Source(predicate, to);
    const float* fills = on_false.Load(core);
    float* buffer = chunks.Buffer<float>();
    return [=](const RowChunk& chunk, const float* in, float* out) {
      const float* flags = Read(mask, chunk, buffer);
      for (int64_t i = 0, at = 0; i < chunk.rows; ++i, at += chunk.columns) {
        const auto select = [reverse, fill = fills[chunk.row + i]](float flag, float value) {
          return (flag != 0) != reverse ? value : fill;
        };
        VectorMap(chunk.columns, select, out + at, flags + at, in + at);
      }
    };
  };
  return Fused(dst, args.view("on_true"), {kVectorEngine, args, "maximum"}, begin);
}

}  // namespace
}  // namespace jax_nki
