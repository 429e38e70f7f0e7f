#include "program/arguments.h"

#include "memory/memref.h"
#include "support/errors.h"

namespace jax_nki {
namespace {

template <class T>
const T& Get(const Value& value, std::string_view kind) {
  const T* content = std::get_if<T>(&value.content);
  Require(content != nullptr, value.name, " is not ", kind);
  return *content;
}

}  // namespace

int64_t Value::integer() const { return Get<int64_t>(*this, "an integer"); }

float Value::number() const {
  return is_integer() ? static_cast<float>(integer())
                      : static_cast<float>(Get<double>(*this, "a number"));
}

bool Value::flag() const { return !is_none() && integer() != 0; }

std::string_view Value::text() const {
  return is_none() ? std::string_view() : Get<std::string_view>(*this, "text");
}

Register Value::reg() const { return Get<Register>(*this, "a register"); }

Scalar Value::scalar() const { return is_integer() ? Scalar(integer()) : Scalar(reg()); }

const View& Value::view() const { return Get<View>(*this, "a view"); }

std::optional<View> Value::optional_view() const {
  return is_none() ? std::nullopt : std::optional(view());
}

const Value::List& Value::list() const { return Get<List>(*this, "a list"); }

const Value::List& Value::list(size_t size) const {
  Require(list().size() == size, name, " does not have ", size, " entries");
  return list();
}

uint64_t Value::bits(const DType& dtype) const {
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

const Value& Arguments::operator[](std::string_view name) const {
  for (const Value& value : values) {
    if (value.name == name) return value;
  }
  Throw<Malformed>(name, " is missing");
}

Register Arguments::result() const {
  Require(returned.has_value(), "it has no register for its result");
  return *returned;
}

int64_t Arguments::jump_target(std::string_view name) const {
  const int64_t target = (*this)[name].integer();
  Require(0 <= target && target <= code_size, name, " jumps outside the program");
  return target;
}

}  // namespace jax_nki
