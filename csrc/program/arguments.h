// The decoded arguments of one instruction, by the names of its Python description.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "memory/view.h"

namespace jax_nki {

// Asking for a kind of value that it does not hold is an error.
struct Value {
  using List = std::vector<Value>;

  std::string_view name;
  std::variant<std::monostate, int64_t, double, std::string_view, Register, View, List> content;

  bool is_none() const { return std::holds_alternative<std::monostate>(content); }
  bool is_integer() const { return std::holds_alternative<int64_t>(content); }
  bool is_view() const { return std::holds_alternative<View>(content); }

  int64_t integer() const;
  float number() const;
  bool flag() const;              // False for None.
  std::string_view text() const;  // Also an operator's or a member's name; empty for None.
  Register reg() const;
  Scalar scalar() const;
  const View& view() const;
  std::optional<View> optional_view() const;
  const List& list() const;
  const List& list(size_t size) const;

  // A constant as one element of `dtype`. An int goes into an integer type exactly, or wraps.
  uint64_t bits(const DType& dtype) const;
};

struct Arguments {
  Value::List values;
  std::optional<Register> returned;
  int64_t code_size;     // How many instructions the core has.
  int64_t position = 0;  // Which of them this is.

  const Value& operator[](std::string_view name) const;
  const View& view(std::string_view name) const { return (*this)[name].view(); }
  Register result() const;
  int64_t jump_target(std::string_view name) const;
};

}  // namespace jax_nki
