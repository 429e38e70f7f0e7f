#include "runtime/races.h"

#include <cstring>
#include <string>

#include "support/errors.h"

namespace jax_nki {
namespace {

template <class Visit>
void ForEachElement(const Pattern& pattern, int dim, int64_t start, Visit& visit) {
  for (int64_t i = 0; i < pattern[dim].count; ++i, start += pattern[dim].stride) {
    if (dim + 1 == pattern.rank()) {
      visit(start);
    } else {
      ForEachElement(pattern, dim + 1, start, visit);
    }
  }
}

std::string Subscript(int64_t element, const std::vector<int64_t>& shape) {
  std::string text;
  for (auto size = shape.rbegin(); size != shape.rend(); element /= *size++) {
    text = Concat(element % *size, text.empty() ? "" : ", ", text);
  }
  return Concat("[", text, "]");
}

}  // namespace

void Races::Note(const SharedAccess& access, const MemRef& memref, const std::byte* origin) {
  const uint32_t line = Number(access.line);
  auto& pages = shadows_.try_emplace(access.key, Shadow{&access, {}}).first->second.pages;
  const int64_t itemsize = memref.dtype->itemsize, shift = access.granule / 2;
  Page* page = nullptr;
  int64_t page_number = -1;
  const auto note = [&](int64_t element) {
    const int64_t first = memref.base - origin + element * itemsize;
    for (int64_t byte = first; byte < first + itemsize; byte += access.granule) {
      const int64_t granule = byte >> shift;
      if (granule / kPageSize != page_number) page = &pages[page_number = granule / kPageSize];
      Use& use = (*page)[granule % kPageSize][access.core];
      if (access.is_write) {
        uint32_t value = 0;
        std::memcpy(&value, origin + byte, access.granule);
        use.wrote_several_values |= use.written_at && use.value != value;
        use.value = value;
        use.written_at = line;
      } else if (!use.read_before_writing) {
        use.read_at = line;
        use.read_before_writing = !use.written_at;
      }
    }
  };
  for (int64_t i = 0; i < memref.repeats; ++i) {
    const int64_t start = memref.starts ? memref.starts[i] : 0;
    if (start != MemRef::kSkipped) ForEachElement(memref.pattern, 0, start, note);
  }
}

void Races::Synchronize() {
  for (const auto& [key, shadow] : shadows_) {
    for (const auto& [number, page] : shadow.pages) {
      for (int64_t i = 0; i < kPageSize; ++i) {
        Check(*shadow.example, number * kPageSize + i, page[i]);
      }
    }
  }
  shadows_.clear();
}

uint32_t Races::Number(std::string_view line) {
  const auto [entry, is_new] = numbers_.try_emplace(line, lines_.size() + 1);
  if (is_new) lines_.push_back(line);
  Require(entry->second < 1 << 15, "too many lines touch shared HBM to check them for races");
  return entry->second;
}

void Races::Check(const SharedAccess& tensor, int64_t granule, const Cell& cell) const {
  const auto report = [&](int64_t writer, std::string_view deed, uint32_t line) {
    Throw<Fault>("its cores race on element ",
                 Subscript(granule * tensor.granule / tensor.itemsize, tensor.shape), " of ",
                 tensor.tensor, ": core ", writer, " writes it at ",
                 lines_[cell[writer].written_at - 1], ", and core ", 1 - writer, " ", deed, " at ",
                 lines_[line - 1], "; put a core_barrier between the two, or give each core ",
                 "its own part of the tensor");
  };
  if (cell[0].written_at && cell[1].written_at && cell[0].value != cell[1].value) {
    report(0, "writes a different value", cell[1].written_at);
  }
  // A core may read back what it wrote, if nobody ever writes anything else there.
  const bool varies = cell[0].wrote_several_values || cell[1].wrote_several_values;
  for (int64_t writer : {0, 1}) {
    const Use& reader = cell[1 - writer];
    if (cell[writer].written_at && reader.read_at && (reader.read_before_writing || varies)) {
      report(writer, "reads it", reader.read_at);
    }
  }
}

}  // namespace jax_nki
