// The two ways in which running a program can fail.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace jax_nki {

// The program, or the buffers that came with it, could not have been made by the Python side.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The kernel did something wrong with the data it was given. The message holds the values and the
// remedy; the machine adds the kernel's name and line.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void Append(std::string& text, std::string_view part) { text += part; }
inline void Append(std::string& text, int64_t part) { text += std::to_string(part); }

template <class... Parts>
std::string Concat(const Parts&... parts) {
  std::string text;
  (Append(text, parts), ...);
  return text;
}

template <class Error, class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void Throw(const Parts&... parts) {
  throw Error(Concat(parts...));
}

template <class... Parts>
void Require(bool condition, const Parts&... parts) {
  if (!condition) Throw<Malformed>(parts...);
}

}  // namespace jax_nki
