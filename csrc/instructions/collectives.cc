// Every collective is encoded as the op `collective`, and every rank query as `rank_query`.

#include <cstring>

#include "instructions/row_chunks.h"
#include "program/instruction.h"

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

// One source, or two that are combined, and the destination of what arrives in return.
struct Transfer {
  explicit Transfer(const Value::List& fields)
      : source(fields[0].view()),
        second_source(fields[1].optional_view()),
        dst(fields[2].view()),
        combine(OptionalOperator(fields[3])),
        fold(OptionalOperator(fields[4])),
        parts(fields[5].integer()),
        outbox_offset(fields[6].integer()),
        inbox_offset(fields[7].integer()) {
    Require(second_source.has_value() == (combine != nullptr),
            "two sources and an operator go together");
    Require(fold ? parts >= 1 : parts == 1, "parts is ", parts);
  }

  void Send(Core& core, Bytes outbox) const {
    const MemRef payload = Slot(outbox, outbox_offset, source, 1), first = core.Resolve(source);
    if (combine)
      return Combine(*combine, payload, first, core.Resolve(*second_source), core.scratch);
    Copy(payload, first);
  }

  void Receive(Core& core, Bytes inbox) const {
    const MemRef arrival = Slot(inbox, inbox_offset, dst, parts), to = core.Resolve(dst);
    if (parts == 1) {
      Copy(to, arrival);
      return;
    }
    RowChunks chunks(to.size(), 1, core.scratch);
    float *total = chunks.Buffer<float>(), *part = chunks.Buffer<float>();
    chunks.ForEach([&](const RowChunk& chunk) {
      const float* folded = Read(arrival, chunk, total);
      for (int64_t i = 1; i < parts; ++i, folded = total) {
        const float* next = Read(arrival, i * to.size() + chunk.begin, chunk.size, part);
        fold->pairwise(folded, next, total, chunk.size);
      }
      Write(to, chunk.begin, chunk.size, folded);
    });
  }

  View source;
  std::optional<View> second_source;
  View dst;
  const Operator<float>* combine;
  const Operator<float>* fold;
  int64_t parts;  // How many times as large as `dst` the arrival is.
  int64_t outbox_offset, inbox_offset;
};

void CheckSlice(std::string_view role, int64_t rank, int64_t offset, int64_t count, int64_t size) {
  if (offset + count <= size) return;
  Throw<Fault>("the slice for rank ", rank, " is out of bounds: ", count, " elements from ", offset,
               " in ", role, ", which has ", size, "; correct metadata_tensor");
}

// The payload of a `_v` collective: slices of a source, whose lengths are read at run time. Each
// slice travels in a slot of fixed size, after its length.
class VariableSlices {
 public:
  explicit VariableSlices(const Value& description)
      : metadata_(description.list(6)[0].view()),
        reports_received_(description.list()[1].flag()),
        places_received_(description.list()[2].flag()),
        ranks_(description.list()[3].integer()),
        slots_sent_(description.list()[4].integer()),
        slot_bytes_(description.list()[5].integer()) {
    Require(metadata_.dtype->name == "uint32" && 1 <= slots_sent_ && slots_sent_ <= ranks_ &&
                ranks_ <= metadata_.size() / 3 && slot_bytes_ > kLengthBytes &&
                slot_bytes_ % 8 == 0,
            "its counts do not suit its ranks");
  }

  void Pack(Core& core, const View& src, Bytes outbox) const {
    Require(slots_sent_ <= outbox.size / slot_bytes_,
            "a collective's payload does not fit its buffer");
    const std::byte* source = DenseCopy(core.Resolve(src), core.scratch).base;
    const int64_t itemsize = src.dtype->itemsize;
    for (int64_t rank = 0; rank < slots_sent_; ++rank) {
      std::byte* box = outbox.data + rank * slot_bytes_;
      const int64_t count = Entry(core, kSendCounts, rank);
      const int64_t offset = count ? Entry(core, kSendOffsets, rank) : 0;
      CheckSlice("the source", rank, offset, count, src.size());
      CheckSlice("its destination", rank, 0, count, Capacity(src));
      std::memset(box, 0, slot_bytes_);
      std::memcpy(box, &count, kLengthBytes);
      std::memcpy(box + kLengthBytes, source + offset * itemsize, count * itemsize);
    }
  }

  void Unpack(Core& core, const View& dst, Bytes inbox) const {
    Require(ranks_ <= inbox.size / slot_bytes_, "a collective's payload does not fit its buffer");
    const MemRef to = core.Resolve(dst).Bits();
    const int64_t share = dst.size() / ranks_;
    int64_t* values = core.scratch.Take<int64_t>(Capacity(dst));
    for (int64_t rank = 0; rank < ranks_; ++rank) {
      std::byte* box = inbox.data + rank * slot_bytes_;
      int64_t count;
      std::memcpy(&count, box, kLengthBytes);
      // Such a count is poison, from a rank that has faulted.
      if (count < 0 || count > Capacity(dst)) return Fill(to, dst.dtype->uninitialized);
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

 private:
  enum Row { kSendCounts, kSendOffsets, kReceiveCounts, kReceiveOffsets };
  static constexpr int64_t kLengthBytes = sizeof(int64_t);

  int64_t Entry(Core& core, Row row, int64_t rank) const {
    int64_t value;
    return *Read(core.Resolve(metadata_), row * ranks_ + rank, 1, &value);
  }

  int64_t Capacity(const View& view) const {
    return (slot_bytes_ - kLengthBytes) / view.dtype->itemsize;
  }

  View metadata_;
  bool reports_received_, places_received_;
  int64_t ranks_, slots_sent_, slot_bytes_;
};

NKI_INSTRUCTION(collective) {
  const int64_t exchange = args["exchange"].integer(), sent_bytes = args["sent_bytes"].integer();
  Require(0 <= exchange && exchange <= INT32_MAX && 0 <= sent_bytes && sent_bytes <= kMaxExtent,
          "its exchange is out of range");
  const int64_t sharing = args["sharing"].integer();
  std::vector<Transfer> transfers;
  for (const Value& each : args["transfers"].list()) transfers.emplace_back(each.list(8));
  std::optional<VariableSlices> slices;
  if (!args["counts"].is_none()) {
    Require(transfers.size() == 1, "counts go with one transfer");
    slices.emplace(args["counts"]);
  }
  const auto send = [=](Core& core, Bytes outbox) {
    if (slices) return slices->Pack(core, transfers[0].source, outbox);
    for (const Transfer& transfer : transfers) transfer.Send(core, outbox);
  };
  const auto receive = [=](Core& core, Bytes inbox) {
    if (slices) return slices->Unpack(core, transfers[0].dst, inbox);
    for (const Transfer& transfer : transfers) transfer.Receive(core, inbox);
  };
  return Collective{exchange, sharing, sent_bytes, send, receive};
}

NKI_INSTRUCTION(rank_query) {
  const size_t query = args["query"].integer();
  return [=, result = args.result()](Core& core) {
    Require(query < core.device.rank_answers.size(), "a rank query has no answer");
    core.Set(result, core.device.rank_answers[query]);
  };
}

}  // namespace
}  // namespace jax_nki
