// What the executor tells Python about the calls that it has run: faults, and for a profile, which
// instructions ran. Results never depend on any of it.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace jax_nki {

// Says that one core ran the instructions from `begin` up to `end`, `repeat` times in a row.
struct PcRange {
  int64_t core, begin, end, repeat;
};

// What one device did between two collectives.
struct Segment {
  int64_t call = 0;  // The same for all the segments of one kernel call.
  int64_t digest = 0;
  int64_t device = 0;
  int64_t skipped_hbm_bytes = 0;
  int64_t sent_bytes = 0;
  std::array<std::vector<PcRange>, 2> ranges;  // By core, since the two take turns within a loop.

  void Add(int64_t core, int64_t begin, int64_t end);
};

namespace journal {

void PrintFault(int64_t device, const std::string& message);

struct RecordedFault {
  int64_t owner;  // Python's number for the thread whose call it was.
  std::string message;
};

// Prints the message, and keeps it for TakeFaults.
void RecordFault(int64_t owner, int64_t device, const std::string& message);
std::vector<RecordedFault> TakeFaults();

inline std::atomic<int64_t> call_count = 0;
inline std::atomic<bool> is_recording = false;

void RecordSegment(const Segment& segment);

// For each segment: its five integers, how many ranges it has, and those ranges.
std::vector<int64_t> TakeSegments();

}  // namespace journal
}  // namespace jax_nki
