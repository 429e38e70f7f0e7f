// For instructions in which any element of a result may depend on any element of an operand.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core.h"

namespace jax_nki {

// A copy of a view's elements, so that the instruction may go on to overwrite them.
template <class T>
T* Load(Core& core, const Region& region) {
  T* values = core.scratch.Take<T>(region.size());
  const T* read = Read(region, 0, region.size(), values);
  if (read != values) std::copy_n(read, region.size(), values);
  return values;
}

template <class T>
T* Load(Core& core, const View& view) {
  return Load<T>(core, core.Resolve(view));
}

inline int64_t* LoadBits(Core& core, const View& view) {
  return Load<int64_t>(core, core.Resolve(view).Bits());
}

template <class T>
void Store(Core& core, const View& view, const T* values) {
  Write(core.Resolve(view), 0, view.size(), values);
}

inline void StoreBits(Core& core, const View& view, const int64_t* values) {
  Write(core.Resolve(view).Bits(), 0, view.size(), values);
}

// What each of the gpsimd engine's eight processors is wired to.
inline constexpr int64_t kGpsimdPartitions = 16;
inline constexpr int64_t kQuadrant = 32;

// Where item `i` is in a group of partitions that is filled column by column, from row `top`.
inline int64_t SnakePosition(int64_t top, int64_t i, int64_t columns) {
  return (top + i % kGpsimdPartitions) * columns + i / kGpsimdPartitions;
}

}  // namespace jax_nki
