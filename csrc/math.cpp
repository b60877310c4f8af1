// Elementary functions on LANES values of type ELEMENT:
//
//   void adstack_<function>_<TAG>x<LANES>(T* out, const T* a[, const T* b])
//
// Error bounds in ulp, for float and double, with or without a fused multiply-add (tests/native/test_math.py):
//
//   exp 1.5   log 1.5   sin 2.5   cos 2.5   tan 4.5   tanh 3.5   asin 3   acos 2   atan2 2.5   pow 2
//
// Special values are those of C. No input traps or loops. The only branch is to libm, for finite arguments of sin,
// cos and tan beyond 2^13 (float) or 2^23 (double).
#include "exponential.h"
#include "power.h"
#include "trigonometric.h"

using T = ELEMENT;
using S = Simd<T, LANES>;

#define UNARY(Family, name) \
  extern "C" void EXPORTED(name)(T* out, const T* a) { S::store(out, Family<T, LANES>::name(S::load(a))); }

#define BINARY(Family, name)                                       \
  extern "C" void EXPORTED(name)(T* out, const T* a, const T* b) { \
    S::store(out, Family<T, LANES>::name(S::load(a), S::load(b))); \
  }

UNARY(Exponential, exp)
UNARY(Exponential, log)
UNARY(Exponential, tanh)
UNARY(Trigonometric, sin)
UNARY(Trigonometric, cos)
UNARY(Trigonometric, tan)
UNARY(Trigonometric, asin)
UNARY(Trigonometric, acos)
BINARY(Trigonometric, atan2)
BINARY(Power, pow)
