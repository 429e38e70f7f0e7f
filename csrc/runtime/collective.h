// A device's side of a collective: packing what it sends and unpacking what arrives. XLA moves the
// bytes, so who sends to whom is known only to `jax_nki/backends/cpu/exchanges.py`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "numerics/operators.h"
#include "program/arguments.h"
#include "runtime/core.h"
namespace jax_nki {

struct Bytes {
  std::byte* data;
  int64_t size;
};

// The payload of a `_v` collective: slices of a source, whose lengths are read at run time. Each
// slice travels in a slot of fixed size, after its length.
class VariableSlices {
 public:
  explicit VariableSlices(const Value& description);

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

class Collective {
 public:
  explicit Collective(const Arguments& args);

  void Send(Core& core, Bytes outbox) const;
  void Receive(Core& core, Bytes inbox) const;

  int64_t exchange;    // Which movement of bytes it waits for.
  int64_t sharing;     // If not 0, cores that meet with the same value do it once between them.
  int64_t sent_bytes;  // For the profile.

 private:
  struct Transfer {
    View source;
    std::optional<View> second_source;
    View dst;
    const Operator<float>* combine;
    const Operator<float>* fold;
    int64_t parts;  // How many times as large as `dst` the arrival is.
    int64_t outbox_offset, inbox_offset;
  };

  std::vector<Transfer> transfers_;
  std::optional<VariableSlices> slices_;  // Only for a `_v` collective, which has one transfer.
};

}  // namespace jax_nki
