// Memory that has been checked to lie inside its tensor, and the only ways to read and write it.
//
// Elements are numbered in the order that the pattern visits them. Every function here checks its
// range, so an instruction that miscounts gets an error and touches nothing else.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>

#include "dtype.h"
#include "pattern.h"
#include "scratch.h"

namespace jax_nki {

struct Region {
  static constexpr int64_t kSkipped = std::numeric_limits<int64_t>::min();

  std::byte* base = nullptr;
  const DType* dtype = &kFloat32;
  Pattern pattern;
  bool writable = true;

  // If set, the pattern repeats from each of these elements; a copy passes over the kSkipped ones.
  const int64_t* starts = nullptr;
  int64_t repeats = 1;

  // `n` adjacent elements of the caller's own memory.
  static Region Dense(void* data, const DType& dtype, int64_t n) {
    return {static_cast<std::byte*>(data), &dtype, Pattern{{n, 1}}};
  }

  static Region Temporary(Scratch& scratch, const DType& dtype, int64_t n) {
    return Dense(scratch.Take<std::byte>(n * dtype.itemsize), dtype, n);
  }

  int64_t size() const { return repeats * pattern.size(); }

  // The elements themselves if they are adjacent float32, and otherwise null.
  float* floats() const {
    const bool is_plain = dtype == &kFloat32 && pattern.is_dense() && !starts;
    return is_plain ? reinterpret_cast<float*>(base) : nullptr;
  }

  // The same elements as integers, zero-extended when read.
  Region Bits() const {
    Region bits = *this;
    bits.dtype = &BitsOfSize(dtype->itemsize);
    return bits;
  }
};

// Copies in element order: bit for bit if the dtypes agree, and otherwise through float32. The two
// must not overlap; see Unaliased. Returns how many elements were skipped.
int64_t Copy(const Region& dst, const Region& src);

// Sets every element to the low bytes of `bits`.
void Fill(const Region& dst, uint64_t bits);

// A dense copy of `src`, with the same rows skipped.
Region Staged(const Region& src, Scratch& scratch);

// `src`, staged if writing `dst` in element order could change an element before it is read.
Region Unaliased(const Region& src, const Region& dst, Scratch& scratch);

// In what follows, T is float or int64_t, and `buffer` has room for `n` values.

// Elements `begin` to `begin + n` as T: in place if they are stored so, otherwise in `buffer`.
template <class T>
const T* Read(const Region& src, int64_t begin, int64_t n, T* buffer);

// Where best to compute values that will go to Write: in place if possible, otherwise `buffer`.
template <class T>
T* Destination(const Region& dst, int64_t begin, int64_t n, T* buffer);

template <class T>
void Write(const Region& dst, int64_t begin, int64_t n, const T* values);

template <class T>
const T* ReadAll(const Region& src, Scratch& scratch) {
  return Read(src, 0, src.size(), scratch.Take<T>(src.size()));
}

}  // namespace jax_nki
