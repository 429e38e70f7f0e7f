#include "memory/memref.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <type_traits>
#include <utility>

#include "numerics/transposes.h"
#include "support/errors.h"
#include "support/simd.h"

namespace jax_nki {
namespace {

// Evenly spaced elements. `data` is null in a skipped row.
struct Run {
  std::byte* data;
  int64_t stride;
};

// Walks a range of a memref, a run at a time.
class Cursor {
 public:
  Cursor(const MemRef& memref, int64_t begin, int64_t n) : memref_(memref) {
    Require(0 <= begin && 0 <= n && n <= memref.size() - begin, "elements ", begin, " to ",
            begin + n, " lie outside an operand of ", memref.size());
    for (int i = memref.pattern.rank() - 1; i >= 0 && begin > 0; --i) {
      const Dim& dim = memref.pattern[i];
      position_[i] = begin % dim.count;
      offset_ += position_[i] * dim.stride;
      begin /= dim.count;
    }
    repeat_ = begin;
  }

  int64_t available() const {
    return memref_.pattern.inner().count - position_[memref_.pattern.rank() - 1];
  }

  // The next `n` elements, which must be available.
  Run Take(int64_t n) {
    const int64_t start = memref_.starts ? memref_.starts[repeat_] : 0;
    Run run = {nullptr, memref_.pattern.inner().stride};
    if (start != MemRef::kSkipped) {
      run.data = memref_.base + (start + offset_) * memref_.dtype->itemsize;
    }
    for (int i = memref_.pattern.rank() - 1; i >= 0; --i, n = 1) {
      const Dim& dim = memref_.pattern[i];
      offset_ += n * dim.stride;
      if ((position_[i] += n) < dim.count) return run;
      offset_ -= dim.count * dim.stride;
      position_[i] = 0;
    }
    ++repeat_;
    return run;
  }

