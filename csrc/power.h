// pow as exp(y log |x|). exp magnifies the error of its argument, so the logarithm carries extra precision:
// doubles for float, and pairs of doubles for double.
#pragma once

#include "exponential.h"

template <int N>
struct PrecisePower {
  using S = Simd<double, N>;
  using E = Exponential<double, N>;
  using C = Coefficients<double>;
  using Vector = typename S::Vector;
  using Floats = typename Simd<float, N>::Vector;

  // An unevaluated sum.
  struct Pair {
    Vector head, tail;
  };

  // Exact where `large` is zero or has the larger exponent.
  INLINE Pair sum(Vector large, Vector small) {
    Vector head = large + small;
    return {head, (large - head) + small};
  }

  // Products of half mantissas are exact, with or without a fused multiply-add.
  INLINE Pair halves(Vector x) {
    Vector head = S::from_bits(S::bits(x) >> 27 << 27);
    return {head, x - head};
  }

  INLINE Pair product(Pair a, Pair b) {
    Pair x = halves(a.head), y = halves(b.head);
    Vector head = a.head * b.head;
    Vector error = x.head * y.head - head + x.head * y.tail + x.tail * y.head + x.tail * y.tail;
    return {head, error + a.head * b.tail + a.tail * b.head};
  }

  INLINE Pair quotient(Vector numerator, Pair denominator) {
    Vector head = numerator / denominator.head;
    Pair back = product({head, 0.0}, denominator);
    return {head, (numerator - back.head - back.tail) / denominator.head};
  }

  INLINE Pair log(Vector x) {
    auto [exponent, mantissa] = E::factor(x);
    Vector f = mantissa - 1.0;
    Pair s = quotient(f, sum(2.0, f));
    Pair z = product(s, s);
    Pair factor = sum(2.0 / 3, z.head * S::polynomial(z.head, C::precise_log));
    factor.tail += 0x1p-53 / 3;  // what 2.0 / 3 rounds away
    Pair cubic = product(product(s, z), factor);
    Pair series = sum(2.0 * s.head, cubic.head);
    Pair total = sum(exponent * C::ln2[0], series.head);
    total = sum(total.head, total.tail + series.tail + cubic.tail + 2.0 * s.tail + exponent * C::ln2[1]);
    return {E::with_log_limits(x, total.head), total.tail};
  }

  INLINE Vector of_magnitude(Vector x, Vector y) {
    Pair exponent = product(log(x), {y, 0.0});
    return E::exp(exponent.head, S::select(S::abs(exponent.head) < E::exp_limit, exponent.tail, 0.0));
  }

  INLINE Floats of_magnitude(Floats x, Floats y) {
    Vector exponent = __builtin_convertvector(y, Vector) * E::log(__builtin_convertvector(x, Vector));
    return __builtin_convertvector(E::exp(exponent), Floats);
  }
};

template <typename T, int N>
struct Power {
  using S = Simd<T, N>;
  using Vector = typename S::Vector;

  INLINE Vector pow(Vector x, Vector y) {
    Vector base = S::abs(x), exponent = S::abs(y);
    Vector result = S::select((base == T(1)) | (y == T(0)), T(1), PrecisePower<N>::of_magnitude(base, y));

    // From here up every float is an integer, and from twice this up an even one.
    constexpr T all_integers = T(uint64_t(1) << S::mantissa_bits);
    Vector shift = S::select(exponent < all_integers, all_integers, T(0));
    Vector shifted = exponent + shift;
    auto integral = shifted - shift == exponent;
    auto odd = integral & (exponent < 2 * all_integers) & ((S::bits(shifted) & 1) != 0);

    result = S::select(odd, S::flip_sign(result, S::sign(x)), result);
    return S::select((x < T(0)) & (x > -S::infinity) & ~integral, S::nan, result);
  }
};
