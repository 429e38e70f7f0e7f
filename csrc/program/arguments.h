// The decoded arguments of one instruction, by the names of its Python description.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include "memory/memref.h"
#include "memory/view.h"
#include "support/errors.h"

namespace jax_nki {

// Asking for a kind of value that it does not hold is an error.
struct Value {
  using List = std::vector<Value>;

  std::string_view name;
  std::variant<std::monostate, int64_t, double, std::string_view, Register, View, List> content;

  bool is_none() const { return std::holds_alternative<std::monostate>(content); }
  bool is_integer() const { return std::holds_alternative<int64_t>(content); }
  bool is_view() const { return std::holds_alternative<View>(content); }

  int64_t integer() const { return Get<int64_t>("an integer"); }
  bool flag() const { return !is_none() && integer() != 0; }
  Register reg() const { return Get<Register>("a register"); }
  Scalar scalar() const { return is_integer() ? Scalar(integer()) : Scalar(reg()); }
  const View& view() const { return Get<View>("a view"); }
  std::optional<View> optional_view() const { return is_none() ? std::optional<View>() : view(); }
  const List& list() const { return Get<List>("a list"); }

  // Operators and the members of enums arrive as their names. None gives an empty string.
  std::string_view text() const { return is_none() ? "" : Get<std::string_view>("text"); }

  float number() const {
    return is_integer() ? static_cast<float>(integer())
                        : static_cast<float>(Get<double>("a number"));
  }

  const List& list(size_t size) const {
    Require(list().size() == size, name, " does not have ", size, " entries");
    return list();
  }

  // A constant as one element of `dtype`. An int goes into an integer type exactly, or wraps.
  uint64_t bits(const DType& dtype) const {
    uint64_t bits = 0;
    const MemRef element = MemRef::Dense(&bits, dtype, 1);
    if (dtype.family == Family::kPacked) {
      Require(number() == 0, name, " is not 0, the only constant of a packed type");
    } else if (is_integer() && dtype.is_integer()) {
      const int64_t value = integer();
      Write(element, 0, 1, &value);
    } else {
      const float value = number();
      Write(element, 0, 1, &value);
    }
    return bits;
  }

 private:
  template <class T>
  const T& Get(const char* kind) const {
    Require(std::holds_alternative<T>(content), name, " is not ", kind);
    return std::get<T>(content);
  }
};

struct Arguments {
  Value::List values;
  std::optional<Register> returned;
  int64_t code_size;     // How many instructions the core has.
  int64_t position = 0;  // Which of them this is.

  const View& view(std::string_view name) const { return (*this)[name].view(); }

  const Value* find(std::string_view name) const {
    for (const Value& value : values) {
      if (value.name == name) return &value;
    }
    return nullptr;
  }

  const Value& operator[](std::string_view name) const {
    if (const Value* value = find(name)) return *value;
    Throw<Malformed>(name, " is missing");
  }

  Register result() const {
    Require(returned.has_value(), "it has no register for its result");
    return *returned;
  }

  int64_t jump_target(std::string_view name) const {
    const int64_t target = (*this)[name].integer();
    Require(0 <= target && target <= code_size, name, " jumps outside the program");
    return target;
  }
};

}  // namespace jax_nki