 private:
  const MemRef& memref_;
  int64_t position_[Pattern::kMaxRank] = {};
  int64_t offset_ = 0, repeat_ = 0;
};

template <class Word>
void MoveWords(Run dst, Run src, int64_t n) {
  Word* out = reinterpret_cast<Word*>(dst.data);
  const Word* in = reinterpret_cast<const Word*>(src.data);
  if (dst.stride == 1 && src.stride == 0) {
    VectorMap(n, [word = *in] { return word; }, out);
  } else {
    for (int64_t i = 0; i < n; ++i) out[i * dst.stride] = in[i * src.stride];
  }
}

void Move(Run dst, Run src, int64_t n, int64_t itemsize) {
  if (dst.stride == 1 && src.stride == 1) {
    std::memmove(dst.data, src.data, n * itemsize);
    return;
  }
  if (itemsize == 1) return MoveWords<uint8_t>(dst, src, n);
  if (itemsize == 2) return MoveWords<uint16_t>(dst, src, n);
  if (itemsize == 4) return MoveWords<uint32_t>(dst, src, n);
  MoveWords<uint64_t>(dst, src, n);
}

constexpr int64_t kCastChunk = 1024;

// Casts adjacent elements. Given `exact`, integers go to integers without passing through float.
void CastChunk(const DType& to, std::byte* out, const DType& from, const std::byte* in, int64_t n,
               bool exact) {
  if (exact && to.is_integer() && from.is_integer()) {
    if (&to == &kInt64) return from.to_integer(in, reinterpret_cast<int64_t*>(out), n);
    return to.from_integer(reinterpret_cast<const int64_t*>(in), out, n);
  }
  if (&to == &kFloat32) return from.to_float(in, reinterpret_cast<float*>(out), n);
  if (&from == &kFloat32) return to.from_float(reinterpret_cast<const float*>(in), out, n);
  alignas(64) float values[kCastChunk];
  from.to_float(in, values, n);
  to.from_float(values, out, n);
}

void Cast(const DType& to, Run dst, const DType& from, Run src, int64_t n, bool exact) {
  if (to.from_float == nullptr || from.to_float == nullptr) {
    Throw<Fault>("it casts ", from.name, " to ", to.name,
                 ", but a packed type can only be moved; reinterpret it with .view(dtype)");
  }
  alignas(64) std::byte gathered[kCastChunk * 8], converted[kCastChunk * 8];
  for (int64_t done = 0; done < n; done += kCastChunk) {
    const int64_t count = std::min(kCastChunk, n - done);
    const Run in = {src.data + done * src.stride * from.itemsize, src.stride};
    const Run out = {dst.data + done * dst.stride * to.itemsize, dst.stride};
    if (in.stride != 1) Move({gathered, 1}, in, count, from.itemsize);
    CastChunk(to, out.stride == 1 ? out.data : converted, from, in.stride == 1 ? in.data : gathered,
              count, exact);
    if (out.stride != 1) Move(out, {converted, 1}, count, to.itemsize);
  }
}

void RequireWritable(const MemRef& dst) {
  Require(dst.writable, "it writes to an input that was declared read-only");
}

// `exact` needs one of the two to be int64. Returns how many elements were skipped.
int64_t CopyRange(const MemRef& dst, int64_t dst_begin, const MemRef& src, int64_t src_begin,
                  int64_t n, bool exact) {
  RequireWritable(dst);
  Cursor to(dst, dst_begin, n), from(src, src_begin, n);
  int64_t skipped = 0;
  while (n > 0) {
    const int64_t count = std::min({n, to.available(), from.available()});
    const Run out = to.Take(count), in = from.Take(count);
    if (out.data == nullptr || in.data == nullptr) {
      skipped += count;
    } else if (dst.dtype == src.dtype) {
      Move(out, in, count, dst.dtype->itemsize);
    } else {
      Cast(*dst.dtype, out, *src.dtype, in, count, exact);
    }
    n -= count;
  }
  return skipped;
}

// The first byte that a memref touches, and the one after its last.
std::pair<uintptr_t, uintptr_t> Extent(const MemRef& memref) {
  int64_t first = memref.starts ? kMaxExtent : 0, last = memref.starts ? -kMaxExtent : 0;
  for (int64_t i = 0; memref.starts && i < memref.repeats; ++i) {
    if (memref.starts[i] == MemRef::kSkipped) continue;
    first = std::min(first, memref.starts[i]);
    last = std::max(last, memref.starts[i]);
  }
  if (first > last) return {0, 0};
  const auto base = reinterpret_cast<uintptr_t>(memref.base);
  return {base + (first + memref.pattern.low()) * memref.dtype->itemsize,
          base + (last + memref.pattern.high() + 1) * memref.dtype->itemsize};
}

// Whether strides alone show that no element is visited twice.
bool VisitsOnce(const Pattern& pattern) {
  int64_t reach = 0;
  for (int i = pattern.rank() - 1; i >= 0; --i) {
    const int64_t stride = std::abs(pattern[i].stride);
    if (stride <= reach) return false;
    reach += stride * (pattern[i].count - 1);
  }
  return true;
}

template <class T>
const DType& DTypeOf() {
  return std::is_same_v<T, float> ? kFloat32 : kInt64;
}

// The range itself, if it is stored as adjacent values of T.
template <class T>
T* InPlace(const MemRef& memref, int64_t begin, int64_t n) {
  if (memref.dtype != &DTypeOf<T>() || memref.pattern.inner().stride != 1) return nullptr;
  if (memref.pattern.rank() == 1 && !memref.starts && 0 <= begin && 0 < n &&
      n <= memref.size() - begin) {
    return reinterpret_cast<T*>(memref.base) + begin;
  }
  Cursor cursor(memref, begin, n);
  return 0 < n && n <= cursor.available() ? reinterpret_cast<T*>(cursor.Take(n).data) : nullptr;
}

bool IsColumnMajor(const MemRef& memref) {
  return memref.pattern.rank() == 2 && memref.pattern[0].stride == 1;
}

// Copies between a column-major matrix and a row-major one. False if the two are anything else.
bool TryTranspose(const MemRef& dst, const MemRef& src) {
  if (dst.starts || src.starts || IsColumnMajor(dst) == IsColumnMajor(src)) return false;
  const bool reads_columns = IsColumnMajor(src);
  const Pattern& by_column = (reads_columns ? src : dst).pattern;
  const int64_t rows = by_column[0].count, columns = by_column[1].count;
  const std::optional<int64_t> pitch = (reads_columns ? dst : src).pattern.RowPitch(columns);
  if (!pitch || (!reads_columns && by_column[1].stride < rows) || *pitch < columns) return false;
  RequireWritable(dst);

  // `in` is row-major, with `height` rows of `width`, and `out` its transpose.
  const int64_t height = reads_columns ? columns : rows, width = reads_columns ? rows : columns;
  const int64_t in_pitch = reads_columns ? by_column[1].stride : *pitch;
  const int64_t out_pitch = reads_columns ? *pitch : by_column[1].stride;
  const DType &to = *dst.dtype, &from = *src.dtype;
  if (&to == &from) {
    Transpose(dst.base, out_pitch, src.base, in_pitch, width, height, to.itemsize);
    return true;
  }
  constexpr int64_t kSide = 64;
  alignas(64) std::byte square[kSide * kSide * sizeof(int64_t)];
  for (int64_t i = 0; i < width; i += kSide) {
    for (int64_t j = 0; j < height; j += kSide) {
      const int64_t n = std::min(kSide, width - i), m = std::min(kSide, height - j);
      Transpose(square, kSide, src.base + (j * in_pitch + i) * from.itemsize, in_pitch, n, m,
                from.itemsize);
      for (int64_t row = 0; row < n; ++row) {
        const Run out = {dst.base + ((i + row) * out_pitch + j) * to.itemsize, 1};
        Cast(to, out, from, {square + row * kSide * from.itemsize, 1}, m, false);
      }
    }
  }
  return true;
}

// Copies between row-major matrices of one dtype, as most DMAs do. False for anything else.
bool TryCopyRows(const MemRef& dst, const MemRef& src) {
  if (dst.starts || src.starts || dst.dtype != src.dtype) return false;
  const int64_t columns = std::min(dst.pattern.inner().count, src.pattern.inner().count);
  const auto out_pitch = dst.pattern.RowPitch(columns), in_pitch = src.pattern.RowPitch(columns);
  if (!out_pitch || !in_pitch) return false;
  RequireWritable(dst);
  // The CPU's own prefetcher starts afresh on each row, and a short one ends before it helps.
  constexpr int64_t kRowsAhead = 2, kLine = 64, kMostAhead = 2048;
  const int64_t itemsize = dst.dtype->itemsize, nbytes = columns * itemsize;
  const int64_t rows = dst.size() / columns, ahead = std::min(nbytes, kMostAhead);
  const auto out = [&](int64_t row) { return dst.base + row * *out_pitch * itemsize; };
  const auto in = [&](int64_t row) { return src.base + row * *in_pitch * itemsize; };
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t at = 0; row + kRowsAhead < rows && at < ahead; at += kLine) {
      if (*in_pitch != columns) __builtin_prefetch(in(row + kRowsAhead) + at);
      if (*out_pitch != columns) __builtin_prefetch(out(row + kRowsAhead) + at, 1);
    }
    std::memmove(out(row), in(row), nbytes);
  }
  return true;
}

}  // namespace

