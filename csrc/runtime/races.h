// Detects data races: accesses by the two cores to shared HBM, with no synchronisation between
// them, whose outcome would depend on which came first.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "memory/memref.h"

namespace jax_nki {

// One operand of one instruction.
struct SharedAccess {
  int64_t core;
  bool is_write;
  std::string_view line;
  int64_t key;      // Tells its tensor from the others.
  int64_t granule;  // Every access to the tensor is to whole pieces of this many bytes: 1, 2 or 4.
  std::string_view tensor;  // This and the next two are for the message.
  int64_t itemsize;
  std::vector<int64_t> shape = {};
};

class Races {
 public:
  // Notes a read that is about to happen, or a write that just has. `origin` is where the tensor
  // begins, and `access` must outlive this object.
  void Note(const SharedAccess& access, const MemRef& memref, const std::byte* origin);

  // The cores have met. Throws Fault if they raced since they last did.
  void Synchronize();

 private:
  // What one core did to one granule. Lines count from 1.
  struct Use {
    uint32_t value;  // The last that it wrote.
    uint32_t read_at : 15, written_at : 15;
    uint32_t read_before_writing : 1, wrote_several_values : 1;
  };

  static constexpr int64_t kPageSize = 1024;
  using Cell = std::array<Use, 2>;
  using Page = std::array<Cell, kPageSize>;

  struct Shadow {
    const SharedAccess* example;
    std::map<int64_t, Page> pages;
  };

  uint32_t Number(std::string_view line);
  void Check(const SharedAccess& tensor, int64_t granule, const Cell& cell) const;

  std::map<int64_t, Shadow> shadows_;
  std::vector<std::string_view> lines_;
  std::unordered_map<std::string_view, uint32_t> numbers_;
};

}  // namespace jax_nki
