// Random numbers. They have the chip's distributions, but not its sequences: a partition's words
// are a counter and a key, and each number is a hash of them.

#include "instructions/row_chunks.h"
#include "instructions/whole_tile.h"
#include "program/instruction.h"

namespace jax_nki {
namespace {

using Generators = RandomState::Generators;

// SplitMix64's finaliser.
uint64_t Mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

// One engine's generators.
class Engine {
 public:
  Engine(bool is_gpsimd, const View& tile) : is_gpsimd_(is_gpsimd), rows_(tile.rows()) {
    Require(rows_ <= kPartitions, tile.name, " has more than ", kPartitions, " partitions");
  }

  int64_t words() const { return is_gpsimd_ ? 6 : RandomState::kWords; }

  void Seed(Core& core, uint64_t seed) const {
    Generators& generators = core.state.random.engines[is_gpsimd_];
    generators.is_seeded = true;
    seed = Mix(seed);
    for (auto& partition : generators.words) {
      for (uint32_t& word : partition) word = Mix(seed += kGoldenRatio);
    }
  }

  // Unless the kernel seeds them, they differ by core and by engine.
  uint32_t* State(Core& core, int64_t row) const {
    Generators& generators = core.state.random.engines[is_gpsimd_];
    if (!generators.is_seeded)
      Seed(core, ~static_cast<uint64_t>(2 * core.state.index + is_gpsimd_));
    return generators.words[row];
  }

  // 32 random bits for each element of a tile.
  int64_t* Draw(Core& core, int64_t columns) const {
    int64_t* bits = core.scratch.Take<int64_t>(rows_ * columns);
    for (int64_t row = 0; row < rows_; ++row) {
      uint32_t* state = State(core, row);
      uint64_t key = 0, counter = state[0] | uint64_t{state[1]} << 32;
      for (int64_t i = 2; i < words(); ++i) key = Mix(key + kGoldenRatio + state[i]);
      for (int64_t i = 0; i < columns; ++i) {
        bits[row * columns + i] = Mix(Mix(counter += kGoldenRatio) ^ key) >> 32;
      }
      state[0] = counter;
      state[1] = counter >> 32;
    }
    return bits;
  }

 private:
  bool is_gpsimd_;
  int64_t rows_;
};

// From 0 up to, but not including, 1.
float Uniform(int64_t bits) { return static_cast<float>(bits >> 8) / (1 << 24); }

NKI_INSTRUCTION(rng) {
  const View dst = args.view("dst");
  return [=, engine = Engine(args["engine"].text() == "gpsimd", dst)](Core& core) {
    int64_t* bits = engine.Draw(core, dst.columns());
    for (int64_t i = 0; dst.dtype->name == "bool" && i < dst.size(); ++i) bits[i] &= 1;
    StoreBits(core, dst, bits);
  };
}

NKI_INSTRUCTION(rand2) {
  const View dst = args.view("dst");
  const PerRow<float> min(args["min"], dst.rows()), max(args["max"], dst.rows());
  return [=, engine = Engine(false, dst)](Core& core) {
    const float *lows = min.Load(core), *highs = max.Load(core);
    const int64_t* bits = engine.Draw(core, dst.columns());
    float* values = core.scratch.Take<float>(dst.size());
    for (int64_t i = 0; i < dst.size(); ++i) {
      const double low = lows[i / dst.columns()], high = highs[i / dst.columns()];
      values[i] = low + (high - low) * Uniform(bits[i]);
    }
    Store(core, dst, values);
  };
}

NKI_INSTRUCTION(dropout) {
  const View dst = args.view("dst"), data = args.view("data");
  RequireSameTile(data, dst);
  const PerRow<float> prob(args["prob"], dst.rows());
  return [=, engine = Engine(false, dst)](Core& core) {
    const float* chances = prob.Load(core);
    const int64_t* bits = engine.Draw(core, dst.columns());
    int64_t* values = LoadBitsAs(core, data, dst);
    for (int64_t i = 0; i < dst.size(); ++i) {
      if (Uniform(bits[i]) < chances[i / dst.columns()]) values[i] = 0;
    }
    StoreBits(core, dst, values);
  };
}

NKI_INSTRUCTION(set_rng_seed) {
  const View seed = args.view("src_seeds");
  return
      [=, engine = Engine(false, seed)](Core& core) { engine.Seed(core, *LoadBits(core, seed)); };
}

NKI_INSTRUCTION(rand_set_state) {
  const View src = args.view("src_seeds");
  const Engine engine(args["engine"].text() != "vector", src);
  RequireTile(src, src.rows(), engine.words());
  return [=](Core& core) {
    const int64_t* words = LoadBits(core, src);
    for (int64_t row = 0; row < src.rows(); ++row) {
      std::copy_n(words + row * engine.words(), engine.words(), engine.State(core, row));
    }
  };
}

NKI_INSTRUCTION(rand_get_state) {
  const View dst = args.view("dst");
  const Engine engine(args["engine"].text() != "vector", dst);
  RequireTile(dst, dst.rows(), engine.words());
  return [=](Core& core) {
    int64_t* words = core.scratch.Take<int64_t>(dst.size());
    for (int64_t row = 0; row < dst.rows(); ++row) {
      std::copy_n(engine.State(core, row), engine.words(), words + row * engine.words());
    }
    StoreBits(core, dst, words);
  };
}

}  // namespace
}  // namespace jax_nki
