#include "runtime/collective.h"

#include <cstring>

#include "instructions/row_chunks.h"
#include "support/errors.h"

namespace jax_nki {
namespace {

// Returns the part of an inbox or outbox that holds `parts` values shaped like `like`.
MemRef Slot(Bytes box, int64_t offset, const View& like, int64_t parts) {
  Require(0 <= offset && offset % like.dtype->itemsize == 0 && offset <= box.size &&
              parts <= (box.size - offset) / like.nbytes(),
          "a collective's payload does not fit its buffer");
  return MemRef::Dense(box.data + offset, *like.dtype, parts * like.size());
}

const Operator<float>* OptionalOperator(const Value& name) {
  return name.is_none() ? nullptr : &FloatOperator(name.text());
}

constexpr int64_t kLengthBytes = sizeof(int64_t);

void CheckSlice(std::string_view role, int64_t rank, int64_t offset, int64_t count, int64_t size) {
  if (offset + count <= size) return;
  Throw<Fault>("the slice for rank ", rank, " is out of bounds: ", count, " elements from ", offset,
               " in ", role, ", which has ", size, "; correct metadata_tensor");
}

}  // namespace

VariableSlices::VariableSlices(const Value& description)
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

int64_t VariableSlices::Entry(Core& core, Row row, int64_t rank) const {
  int64_t value;
  return *Read(core.Resolve(metadata_), row * ranks_ + rank, 1, &value);
}

int64_t VariableSlices::Capacity(const View& view) const {
  return (slot_bytes_ - kLengthBytes) / view.dtype->itemsize;
}

void VariableSlices::Pack(Core& core, const View& src, std::byte* box, int64_t room) const {
  Require(slots_sent_ <= room / slot_bytes_, "a collective's payload does not fit its buffer");
  const std::byte* source = DenseCopy(core.Resolve(src), core.scratch).base;
  const int64_t itemsize = src.dtype->itemsize;
  for (int64_t rank = 0; rank < slots_sent_; ++rank, box += slot_bytes_) {
    const int64_t count = Entry(core, kSendCounts, rank);
    const int64_t offset = count ? Entry(core, kSendOffsets, rank) : 0;
    CheckSlice("the source", rank, offset, count, src.size());
    CheckSlice("its destination", rank, 0, count, Capacity(src));
    std::memset(box, 0, slot_bytes_);
    std::memcpy(box, &count, kLengthBytes);
    std::memcpy(box + kLengthBytes, source + offset * itemsize, count * itemsize);
  }
}

void VariableSlices::Unpack(Core& core, const View& dst, std::byte* box, int64_t room) const {
  Require(ranks_ <= room / slot_bytes_, "a collective's payload does not fit its buffer");
  const MemRef to = core.Resolve(dst).Bits();
  const int64_t share = dst.size() / ranks_;
  int64_t* values = core.scratch.Take<int64_t>(Capacity(dst));
  for (int64_t rank = 0; rank < ranks_; ++rank, box += slot_bytes_) {
    int64_t count;
    std::memcpy(&count, box, kLengthBytes);
    if (count < 0 || count > Capacity(dst)) {  // Poison, from a rank that has faulted.
      Fill(to, dst.dtype->uninitialized);
      return;
    }
    const int64_t offset = places_received_ ? Entry(core, kReceiveOffsets, rank) : rank * share;
    if (!places_received_) CheckSlice("its share of the destination", rank, 0, count, share);
    if (count > 0) {
      CheckSlice("the destination", rank, offset, count, dst.size());
      const MemRef arrival = MemRef::Dense(box + kLengthBytes, *to.dtype, count);
      Write(to, offset, count, Read(arrival, 0, count, values));
    }
    if (reports_received_) {
      Write(core.Resolve(metadata_), kReceiveCounts * ranks_ + rank, 1, &count);
    }
  }
}
Collective::Collective(const Arguments& args)
    : exchange(args["exchange"].integer()),
      sharing(args["sharing"].integer()),
      sent_bytes(args["sent_bytes"].integer()) {
  Require(0 <= exchange && exchange <= INT32_MAX && 0 <= sent_bytes && sent_bytes <= kMaxExtent,
          "its exchange is out of range");
  for (const Value& each : args["transfers"].list()) {
    const Value::List& fields = each.list(8);
    const Transfer transfer = {fields[0].view(),
                               fields[1].optional_view(),
                               fields[2].view(),
                               OptionalOperator(fields[3]),
                               OptionalOperator(fields[4]),
                               fields[5].integer(),
                               fields[6].integer(),
                               fields[7].integer()};
    Require(transfer.second_source.has_value() == (transfer.combine != nullptr),
            "two sources and an operator go together");
    Require(transfer.fold ? transfer.parts >= 1 : transfer.parts == 1, "parts is ", transfer.parts);
    transfers_.push_back(transfer);
  }
  if (!args["counts"].is_none()) {
    Require(transfers_.size() == 1, "counts go with one transfer");
    slices_.emplace(args["counts"]);
  }
}

void Collective::Send(Core& core, Bytes outbox) const {
  if (slices_) return slices_->Pack(core, transfers_[0].source, outbox.data, outbox.size);
  for (const Transfer& transfer : transfers_) {
    const MemRef payload = Slot(outbox, transfer.outbox_offset, transfer.source, 1);
    const MemRef source = core.Resolve(transfer.source);
    if (transfer.combine == nullptr) {
      Copy(payload, source);
    } else {
      const MemRef second = core.Resolve(*transfer.second_source);
      Combine(*transfer.combine, payload, source, second, core.scratch);
    }
  }
}

void Collective::Receive(Core& core, Bytes inbox) const {
  if (slices_) return slices_->Unpack(core, transfers_[0].dst, inbox.data, inbox.size);
  for (const Transfer& transfer : transfers_) {
    const MemRef arrival = Slot(inbox, transfer.inbox_offset, transfer.dst, transfer.parts);
    const MemRef dst = core.Resolve(transfer.dst);
    if (transfer.parts == 1) {
      Copy(dst, arrival);
      continue;
    }
    RowChunks chunks(dst.size(), 1, core.scratch);
    float *total = chunks.Buffer<float>(), *part = chunks.Buffer<float>();
    chunks.ForEach([&](const RowChunk& chunk) {
      const float* folded = Read(arrival, chunk, total);
      for (int64_t i = 1; i < transfer.parts; ++i, folded = total) {
        const float* next = Read(arrival, i * dst.size() + chunk.begin, chunk.size, part);
        transfer.fold->pairwise(folded, next, total, chunk.size);
      }
      Write(dst, chunk, folded);
    });
  }
}

}  // namespace jax_nki
