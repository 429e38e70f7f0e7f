// Instructions that find the largest values of a tile, or the positions of given ones.

#include <cmath>
#include <numeric>

#include "instructions/whole_tile.h"
#include "program/instruction.h"

namespace jax_nki {
namespace {

constexpr int64_t kWanted = 8;

// NaN sorts above every number.
bool IsAbove(float a, float b) { return a > b || (std::isnan(a) && !std::isnan(b)); }

// Writes where each of 8 values occurs in a row, or -1. No two are given the same position.
void Match(const float* row, int64_t n, const float* values, bool backwards, int64_t* positions) {
  std::fill_n(positions, kWanted, -1);
  for (int64_t turn = 0; turn < kWanted; ++turn) {
    const int64_t slot = backwards ? kWanted - 1 - turn : turn;
    for (int64_t i = 0; i < n && positions[slot] < 0; ++i) {
      if (row[i] == values[slot] && std::count(positions, positions + kWanted, i) == 0) {
        positions[slot] = i;
      }
    }
  }
}

int64_t* MatchRows(Core& core, const View& data, const float* rows, const View& vals,
                   bool backwards) {
  const float* values = Load<float>(core, vals);
  int64_t* positions = core.scratch.Take<int64_t>(vals.size());
  for (int64_t i = 0; i < data.rows(); ++i) {
    Match(rows + i * data.columns(), data.columns(), values + i * kWanted, backwards,
          positions + i * kWanted);
  }
  return positions;
}

NKI_INSTRUCTION(max8) {
  const View dst = args.view("dst"), src = args.view("src");
  RequireTile(dst, src.rows(), kWanted);
  Require(src.columns() >= kWanted, "src has too few columns");
  return [=](Core& core) {
    const float* row = Load<float>(core, src);
    float* largest = core.scratch.Take<float>(dst.size());
    for (float* out = largest; out < largest + dst.size(); out += kWanted, row += src.columns()) {
      std::partial_sort_copy(row, row + src.columns(), out, out + kWanted, IsAbove);
    }
    Store(core, dst, largest);
  };
}

NKI_INSTRUCTION(nc_find_index8) {
  const View dst = args.view("dst"), data = args.view("data"), vals = args.view("vals");
  RequireTile(dst, data.rows(), kWanted);
  RequireSameTile(vals, dst);
  return [=](Core& core) {
    Store(core, dst, MatchRows(core, data, Load<float>(core, data), vals, false));
  };
}

NKI_INSTRUCTION(nc_match_replace8) {
  const View dst = args.view("dst"), data = args.view("data"), vals = args.view("vals");
  const std::optional<View> dst_idx = args["dst_idx"].optional_view();
  RequireSameTile(dst, data);
  RequireTile(vals, data.rows(), kWanted);
  if (dst_idx) RequireSameTile(*dst_idx, vals);
  return [=, replacement = args["imm"].number()](Core& core) {
    float* rows = Load<float>(core, data);
    const int64_t* positions = MatchRows(core, data, rows, vals, true);
    for (int64_t i = 0; i < vals.size(); ++i) {
      if (positions[i] >= 0) rows[i / kWanted * data.columns() + positions[i]] = replacement;
    }
    Store(core, dst, rows);
    if (dst_idx) Store(core, *dst_idx, positions);
  };
}

NKI_INSTRUCTION(topk) {
  const View val_dst = args.view("val_dst"), idx_dst = args.view("idx_dst"), src = args.view("src");
  const int64_t n = args["n"].integer(), k = val_dst.columns();
  RequireTile(val_dst, src.rows(), k);
  RequireSameTile(idx_dst, val_dst);
  Require(src.rows() % kGpsimdPartitions == 0 && k <= n && n <= src.columns() * kGpsimdPartitions,
          "n does not suit src and val_dst");
  const int64_t slots = (k + kGpsimdPartitions - 1) / kGpsimdPartitions * kGpsimdPartitions;
  return [=, descending = args["sorted"].flag()](Core& core) {
    const float* source = Load<float>(core, src);
    float* values = Load<float>(core, val_dst);
    int64_t *indices = LoadBits(core, idx_dst), *order = core.scratch.Take<int64_t>(n);
    for (int64_t top = 0; top < src.rows(); top += kGpsimdPartitions) {
      const auto value = [&](int64_t i) { return source[SnakePosition(top, i, src.columns())]; };
      std::iota(order, order + n, 0);
      std::partial_sort(order, order + k, order + n, [&](int64_t a, int64_t b) {
        return IsAbove(value(a), value(b)) || (!IsAbove(value(b), value(a)) && a < b);
      });
      if (!descending) std::reverse(order, order + k);
      // The chip writes whole columns, so the rest of the last one is undefined.
      for (int64_t j = 0; j < slots; ++j) {
        values[SnakePosition(top, j, k)] = j < k ? value(order[j]) : NAN;
        indices[SnakePosition(top, j, k)] = j < k ? order[j] : idx_dst.dtype->uninitialized;
      }
    }
    Store(core, val_dst, values);
    StoreBits(core, idx_dst, indices);
  };
}

NKI_INSTRUCTION(nonzero_with_count) {
  const View dst = args.view("dst"), src = args.view("src");
  const int64_t n = src.columns(), padding = args["padding_val"].integer();
  const int32_t offset = args["index_offset"].integer();
  RequireTile(dst, src.rows(), n + 1);
  return [=](Core& core) {
    const float* values = Load<float>(core, src);
    const MemRef to = core.Resolve(dst);
    int64_t* found = core.scratch.Take<int64_t>(n + 1);
    for (int64_t row = 0; row < src.rows(); row += kGpsimdPartitions) {
      std::fill_n(found, n, padding);
      found[n] = 0;
      for (int64_t i = 0; i < n; ++i) {
        if (values[row * n + i] != 0) found[found[n]++] = i + offset;
      }
      Write(to, row * (n + 1), n + 1, found);
    }
  };
}

template <class T>
Handler SequenceBounds(const View& dst, const View& segment_ids) {
  const int64_t n = segment_ids.columns();
  RequireTile(dst, segment_ids.rows(), 2 * n);
  return [=](Core& core) {
    const T* ids = Load<T>(core, segment_ids);
    int64_t* bounds = core.scratch.Take<int64_t>(dst.size());
    for (int64_t* out = bounds; out < bounds + dst.size(); out += 2 * n, ids += n) {
      for (int64_t start = 0, end = 1; start < n; start = end++) {
        while (end < n && ids[end] == ids[start]) ++end;
        std::fill(out + start, out + end, ids[start] == 0 ? n : start);
        std::fill(out + n + start, out + n + end, ids[start] == 0 ? -1 : end);
      }
    }
    Store(core, dst, bounds);
  };
}

NKI_INSTRUCTION(sequence_bounds) {
  const View ids = args.view("segment_ids");
  return (ids.dtype->is_integer() ? SequenceBounds<int64_t>
                                  : SequenceBounds<float>)(args.view("dst"), ids);
}

}  // namespace
}  // namespace jax_nki
