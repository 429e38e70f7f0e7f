// What a `_v` collective moves: stretches of a source, whose lengths are read at run time. Each
// travels in a slot of fixed size, after its length.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arguments.h"
#include "core.h"

namespace jax_nki {

class Stretches {
 public:
  explicit Stretches(const Value& description);

  // `box` has `room` bytes.
  void Pack(Core& core, const View& src, std::byte* box, int64_t room) const;
  void Unpack(Core& core, const View& dst, std::byte* box, int64_t room) const;

 private:
  enum Row { kSendCounts, kSendOffsets, kReceiveCounts, kReceiveOffsets };

  int64_t Entry(Core& core, Row row, int64_t rank) const;
  int64_t Capacity(const View& view) const;

  View metadata_;
  bool reports_received_, places_received_;
  int64_t ranks_, slots_sent_, slot_bytes_;
};

}  // namespace jax_nki