int64_t Copy(const MemRef& dst, const MemRef& src) {
  Require(dst.size() == src.size(), "it copies ", src.size(), " elements to ", dst.size());
  if (dst.size() == 0 || TryTranspose(dst, src) || TryCopyRows(dst, src)) return 0;
  return CopyRange(dst, 0, src, 0, dst.size(), false);
}

void Fill(const MemRef& dst, uint64_t bits) {
  Copy(dst, {reinterpret_cast<std::byte*>(&bits), dst.dtype, Pattern{{dst.size(), 0}}});
}

MemRef CastCopy(const MemRef& src, const DType& dtype, Scratch& scratch) {
  const MemRef copy = MemRef::Temporary(scratch, dtype, src.size());
  Copy(copy, src);
  return copy;
}

MemRef DenseCopy(const MemRef& src, Scratch& scratch) {
  MemRef copy = MemRef::Temporary(scratch, *src.dtype, src.size());
  if (Copy(copy, src) == 0) return copy;
  int64_t* starts = scratch.Take<int64_t>(src.repeats);
  for (int64_t i = 0; i < src.repeats; ++i) {
    starts[i] = src.starts[i] == MemRef::kSkipped ? MemRef::kSkipped : i * src.pattern.size();
  }
  return {copy.base, copy.dtype, Pattern{{src.pattern.size(), 1}}, true, starts, src.repeats};
}

MemRef Unaliased(const MemRef& src, const MemRef& dst, Scratch& scratch) {
  const auto [src_begin, src_end] = Extent(src);
  const auto [dst_begin, dst_end] = Extent(dst);
  if (src_end <= dst_begin || dst_end <= src_begin) return src;
  const bool same_order = src.base == dst.base && src.dtype->itemsize == dst.dtype->itemsize &&
                          !src.starts && !dst.starts && src.pattern == dst.pattern;
  return same_order && VisitsOnce(dst.pattern) ? src : DenseCopy(src, scratch);
}

template <class T>
const T* Read(const MemRef& src, int64_t begin, int64_t n, T* buffer) {
  if (const T* values = InPlace<T>(src, begin, n)) return values;
  CopyRange(MemRef::Dense(buffer, DTypeOf<T>(), n), 0, src, begin, n, std::is_integral_v<T>);
  return buffer;
}

template <class T>
T* Destination(const MemRef& dst, int64_t begin, int64_t n, T* buffer) {
  RequireWritable(dst);
  T* values = InPlace<T>(dst, begin, n);
  return values ? values : buffer;
}

template <class T>
void Write(const MemRef& dst, int64_t begin, int64_t n, const T* values) {
  if (values == InPlace<T>(dst, begin, n)) return;
  const MemRef src = MemRef::Dense(const_cast<T*>(values), DTypeOf<T>(), n);
  CopyRange(dst, begin, src, 0, n, std::is_integral_v<T>);
}

template const float* Read(const MemRef&, int64_t, int64_t, float*);
template const int64_t* Read(const MemRef&, int64_t, int64_t, int64_t*);
template float* Destination(const MemRef&, int64_t, int64_t, float*);
template int64_t* Destination(const MemRef&, int64_t, int64_t, int64_t*);
template void Write(const MemRef&, int64_t, int64_t, const float*);
template void Write(const MemRef&, int64_t, int64_t, const int64_t*);

}  // namespace jax_nki
