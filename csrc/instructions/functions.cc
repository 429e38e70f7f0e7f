// The calls of `nki.language` that a program keeps as single instructions.

#include <cmath>
#include <cstdio>
#include <string>

#include "instructions/whole_tile.h"
#include "program/instruction.h"

namespace jax_nki {
namespace {

// A constant or a tile. Doubles hold every 32-bit integer and every float exactly.
class TileOrConstant {
 public:
  TileOrConstant(const Value& value, const View& like) : size_(like.size()) {
    if (value.is_view()) {
      RequireSameTile(view_.emplace(value.view()), like);
    } else {
      constant_ = value.is_integer() ? static_cast<double>(value.integer()) : value.number();
    }
  }

  double* Values(Core& core) const {
    double* values = core.scratch.Take<double>(size_);
    if (!view_) {
      std::fill_n(values, size_, constant_);
    } else if (view_->dtype->is_integer()) {
      std::copy_n(Load<int64_t>(core, *view_), size_, values);
    } else {
      std::copy_n(Load<float>(core, *view_), size_, values);
    }
    return values;
  }

 private:
  int64_t size_;
  double constant_ = 0;
  std::optional<View> view_;
};

// Rounds to nearest even, and saturates into an integer type.
void StoreRounded(Core& core, const View& dst, const double* values) {
  if (!dst.dtype->is_integer() || dst.dtype->itemsize != 4) {
    float* narrow = core.scratch.Take<float>(dst.size());
    std::copy_n(values, dst.size(), narrow);
    return Store(core, dst, narrow);
  }
  const double low = dst.dtype->family == Family::kSigned ? INT32_MIN : 0, high = low + UINT32_MAX;
  int64_t* whole = core.scratch.Take<int64_t>(dst.size());
  for (int64_t i = 0; i < dst.size(); ++i) {
    whole[i] = std::isnan(values[i]) ? 0 : std::clamp(std::rint(values[i]), low, high);
  }
  Store(core, dst, whole);
}

Handler Unary(const Arguments& args, double (*function)(double)) {
  const View dst = args.view("dst");
  return [=, x = TileOrConstant(args["x"], dst)](Core& core) {
    double* values = x.Values(core);
    std::transform(values, values + dst.size(), values, function);
    StoreRounded(core, dst, values);
  };
}

Handler Binary(const Arguments& args, double (*function)(double, double)) {
  const View dst = args.view("dst");
  return [=, x = TileOrConstant(args["x"], dst), y = TileOrConstant(args["y"], dst)](Core& core) {
    double* values = x.Values(core);
    std::transform(values, values + dst.size(), y.Values(core), values, function);
    StoreRounded(core, dst, values);
  };
}

double Divide(double x, double y) { return x / y; }

double Modulo(double x, double y) {
  const double remainder = std::fmod(x, y);
  if (remainder == 0) return std::copysign(0.0, y);
  return (remainder < 0) != (y < 0) ? remainder + y : remainder;
}

NKI_INSTRUCTION(floor) { return Unary(args, ::floor); }
NKI_INSTRUCTION(ceil) { return Unary(args, ::ceil); }
NKI_INSTRUCTION(trunc) { return Unary(args, ::trunc); }
NKI_INSTRUCTION(sin) { return Unary(args, ::sin); }
NKI_INSTRUCTION(cos) { return Unary(args, ::cos); }
NKI_INSTRUCTION(tan) { return Unary(args, ::tan); }
NKI_INSTRUCTION(divide) { return Binary(args, Divide); }
NKI_INSTRUCTION(mod) { return Binary(args, Modulo); }
NKI_INSTRUCTION(fmod) { return Binary(args, ::fmod); }

// Uses the fewest digits that read back as the same float.
std::string Format(float value) {
  char text[32];
  for (int digits = 6; digits <= 9; ++digits) {
    std::snprintf(text, sizeof(text), "%.*g", digits, std::isnan(value) ? NAN : value);
    if (std::strtof(text, nullptr) == value) break;
  }
  return text;
}

std::string Format(int64_t value) { return std::to_string(value); }

// Nested brackets, as NumPy prints, with a line for each position of the outer dimensions.
template <class T>
void AppendNested(std::string& text, const std::vector<Dim>& dims, const T* values, int64_t size) {
  const auto boundaries_at = [&](int64_t i) {
    size_t depth = 0;
    for (auto dim = dims.rbegin(); dim != dims.rend() && i % dim->count == 0; ++dim, ++depth) {
      i /= dim->count;
    }
    return depth;
  };
  for (int64_t i = 0; i < size; ++i) {
    const size_t opened = boundaries_at(i);
    if (opened > 0) text += "\n" + std::string(dims.size() - opened, ' ');
    text += opened > 0 ? std::string(opened, '[') : " ";
    text += Format(values[i]) + std::string(boundaries_at(i + 1), ']');
  }
}

NKI_INSTRUCTION(device_print) {
  const View tensor = args.view("tensor");
  return [=, prefix = args["print_prefix"].text()](Core& core) {
    std::string text(prefix);
    const std::vector<Dim>& dims = tensor.layout->dims;
    if (tensor.dtype->family == Family::kFloat) {
      AppendNested(text, dims, Load<float>(core, tensor), tensor.size());
    } else if (tensor.dtype->is_integer()) {
      AppendNested(text, dims, Load<int64_t>(core, tensor), tensor.size());
    } else {
      AppendNested(text, dims, LoadBits(core, tensor), tensor.size());
    }
    // One write, so that devices do not interleave.
    text += "\n";
    std::fwrite(text.data(), 1, text.size(), stdout);
    std::fflush(stdout);
  };
}

}  // namespace
}  // namespace jax_nki
