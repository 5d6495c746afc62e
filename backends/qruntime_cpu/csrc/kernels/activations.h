// Activation functions, to within a few fp32 roundings.
#pragma once

#include "kernels/convert.h"

namespace qruntime::ISA {

// The first coefficient is that of the highest power.
template <int Count>
INLINE Floats polynomial(Floats x, const float (&coefficients)[Count]) {
  Floats sum = splat(coefficients[0]);
  UNROLL
  for (int i = 1; i < Count; ++i) sum = fma(sum, x, splat(coefficients[i]));
  return sum;
}

// e^x = 2^n * e^r, with |r| at most ln(2) / 2. Results below 2^-125 are zero.
INLINE Floats exp(Floats x) {
  constexpr float kLowest = -86.5f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kTaylor[] = {1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  const Floats bounded = clamp(x, kLowest, 89);
  const Ints n = round_to_ints(bounded * kLog2E);
  const Floats r = fma(to_floats(n), splat(-kLn2Low), fma(to_floats(n), splat(-kLn2High), bounded));
  const Floats half_power = (Floats)(((Words)n + 126) << 23);  // 2^128 itself is not a float.
  return x < kLowest ? Floats{} : polynomial(r, kTaylor) * 2 * half_power;
}

// 2^x for x up to 127. Results below 2^-126 are zero.
INLINE Floats exp2(Floats x) {
  // Interpolates 2^r at the Chebyshev points of [-1/2, 1/2], with a relative error of 1e-7.
  constexpr float kFit[] = {1.33908633e-3f, 9.67603192e-3f, 5.55035711e-2f, 0.240221075f, 0.693147188f, 1.00000008f};
  const Floats bounded = max(x, splat(-127));
  const Ints n = round_to_ints(bounded);
  return polynomial(bounded - to_floats(n), kFit) * (Floats)(((Words)n + 127) << 23);
}

INLINE Floats gelu(Floats x) {
  // 2 to this power is the normal distribution's tail beyond z, to within 3e-8.
  constexpr float kFit[] = {-1.66225084e-6f, 2.59732606e-5f, -1.25871404e-4f, -2.73488287e-4f, 7.22848065e-3f,
                            -5.26002944e-2f, -0.459177226f,  -1.15110862f,    -0.99999994f};
  const Floats z = min(max(x, -x), splat(16));
  return fma(-z, exp2(polynomial(z, kFit)), max(x, Floats{}));
}

INLINE Floats activate(Activation activation, Floats x) {
  const auto times_sigmoid = [x](Floats y) { return x / (1 + exp(-y)); };
  switch (activation) {
    case Activation::kSilu:
      return times_sigmoid(x);
    case Activation::kQuickGelu:
      return times_sigmoid(x * 1.702f);
    case Activation::kGeluTanh:  // (1 + tanh(y)) / 2 is sigmoid(2 y).
      return times_sigmoid(x * fma(x * x, splat(0.044715f), splat(1)) * 1.59576912f);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kRelu:
      return max(x, Floats{});
    default:
      return x;
  }
}

template <class Function>
INLINE void with_activation(Activation activation, Function function) {
  with_constant<Activation::kSilu, Activation::kGelu, Activation::kGeluTanh, Activation::kQuickGelu, Activation::kRelu,
                Activation::kNone>(activation, function);
}

// log(1 + t) for t in [0, 1], from the series of 2 * atanh(s), where s = t / (2 + t) is at most 1/3.
INLINE Floats log1p(Floats t) {
  constexpr float kSeries[] = {2 / 13.f, 2 / 11.f, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2};
  const Floats s = t / (2 + t);
  return s * polynomial(s * s, kSeries);
}

INLINE Floats tanh(Floats x) {
  // Near zero, the quotient would lose its leading bits.
  constexpr float kTaylor[] = {62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1};
  return max(x, -x) < 0.25f ? x * polynomial(x * x, kTaylor) : 1 - 2 / (1 + exp(x + x));
}

// With those that no matmul's epilogue takes.
INLINE Floats activate_any(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kRelu2:
      return max(x, Floats{}) * max(x, Floats{});
    case Activation::kSigmoid:
      return 1 / (1 + exp(-x));
    case Activation::kSoftplus:
      return max(x, Floats{}) + log1p(exp(min(x, -x)));
    case Activation::kTanh:
      return tanh(x);
    case Activation::kSignedSqrt: {
      const Floats root = square_root(max(x, -x));
      return x < 0 ? -root : root;
    }
    case Activation::kRelu6:
      return clamp(x, 0, 6);
    case Activation::kHardsigmoid:
      return clamp(x + 3, 0, 6) * (1 / 6.f);
    case Activation::kHardswish:
      return x * clamp(x + 3, 0, 6) * (1 / 6.f);
    default:
      return activate(activation, x);
  }
}

NOINLINE inline void gate(Activation activation, const float* gate, const float* up, float* to, int64_t count) {
  constexpr int kTogether = 4;  // Each vector is one long chain of steps.
  int64_t i = 0;
  with_activation(activation, [&](auto known) {
    for (; i + kTogether * kLanes <= count; i += kTogether * kLanes) {
      Floats active[kTogether];
      UNROLL
      for (int v = 0; v < kTogether; ++v) active[v] = activate(known, load<Floats>(gate + i + v * kLanes));
      UNROLL
      for (int v = 0; v < kTogether; ++v) {
        store(to + i + v * kLanes, up ? active[v] * load<Floats>(up + i + v * kLanes) : active[v]);
      }
    }
  });
  for (; i < count; i += kLanes) {
    const Floats active = activate_any(activation, load_some(gate + i, count - i));
    store_some(to + i, up ? active * load_some(up + i, count - i) : active, count - i);
  }
}

inline void add_scaled(const float* base, const float* values, float factor, float* to, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Floats scaled = load<Floats>(values + i) * factor;
    store(to + i, base ? load<Floats>(base + i) + scaled : scaled);
  }
  for (; i < count; ++i) to[i] = base ? base[i] + values[i] * factor : values[i] * factor;
}

}  // namespace qruntime::ISA
