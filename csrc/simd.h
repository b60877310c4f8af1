// Vectors of any lane count, and the operations on them that clang has no operator for.
#pragma once

#include "base.h"

// Fuse a * b + c only as written, so that results depend neither on the lane count nor on inlining.
#pragma clang fp contract(on)

// adstack_<name>_<TAG>x<LANES>. setup.py defines ELEMENT, TAG and LANES for each module.
#define EXPORTED(name) EXPANDED_NAME(name, TAG, LANES)
#define EXPANDED_NAME(name, tag, lanes) PASTED_NAME(name, tag, lanes)
#define PASTED_NAME(name, tag, lanes) adstack_##name##_##tag##x##lanes

template <typename T, int N>
using VectorOf = T __attribute__((ext_vector_type(N)));

// Clang 13 has no element-wise builtins, so this names the LLVM intrinsic. That takes an ABI which passes every
// vector by value, and is why setup.py compiles these modules for a neutral target.
#define DECLARE_SQRT(N)                                                             \
  VectorOf<float, N> vector_sqrt(VectorOf<float, N>) __asm("llvm.sqrt.v" #N "f32"); \
  VectorOf<double, N> vector_sqrt(VectorOf<double, N>) __asm("llvm.sqrt.v" #N "f64");
DECLARE_SQRT(1) DECLARE_SQRT(2) DECLARE_SQRT(4) DECLARE_SQRT(8) DECLARE_SQRT(16) DECLARE_SQRT(32) DECLARE_SQRT(64)

template <typename T>
struct Format;

template <>
struct Format<float> {
  using Unsigned = uint32_t;
  static constexpr int mantissa_bits = 23;
  static constexpr int bias = 127;
};

template <>
struct Format<double> {
  using Unsigned = uint64_t;
  static constexpr int mantissa_bits = 52;
  static constexpr int bias = 1023;
};

template <typename T, int N>
struct Simd : Format<T> {
  using Unsigned = typename Format<T>::Unsigned;
  using Vector = VectorOf<T, N>;
  using Bits = VectorOf<Unsigned, N>;
  using Mask = decltype(Vector() < Vector());

  static constexpr Unsigned sign_bit = Unsigned(1) << (8 * sizeof(T) - 1);
  static constexpr T infinity = __builtin_inff();
  static constexpr T nan = __builtin_nanf("");

  INLINE Vector load(const T* source) {
    Vector value;
    __builtin_memcpy(&value, source, sizeof value);
    return value;
  }

  INLINE void store(T* destination, Vector value) { __builtin_memcpy(destination, &value, sizeof value); }

  INLINE Bits bits(Vector x) { return (Bits)x; }
  INLINE Vector from_bits(Bits x) { return (Vector)x; }
  INLINE Vector select(Mask mask, Vector chosen, Vector otherwise) { return mask ? chosen : otherwise; }

  INLINE Vector abs(Vector x) { return from_bits(bits(x) & ~sign_bit); }
  INLINE Bits sign(Vector x) { return bits(x) & sign_bit; }
  INLINE Vector flip_sign(Vector x, Bits sign) { return from_bits(bits(x) ^ sign); }

  // Both keep a NaN in x.
  INLINE Vector at_most(Vector x, Vector limit) { return select(limit < x, limit, x); }
  INLINE Vector at_least(Vector x, Vector limit) { return select(limit > x, limit, x); }

  // Coefficients run from the highest power down.
  template <int Count>
  INLINE Vector polynomial(Vector x, const T (&coefficients)[Count]) {
    Vector sum = coefficients[0];
#pragma unroll
    for (int i = 1; i < Count; ++i) sum = sum * x + coefficients[i];
    return sum;
  }

  INLINE Vector sqrt(Vector x) { return vector_sqrt(x); }

  // LLVM turns this comparison of one wide integer into a test of the mask register.
  INLINE bool any(Mask mask) {
    return bit_cast<unsigned _ExtInt(8 * N)>(__builtin_convertvector(mask, VectorOf<char, N>)) != 0;
  }
};
