#include "collective.h"

#include "blocks.h"
#include "errors.h"

namespace jax_nki {
namespace {

// Room for `parts` copies of `like` in a box.
Region Slot(Bytes box, int64_t offset, const View& like, int64_t parts) {
  Require(0 <= offset && offset % like.dtype->itemsize == 0 && offset <= box.size &&
              parts <= (box.size - offset) / like.nbytes(),
          "a collective's payload does not fit its buffer");
  return Region::Dense(box.data + offset, *like.dtype, parts * like.size());
}

const Operator<float>* OptionalOperator(const Value& name) {
  return name.is_none() ? nullptr : &FloatOperator(name.text());
}

}  // namespace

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
    stretches_.emplace(args["counts"]);
  }
}

void Collective::Send(Core& core, Bytes outbox) const {
  if (stretches_) return stretches_->Pack(core, transfers_[0].source, outbox.data, outbox.size);
  for (const Transfer& transfer : transfers_) {
    const Region payload = Slot(outbox, transfer.outbox_offset, transfer.source, 1);
    const Region source = core.Resolve(transfer.source);
    if (transfer.combine == nullptr) {
      Copy(payload, source);
    } else {
      const Region second = core.Resolve(*transfer.second_source);
      Combine(*transfer.combine, payload, source, second, core.scratch);
    }
  }
}

void Collective::Receive(Core& core, Bytes inbox) const {
  if (stretches_) return stretches_->Unpack(core, transfers_[0].dst, inbox.data, inbox.size);
  for (const Transfer& transfer : transfers_) {
    const Region arrival = Slot(inbox, transfer.inbox_offset, transfer.dst, transfer.parts);
    const Region dst = core.Resolve(transfer.dst);
    if (transfer.parts == 1) {
      Copy(dst, arrival);
      continue;
    }
    Blocks blocks(dst.size(), 1, core.scratch);
    float *total = blocks.Buffer<float>(), *part = blocks.Buffer<float>();
    blocks.ForEach([&](const Block& block) {
      const float* folded = Read(arrival, block, total);
      for (int64_t i = 1; i < transfer.parts; ++i, folded = total) {
        const float* next = Read(arrival, i * dst.size() + block.begin, block.size, part);
        transfer.fold->pairwise(folded, next, total, block.size);
      }
      Write(dst, block, folded);
    });
  }
}

}  // namespace jax_nki
