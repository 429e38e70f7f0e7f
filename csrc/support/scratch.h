// Temporary memory, which lasts until the end of one instruction.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace jax_nki {

class Scratch {
 public:
  // Room for `n` values, uninitialised.
  template <class T>
  T* Take(int64_t n) {
    if (used_ == slots_.size()) slots_.emplace_back();
    Slot& slot = slots_[used_++];
    const size_t lines = n * sizeof(T) / sizeof(Line) + 1;
    if (slot.capacity < lines) slot = {std::unique_ptr<Line[]>(new Line[lines]), lines};
    return reinterpret_cast<T*>(slot.lines.get());
  }

  void Release() { used_ = 0; }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };

  struct Slot {
    std::unique_ptr<Line[]> lines;
    size_t capacity = 0;
  };

  std::vector<Slot> slots_;
  size_t used_ = 0;
};

}  // namespace jax_nki
