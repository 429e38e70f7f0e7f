#include "runtime/journal.h"

#include <algorithm>
#include <cstdio>
#include <mutex>
#include <utility>

#include "support/errors.h"

namespace jax_nki {

void Segment::Add(int64_t core, int64_t begin, int64_t end) {
  if (begin == end) return;
  std::vector<PcRange>& own = ranges[core];
  if (!own.empty() && own.back().end == begin) {
    own.back().end = end;
    return;
  }
  // The last range has stopped growing, and may turn out to repeat the one before it.
  if (const size_t n = own.size();
      n > 1 && own[n - 2].begin == own[n - 1].begin && own[n - 2].end == own[n - 1].end) {
    ++own[n - 2].repeat;
    own.pop_back();
  }
  own.push_back({core, begin, end, 1});
}

namespace journal {
namespace {

// Faults that nobody collects must not fill memory, or the terminal.
constexpr int64_t kMaxFaultsOfOneOwner = 256;

struct Journal {
  std::mutex mutex;
  std::vector<RecordedFault> faults;
  std::vector<int64_t> segments;
};

// Never destroyed, since XLA's threads may outlive static destructors.
Journal& shared = *new Journal;

std::string OnDevice(int64_t device, const std::string& message) {
  return Concat(message, " (on device ", device, ")");
}

}  // namespace

void PrintFault(int64_t device, const std::string& message) {
  std::fprintf(stderr, "jax_nki: %s\n", OnDevice(device, message).c_str());
}

void RecordFault(int64_t owner, int64_t device, const std::string& message) {
  const std::lock_guard lock(shared.mutex);
  const auto is_own = [=](const RecordedFault& fault) { return fault.owner == owner; };
  if (std::count_if(shared.faults.begin(), shared.faults.end(), is_own) == kMaxFaultsOfOneOwner) {
    return;
  }
  shared.faults.push_back({owner, OnDevice(device, message)});
  PrintFault(device, message);
}

std::vector<RecordedFault> TakeFaults() {
  const std::lock_guard lock(shared.mutex);
  return std::exchange(shared.faults, {});
}

void RecordSegment(const Segment& segment) {
  const std::lock_guard lock(shared.mutex);
  std::vector<int64_t>& out = shared.segments;
  out.insert(
      out.end(),
      {segment.call, segment.digest, segment.device, segment.skipped_hbm_bytes, segment.sent_bytes,
       static_cast<int64_t>(segment.ranges[0].size() + segment.ranges[1].size())});
  for (const std::vector<PcRange>& ranges : segment.ranges) {
    for (const PcRange& range : ranges)
      out.insert(out.end(), {range.core, range.begin, range.end, range.repeat});
  }
}

std::vector<int64_t> TakeSegments() {
  const std::lock_guard lock(shared.mutex);
  return std::exchange(shared.segments, {});
}

}  // namespace journal
}  // namespace jax_nki
