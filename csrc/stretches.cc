#include "stretches.h"

#include <algorithm>
#include <cstring>

#include "errors.h"

namespace jax_nki {
namespace {

constexpr int64_t kLengthBytes = sizeof(int64_t);

void CheckStretch(std::string_view role, int64_t rank, int64_t offset, int64_t count,
                  int64_t size) {
  if (offset + count <= size) return;
  Throw<Fault>("the stretch for rank ", rank, " is out of bounds: ", count, " elements from ",
               offset, " in ", role, ", which has ", size, "; correct metadata_tensor");
}

}  // namespace

Stretches::Stretches(const Value& description)
    : metadata_(description.list(6)[0].view()),
      reports_received_(description.list()[1].flag()),
      places_received_(description.list()[2].flag()),
      ranks_(description.list()[3].integer()),
      slots_sent_(description.list()[4].integer()),
      slot_bytes_(description.list()[5].integer()) {
  Require(metadata_.dtype->name == "uint32" && 1 <= slots_sent_ && slots_sent_ <= ranks_ &&
              ranks_ <= metadata_.size() / 3 && slot_bytes_ > kLengthBytes && slot_bytes_ % 8 == 0,
          "its counts do not suit its ranks");
}

int64_t Stretches::Entry(Core& core, Row row, int64_t rank) const {
  int64_t value;
  return *Read(core.Resolve(metadata_), row * ranks_ + rank, 1, &value);
}

int64_t Stretches::Capacity(const View& view) const {
  return (slot_bytes_ - kLengthBytes) / view.dtype->itemsize;
}

void Stretches::Pack(Core& core, const View& src, std::byte* box, int64_t room) const {
  Require(slots_sent_ <= room / slot_bytes_, "a collective's payload does not fit its buffer");
  const std::byte* source = Staged(core.Resolve(src), core.scratch).base;
  const int64_t itemsize = src.dtype->itemsize;
  for (int64_t rank = 0; rank < slots_sent_; ++rank, box += slot_bytes_) {
    const int64_t count = Entry(core, kSendCounts, rank);
    const int64_t offset = count ? Entry(core, kSendOffsets, rank) : 0;
    CheckStretch("the source", rank, offset, count, src.size());
    CheckStretch("its destination", rank, 0, count, Capacity(src));
    std::memset(box, 0, slot_bytes_);
    std::memcpy(box, &count, kLengthBytes);
    std::memcpy(box + kLengthBytes, source + offset * itemsize, count * itemsize);
  }
}

void Stretches::Unpack(Core& core, const View& dst, std::byte* box, int64_t room) const {
  Require(ranks_ <= room / slot_bytes_, "a collective's payload does not fit its buffer");
  const Region to = core.Resolve(dst).Bits();
  const int64_t share = dst.size() / ranks_;
  int64_t* values = core.scratch.Take<int64_t>(Capacity(dst));
  for (int64_t rank = 0; rank < ranks_; ++rank, box += slot_bytes_) {
    int64_t count;
    std::memcpy(&count, box, kLengthBytes);
    if (count < 0 || count > Capacity(dst)) {  // Poison, from a rank that has faulted.
      Fill(to, dst.dtype->fresh);
      return;
    }
    const int64_t offset = places_received_ ? Entry(core, kReceiveOffsets, rank) : rank * share;
    if (!places_received_) CheckStretch("its share of the destination", rank, 0, count, share);
    if (count > 0) {
      CheckStretch("the destination", rank, offset, count, dst.size());
      const Region arrival = Region::Dense(box + kLengthBytes, *to.dtype, count);
      Write(to, offset, count, Read(arrival, 0, count, values));
    }
    if (reports_received_) {
      Write(core.Resolve(metadata_), kReceiveCounts * ranks_ + rank, 1, &count);
    }
  }
}

}  // namespace jax_nki
