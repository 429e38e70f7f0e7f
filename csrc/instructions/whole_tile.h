// Loads and stores whole tiles, for instructions in which any element of the result may depend on
// any element of an operand.
#pragma once

#include <cstdint>

#include "runtime/core.h"

namespace jax_nki {

// Returns a copy of a view's elements, so that the instruction may go on to overwrite them.
template <class T>
T* Load(Core& core, const View& view) {
  return ReadCopy<T>(core.Resolve(view), view.size(), core.scratch);
}

inline int64_t* LoadBits(Core& core, const View& view) {
  return ReadCopy<int64_t>(core.Resolve(view).Bits(), view.size(), core.scratch);
}

// The same, after a cast to the dtype of `like`. It differs only if the recorder's checks are off.
inline int64_t* LoadBitsAs(Core& core, const View& view, const View& like) {
  const MemRef cast = CastCopy(core.Resolve(view), *like.dtype, core.scratch);
  return ReadCopy<int64_t>(cast.Bits(), view.size(), core.scratch);
}

template <class T>
void Store(Core& core, const View& view, const T* values) {
  Write(core.Resolve(view), 0, view.size(), values);
}

inline void StoreBits(Core& core, const View& view, const int64_t* values) {
  Write(core.Resolve(view).Bits(), 0, view.size(), values);
}

// Each of the gpsimd engine's eight processors is wired to this many partitions.
inline constexpr int64_t kGpsimdPartitions = 16;
inline constexpr int64_t kQuadrant = 32;

// Where item `i` is in a group of partitions that is filled column by column, from row `top`.
inline int64_t SnakePosition(int64_t top, int64_t i, int64_t columns) {
  return (top + i % kGpsimdPartitions) * columns + i / kGpsimdPartitions;
}

}  // namespace jax_nki
