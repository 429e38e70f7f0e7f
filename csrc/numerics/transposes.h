// Transposing a matrix a square at a time, which uses whole cache lines on both sides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

namespace jax_nki {

// Every x86-64 and 64-bit Arm CPU has vectors of this size.
inline constexpr int kVectorBytes = 16;

template <class Word>
struct Square {
  static constexpr int kSide = kVectorBytes / sizeof(Word);
  typedef Word Row __attribute__((vector_size(kVectorBytes)));

  template <size_t kFrom, size_t... kPlaces>
  static Row Interleave(Row a, Row b, std::index_sequence<kPlaces...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (kFrom + kPlaces / 2 + kPlaces % 2 * kSide)...);
#else
    return __builtin_shuffle(a, b, Row{(kFrom + kPlaces / 2 + kPlaces % 2 * kSide)...});
#endif
  }

  // A perfect shuffle of the rows, once for each bit of an index.
  static void Transpose(Word* out, int64_t out_pitch, const Word* in, int64_t in_pitch) {
    constexpr std::make_index_sequence<kSide> kPlaces;
    Row rows[kSide], shuffled[kSide];
    for (int i = 0; i < kSide; ++i) std::memcpy(&rows[i], in + i * in_pitch, kVectorBytes);
    for (int bit = 1; bit < kSide; bit *= 2) {
      for (int i = 0; i < kSide / 2; ++i) {
        shuffled[2 * i] = Interleave<0>(rows[i], rows[i + kSide / 2], kPlaces);
        shuffled[2 * i + 1] = Interleave<kSide / 2>(rows[i], rows[i + kSide / 2], kPlaces);
      }
      for (int i = 0; i < kSide; ++i) rows[i] = shuffled[i];
    }
    for (int i = 0; i < kSide; ++i) std::memcpy(out + i * out_pitch, &rows[i], kVectorBytes);
  }
};

template <class Word>
void TransposeWords(std::byte* out_bytes, int64_t out_pitch, const std::byte* in_bytes,
                    int64_t in_pitch, int64_t rows, int64_t columns) {
  constexpr int64_t kSide = Square<Word>::kSide, kLine = 64 / sizeof(Word);
  Word* out = reinterpret_cast<Word*>(out_bytes);
  const Word* in = reinterpret_cast<const Word*>(in_bytes);
  const int64_t whole_rows = rows - rows % kSide, whole_columns = columns - columns % kSide;
  for (int64_t top = 0; top < whole_rows; top += kLine) {
    for (int64_t j = 0; j < whole_columns; j += kSide) {
      for (int64_t i = top; i < top + kLine && i < whole_rows; i += kSide) {
        Square<Word>::Transpose(out + i * out_pitch + j, out_pitch, in + j * in_pitch + i,
                                in_pitch);
      }
    }
  }
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = i < whole_rows ? whole_columns : 0; j < columns; ++j) {
      out[i * out_pitch + j] = in[j * in_pitch + i];
    }
  }
}

// `out[i][j] = in[j][i]`, for `out` of `rows` by `columns`. The pitches count elements, which have
// 1, 2, 4 or 8 bytes.
inline void Transpose(std::byte* out, int64_t out_pitch, const std::byte* in, int64_t in_pitch,
                      int64_t rows, int64_t columns, int64_t itemsize) {
  const auto transpose = itemsize == 1   ? TransposeWords<uint8_t>
                         : itemsize == 2 ? TransposeWords<uint16_t>
                         : itemsize == 4 ? TransposeWords<uint32_t>
                                         : TransposeWords<uint64_t>;
  transpose(out, out_pitch, in, in_pitch, rows, columns);
}

}  // namespace jax_nki
