#include "numerics/operators.h"

#include <cmath>
#include <type_traits>

#include "support/errors.h"
#include "support/simd.h"

namespace jax_nki {
namespace {

// Integer arithmetic is done on this, so that it wraps.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;

float Magnitude(float a) { return std::fabs(a); }
int64_t Magnitude(int64_t a) { return a < 0 ? -static_cast<uint64_t>(a) : a; }

float Raise(float base, float exponent) { return std::pow(base, exponent); }

int64_t Raise(int64_t base, int64_t exponent) {
  if (exponent < 0) return Magnitude(base) != 1 ? 0 : exponent % 2 ? base : 1;
  uint64_t result = 1;
  for (uint64_t square = base; exponent != 0; exponent /= 2, square *= square) {
    if (exponent % 2) result *= square;
  }
  return result;
}

#define OPERATOR(Name, expression)                  \
  struct Name {                                     \
    template <class T>                              \
    T operator()(T a, [[maybe_unused]] T b) const { \
      return expression;                            \
    }                                               \
  }

OPERATOR(Add, Wrapping<T>(a) + Wrapping<T>(b));
OPERATOR(Subtract, Wrapping<T>(a) - Wrapping<T>(b));
OPERATOR(Multiply, (Wrapping<T>(a) * Wrapping<T>(b)));
OPERATOR(Power, Raise(a, b));
// These four give NaN if either operand is NaN.
OPERATOR(Maximum, (a > b) | (a != a) ? a : b);
OPERATOR(Minimum, (a < b) | (a != a) ? a : b);
OPERATOR(AbsMax, (Magnitude(a) > Magnitude(b)) | (a != a) ? a : b);
OPERATOR(AbsMin, (Magnitude(a) < Magnitude(b)) | (a != a) ? a : b);
OPERATOR(Equal, a == b ? T{1} : T{0});
OPERATOR(NotEqual, a != b ? T{1} : T{0});
OPERATOR(Less, a < b ? T{1} : T{0});
OPERATOR(LessEqual, a <= b ? T{1} : T{0});
OPERATOR(Greater, a > b ? T{1} : T{0});
OPERATOR(GreaterEqual, a >= b ? T{1} : T{0});
OPERATOR(LogicalAnd, (a != 0) & (b != 0) ? T{1} : T{0});
OPERATOR(LogicalOr, (a != 0) | (b != 0) ? T{1} : T{0});
OPERATOR(LogicalXor, (a != 0) != (b != 0) ? T{1} : T{0});
OPERATOR(Abs, Magnitude(a));
OPERATOR(Square, Multiply()(a, a));
OPERATOR(Relu, a < 0 ? T{0} : a);
OPERATOR(Bypass, a);
OPERATOR(Rsqrt, 1 / std::sqrt(a));
OPERATOR(Reciprocal, 1 / a);
OPERATOR(BitwiseAnd, (a & b));
OPERATOR(BitwiseOr, a | b);
OPERATOR(BitwiseXor, a ^ b);
OPERATOR(Invert, ~a);
OPERATOR(LeftShift, Wrapping<T>(b) < 64 ? Wrapping<T>(a) << b : 0);
OPERATOR(RightShift, Wrapping<T>(b) < 64 ? Wrapping<T>(a) >> b : 0);

#undef OPERATOR

template <class T, class F>
void Pairwise(const T* a, const T* b, T* out, int64_t n) {
  VectorizedIfFloat<T>([=] { Map(n, F(), out, a, b); });
}

template <class T, class F, bool kReversed>
void ByRow(const T* in, const T* per_row, T* out, int64_t rows, int64_t columns) {
  VectorizedIfFloat<T>([=] {
    for (int64_t row = 0; row < rows; ++row) {
      const auto f = [b = per_row[row]](T a) { return kReversed ? F()(b, a) : F()(a, b); };
      Map(columns, f, out + row * columns, in + row * columns);
    }
  });
}

// Reduces a row through kPartials partial results, so that every CPU adds in the same order.
template <class T, class F>
T FoldRow(const T* in, int64_t n) {
  constexpr int kPartials = 32;
  T total = in[0];
  int64_t i = 1;
  if (std::is_floating_point_v<T> && !std::is_same_v<F, Subtract> && n >= kPartials) {
    T partials[kPartials];
    std::memcpy(partials, in, sizeof(partials));
    for (i = kPartials; i + kPartials <= n; i += kPartials)
      Map(kPartials, F(), partials, partials, in + i);
    Map(kPartials / 2, F(), partials, partials, partials + kPartials / 2);
    Map(kPartials / 4, F(), partials, partials, partials + kPartials / 4);
    total = partials[0];
    for (int part = 1; part < kPartials / 4; ++part) total = F()(total, partials[part]);
  }
  for (; i < n; ++i) total = F()(total, in[i]);
  constexpr bool kIsLogical = std::is_same_v<F, LogicalAnd> || std::is_same_v<F, LogicalOr> ||
                              std::is_same_v<F, LogicalXor>;
  return kIsLogical ? NotEqual()(total, T{0}) : total;  // Even a row of one gives 0 or 1.
}

template <class T, class F>
constexpr Operator<T> Binary(std::string_view name) {
  return {name, Pairwise<T, F>, ByRow<T, F, false>, ByRow<T, F, true>, nullptr};
}

template <class T, class F>
constexpr Operator<T> Reducing(std::string_view name) {
  Operator<T> op = Binary<T, F>(name);
  op.reduce = [](const T* in, T* out, int64_t rows, int64_t columns) {
    VectorizedIfFloat<T>([=] {
      for (int64_t i = 0; i < rows; ++i) out[i] = FoldRow<T, F>(in + i * columns, columns);
    });
  };
  return op;
}

template <class T>
constexpr Operator<T> kArithmetic[] = {
    Reducing<T, Add>("add"),
    Reducing<T, Subtract>("subtract"),
    Reducing<T, Multiply>("multiply"),
    Reducing<T, Maximum>("maximum"),
    Reducing<T, Minimum>("minimum"),
    Reducing<T, LogicalAnd>("logical_and"),
    Reducing<T, LogicalOr>("logical_or"),
    Reducing<T, LogicalXor>("logical_xor"),
    Binary<T, Power>("power"),
    Reducing<T, AbsMax>("abs_max"),
    Reducing<T, AbsMin>("abs_min"),
    Binary<T, Equal>("equal"),
    Binary<T, NotEqual>("not_equal"),
    Binary<T, Less>("less"),
    Binary<T, LessEqual>("less_equal"),
    Binary<T, Greater>("greater"),
    Binary<T, GreaterEqual>("greater_equal"),
    Binary<T, Abs>("abs"),
    Binary<T, Square>("square"),
    Binary<T, Relu>("relu"),
    Binary<T, Bypass>("bypass"),
};

constexpr Operator<float> kFloatOnly[] = {
    Binary<float, Rsqrt>("rsqrt"),
    Binary<float, Reciprocal>("reciprocal"),
};

constexpr Operator<int64_t> kBitwise[] = {
    Reducing<int64_t, BitwiseAnd>("bitwise_and"), Reducing<int64_t, BitwiseOr>("bitwise_or"),
    Reducing<int64_t, BitwiseXor>("bitwise_xor"), Binary<int64_t, Invert>("invert"),
    Binary<int64_t, LeftShift>("left_shift"),     Binary<int64_t, RightShift>("right_shift"),
};

template <class T, size_t kSize>
const Operator<T>* Find(const Operator<T> (&table)[kSize], std::string_view name) {
  for (const Operator<T>& op : table) {
    if (op.name == name) return &op;
  }
  return nullptr;
}

}  // namespace

const Operator<float>& FloatOperator(std::string_view name) {
  const Operator<float>* op = Find(kArithmetic<float>, name);
  if (op == nullptr) op = Find(kFloatOnly, name);
  Require(op != nullptr, "there is no arithmetic operator '", name, "'");
  return *op;
}

const Operator<int64_t>* IntegerOperator(std::string_view name) {
  return Find(kArithmetic<int64_t>, name);
}

const Operator<int64_t>* BitwiseOperator(std::string_view name) { return Find(kBitwise, name); }

}  // namespace jax_nki
