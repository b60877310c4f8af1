// Conversions between floats and small integers, by bit tricks that are cheap on every target.
#pragma once

#include "simd.h"

template <typename T, int N>
struct Rounding {
  using S = Simd<T, N>;
  using Vector = typename S::Vector;
  using Bits = typename S::Bits;

  // Adding this pushes the fraction out of the mantissa and leaves the integer in its low bits.
  static constexpr T shifter = T(uint64_t(3) << (S::mantissa_bits - 1));

  struct Integer {
    Vector value;
    Bits low_bits;  // two's complement; the upper bits are meaningless
  };

  INLINE Integer nearest_to_product(Vector x, T factor) {
    Vector shifted = x * factor + shifter;
    return {shifted - shifter, S::bits(shifted)};
  }

  INLINE Vector to_float(Bits small) { return S::from_bits(small + S::bits(shifter)) - shifter; }

  INLINE Vector power_of_two(Bits exponent) { return S::from_bits((exponent + S::bias) << S::mantissa_bits); }
};
