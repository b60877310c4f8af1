// exp, tanh and log.
#pragma once

#include "coefficients.h"
#include "rounding.h"

template <typename T, int N>
struct Exponential {
  using S = Simd<T, N>;
  using R = Rounding<T, N>;
  using C = Coefficients<T>;
  using Vector = typename S::Vector;
  using Bits = typename S::Bits;

  // Past this magnitude exp is 0 or infinite.
  static constexpr T exp_limit = sizeof(T) == 4 ? 105 : 746;

  // exp(x) = 2^exponent * (1 + excess)
  struct Scaled {
    Bits exponent;
    Vector excess;
  };

  // `tail` is a correction below the last bit of x. Adding the default, -0, compiles to nothing.
  INLINE Scaled scaled_exp(Vector x, Vector tail = T(-0.0)) {
    auto k = R::nearest_to_product(x, T(1.4426950408889634));
    Vector r = k.value * -C::ln2[0] + x;
    r = k.value * -C::ln2[1] + r;
    r += tail;
    return {k.low_bits, (r * r) * S::polynomial(r, C::exp) + r};
  }

  INLINE Vector exp(Vector x, Vector tail = T(-0.0)) {
    auto [exponent, excess] = scaled_exp(S::at_least(S::at_most(x, exp_limit), -exp_limit), tail);
    // Each half of the exponent is in range, so the last product overflows or underflows as it should.
    Bits half = exponent >> 1;
    return (T(1) + excess) * R::power_of_two(half) * R::power_of_two(exponent - half);
  }

  // tanh |x| = e / (e + 2) with e = exp(2|x|) - 1, which is formed without cancellation.
  INLINE Vector tanh(Vector x) {
    constexpr T saturated = 20;
    auto [exponent, excess] = scaled_exp(T(2) * S::at_most(S::abs(x), saturated));
    Vector scale = R::power_of_two(exponent);
    Vector e = scale * excess + (scale - T(1));
    return S::flip_sign(e / (e + T(2)), S::sign(x));
  }

  // x = 2^exponent * mantissa, with the mantissa between sqrt(1/2) and sqrt(2)
  struct Factored {
    Vector exponent, mantissa;
  };

  INLINE Factored factor(Vector x) {
    constexpr auto implicit_bit = typename S::Unsigned(1) << S::mantissa_bits;
    auto subnormal = x < S::from_bits(implicit_bit);
    Bits normal = S::bits(S::select(subnormal, x * T(implicit_bit), x));
    Bits lowest = S::bits(T(0.7071067811865476));
    Bits carried = normal + (S::bits(T(1)) - lowest);
    Vector bias = S::select(subnormal, T(S::bias + S::mantissa_bits), T(S::bias));
    return {R::to_float(carried >> S::mantissa_bits) - bias, S::from_bits((carried & (implicit_bit - 1)) + lowest)};
  }

  // Replaces the logarithm of every x that is not positive and finite.
  INLINE Vector with_log_limits(Vector x, Vector logarithm) {
    logarithm = S::select(x < S::infinity, logarithm, x);
    return S::select(x == T(0), -S::infinity, S::select(x < T(0), S::nan, logarithm));
  }

  // log(1 + f) = 2 atanh(s) with s = f / (2 + f). Writing 2s as f - s f keeps the leading term exact.
  INLINE Vector log(Vector x) {
    auto [exponent, mantissa] = factor(x);
    Vector f = mantissa - T(1);
    Vector s = f / (mantissa + T(1));
    Vector z = s * s;
    Vector small_terms = s * (z * S::polynomial(z, C::log) - f) + exponent * C::ln2[1];
    return with_log_limits(x, exponent * C::ln2[0] + (f + small_terms));
  }
};
