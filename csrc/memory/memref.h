// Memory that has been checked to lie inside its tensor, and the only ways to read and write it.
//
// Elements are numbered in the order that the pattern visits them. Every function here checks its
// range, so an instruction that miscounts gets an error and touches nothing else.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "memory/pattern.h"
#include "numerics/dtype.h"
#include "support/scratch.h"

namespace jax_nki {

struct Bytes {
  std::byte* data;
  int64_t size;
};

struct MemRef {
  static constexpr int64_t kSkipped = std::numeric_limits<int64_t>::min();

  std::byte* base = nullptr;
  const DType* dtype = &kFloat32;
  Pattern pattern;
  bool writable = true;

  // If set, the pattern repeats from each of these elements; a copy passes over the kSkipped ones.
  const int64_t* starts = nullptr;
  int64_t repeats = 1;

  // `n` adjacent elements of the caller's own memory.
  static MemRef Dense(void* data, const DType& dtype, int64_t n) {
    return {static_cast<std::byte*>(data), &dtype, Pattern{{n, 1}}};
  }

  static MemRef Temporary(Scratch& scratch, const DType& dtype, int64_t n) {
    return Dense(scratch.Take<std::byte>(n * dtype.itemsize), dtype, n);
  }

  int64_t size() const { return repeats * pattern.size(); }

  // The elements themselves if they are adjacent float32, and otherwise null.
  float* floats() const {
    const bool is_plain = dtype == &kFloat32 && pattern.is_dense() && !starts;
    return is_plain ? reinterpret_cast<float*>(base) : nullptr;
  }

  // The same elements as integers, zero-extended when read.
  MemRef Bits() const {
    MemRef bits = *this;
    bits.dtype = &BitsOfSize(dtype->itemsize);
    return bits;
  }
};

// Copies in element order: bit for bit if the dtypes agree, and otherwise through float32. The two
// must not overlap; see Unaliased. Returns how many elements were skipped.
int64_t Copy(const MemRef& dst, const MemRef& src);

// Sets every element to the low bytes of `bits`.
void Fill(const MemRef& dst, uint64_t bits);

// Returns a dense copy of `src`, cast to `dtype`.
MemRef CastCopy(const MemRef& src, const DType& dtype, Scratch& scratch);

// Returns a dense copy of `src`, with the same rows skipped.
MemRef DenseCopy(const MemRef& src, Scratch& scratch);

// Returns `src`, or a copy if writing `dst` in order could change an element before it is read.
MemRef Unaliased(const MemRef& src, const MemRef& dst, Scratch& scratch);

// In what follows, T is float or int64_t, and `buffer` has room for `n` values.

// Returns `n` elements from `begin` as T: in place if they are stored as T, and else in `buffer`.
template <class T>
const T* Read(const MemRef& src, int64_t begin, int64_t n, T* buffer);

// Returns where to compute values before passing them to Write: in place, or else in `buffer`.
template <class T>
T* Destination(const MemRef& dst, int64_t begin, int64_t n, T* buffer);

template <class T>
void Write(const MemRef& dst, int64_t begin, int64_t n, const T* values);

// Returns a copy of the first `n` elements, which stays valid if `src` is then overwritten.
template <class T>
T* ReadCopy(const MemRef& src, int64_t n, Scratch& scratch) {
  T* values = scratch.Take<T>(n);
  const T* read = Read(src, 0, n, values);
  if (read != values) std::copy_n(read, n, values);
  return values;
}

}  // namespace jax_nki
