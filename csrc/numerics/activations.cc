// The unary functions of the scalar engine, as loops.

#include <cmath>
#include <utility>

#include "numerics/operators.h"
#include "support/errors.h"
#include "support/simd.h"

namespace jax_nki {
namespace {

float PowerOfTwo(int32_t exponent) {
  return BitCast<float>(static_cast<uint32_t>(exponent + 127) << 23);
}

// exp(x) = 2**n * exp(r), with |r| <= log(2) / 2 and a Taylor series for exp(r).
float Exp(float x) {
  // Masked attention scores land here, and an underflowing product is slow on x86.
  const bool is_zero = x < -104.0f;
  const float bounded = is_zero ? 0.0f : x > 89.0f ? 89.0f : x;
  constexpr float kRounder = 12582912.0f;  // 1.5 * 2**23: adding it leaves an integer.
  const float shifted = bounded * 1.44269504f + kRounder;
  const float n = shifted - kRounder;
  // log(2) is in two parts, so that the first product is exact.
  const float r = bounded - n * 0.693145752f - n * 1.42860677e-6f;
  float series = r * (1.0f / 5040) + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * (r * r) + r + 1.0f;
  // Two factors, since 2**n alone may not be a normal float.
  const int32_t exponent = BitCast<uint32_t>(shifted) - BitCast<uint32_t>(kRounder);
  const int32_t half = exponent >> 1;
  return is_zero ? 0.0f : series * PowerOfTwo(half) * PowerOfTwo(exponent - half);
}

float Sigmoid(float x) {
  const float small = Exp(-std::fabs(x));
  return (x < 0 ? small : 1.0f) / (1.0f + small);
}

float Tanh(float x) {
  // Near zero, where the exponential form cancels, Lambert's continued fraction.
  const float s = x * x;
  const float near = x - x * (s * (315.0f + s * 14.0f) / (945.0f + s * (420.0f + s * 15.0f)));
  const float small = Exp(-2.0f * std::fabs(x));
  const float far = std::copysign((1.0f - small) / (1.0f + small), x);
  return s < 0.3f ? std::copysign(near, x) : far;
}

constexpr float kSqrtHalf = 0.707106781f;
constexpr float kInverseSqrtPi = 0.564189584f;
constexpr float kGeluSlope = 1.702f;

float NormalCdf(float x) { return 0.5f * std::erfc(-x * kSqrtHalf); }
float Copy(float x) { return x; }
float Square(float x) { return x * x; }
float Relu(float x) { return x < 0 ? 0.0f : x; }
float Silu(float x) { return x * Sigmoid(x); }
float SiluDx(float x) { return Sigmoid(x) * (1.0f + x * Sigmoid(-x)); }
float Gelu(float x) { return x * NormalCdf(x); }
float GeluDx(float x) { return NormalCdf(x) + x * Exp(-0.5f * x * x) * kSqrtHalf * kInverseSqrtPi; }
// (1 + tanh(y)) / 2 is sigmoid(2 * y).
float GeluByTanh(float x) { return x * Sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }
float GeluBySigmoid(float x) { return x * Sigmoid(kGeluSlope * x); }
float GeluBySigmoidDx(float x) { return SiluDx(kGeluSlope * x); }
float Softplus(float x) { return Relu(x) + std::log1p(Exp(-std::fabs(x))); }
float Mish(float x) { return x * Tanh(Softplus(x)); }
float Erf(float x) { return std::erf(x); }
float ErfDx(float x) { return 2.0f * kInverseSqrtPi * Exp(-x * x); }
float Log(float x) { return std::log(x); }
float Log1p(float x) { return std::log1p(x); }
float Sin(float x) { return std::sin(x); }
float Arctan(float x) { return std::atan(x); }
float Sqrt(float x) { return std::sqrt(x); }
float Rsqrt(float x) { return 1.0f / std::sqrt(x); }
float Reciprocal(float x) { return 1.0f / x; }
float Sign(float x) { return x > 0 ? 1.0f : x < 0 ? -1.0f : x == 0 ? 0.0f : x; }
float Abs(float x) { return std::fabs(x); }

template <float (*kFunction)(float)>
void Vector(const float* in, float* out, int64_t n) {
  VectorMap(n, [](float x) { return kFunction(x); }, out, in);
}

// For functions that call libm.
template <float (*kFunction)(float)>
void OneByOne(const float* in, float* out, int64_t n) {
  for (int64_t i = 0; i < n; ++i) out[i] = kFunction(in[i]);
}

constexpr std::pair<std::string_view, Activation> kActivations[] = {
    {"copy", Vector<Copy>},
    {"square", Vector<Square>},
    {"relu", Vector<Relu>},
    {"prelu", Vector<Relu>},  // Its slope is 0 unless an instruction takes one.
    {"sigmoid", Vector<Sigmoid>},
    {"silu", Vector<Silu>},
    {"silu_dx", Vector<SiluDx>},
    {"tanh", Vector<Tanh>},
    {"exp", Vector<Exp>},
    {"gelu_apprx_tanh", Vector<GeluByTanh>},
    {"gelu_apprx_sigmoid", Vector<GeluBySigmoid>},
    {"gelu_apprx_sigmoid_dx", Vector<GeluBySigmoidDx>},
    {"erf_dx", Vector<ErfDx>},
    {"sqrt", Vector<Sqrt>},
    {"rsqrt", Vector<Rsqrt>},
    {"reciprocal", Vector<Reciprocal>},
    {"sign", Vector<Sign>},
    {"abs", Vector<Abs>},
    {"gelu", OneByOne<Gelu>},
    {"gelu_dx", OneByOne<GeluDx>},
    {"softplus", OneByOne<Softplus>},
    {"mish", OneByOne<Mish>},
    {"erf", OneByOne<Erf>},
    {"log", OneByOne<Log>},
    {"log1p", OneByOne<Log1p>},
    {"sin", OneByOne<Sin>},
    {"arctan", OneByOne<Arctan>},
};

}  // namespace

Activation ActivationNamed(std::string_view name) {
  for (const auto& [each, function] : kActivations) {
    if (each == name) return function;
  }
  Throw<Malformed>("there is no activation '", name, "'");
}

}  // namespace jax_nki
