// The compiler-runtime routines that LLVM calls for operations the target lacks. A Python process need not
// export them, and older systems do not have them at all.
#include "base.h"

template <typename T>
INLINE T integer_power(T base, int32_t exponent) {
  T result = 1;
  for (int32_t rest = exponent; rest != 0; rest /= 2, base *= base) {
    if (rest & 1) result *= base;
  }
  return exponent < 0 ? 1 / result : result;
}

extern "C" float __powisf2(float base, int32_t exponent) { return integer_power(base, exponent); }
extern "C" double __powidf2(double base, int32_t exponent) { return integer_power(base, exponent); }

#if defined(__x86_64__)

// A half travels in the low 16 bits of an SSE register. Clang 13 has no such type, so a float stands in.
using Half = float;

constexpr uint32_t half_sign = 0x8000, half_infinity = 0x7c00, half_nan = 0x7e00, half_smallest_normal = 0x400;

extern "C" float __extendhfsf2(Half half) {
  uint32_t bits = bit_cast<uint32_t>(half), magnitude = bits & (half_sign - 1);
  uint32_t rebias = magnitude >= half_infinity ? 255 - 31 : 127 - 15;
  float size = magnitude < half_smallest_normal ? float(magnitude) * 0x1p-24f
                                                : bit_cast<float>((magnitude << 13) + (rebias << 23));
  return bits & half_sign ? -size : size;
}

extern "C" double __extendhfdf2(Half half) { return __extendhfsf2(half); }

INLINE uint32_t nearest_half(double size) {
  if (size != size) return half_nan;
  if (size >= 0x1p16) return half_infinity;
  uint64_t exponent = bit_cast<uint64_t>(size < 0x1p-14 ? 0x1p-14 : size) >> 52;
  // The last bit of this sum weighs as much as the last bit of the half, so the addition does the rounding.
  double sum = size + bit_cast<double>((exponent + 52 - 10) << 52);
  return uint32_t((exponent - (1023 - 14)) << 10) + uint32_t(bit_cast<uint64_t>(sum));
}

extern "C" Half __truncdfhf2(double x) {
  return bit_cast<Half>(nearest_half(__builtin_fabs(x)) | (__builtin_signbit(x) ? half_sign : 0));
}

extern "C" Half __truncsfhf2(float x) { return __truncdfhf2(x); }

#endif

#if defined(_WIN32)

// The C runtime that Python and Taichi share has `printf` only in its headers. The one that a search of the process
// would find is msvcrt.dll's, which has its own buffer and its own formats.
extern "C" void* __acrt_iob_func(uint32_t stream);
extern "C" int __stdio_common_vfprintf(uint64_t options, void* file, const char* format, void* locale,
                                       __builtin_va_list arguments);

extern "C" int printf(const char* format, ...) {
  constexpr uint32_t standard_output = 1;
  constexpr uint64_t standard_rounding = 1 << 5;
  __builtin_va_list arguments;
  __builtin_va_start(arguments, format);
  int length = __stdio_common_vfprintf(standard_rounding, __acrt_iob_func(standard_output), format, nullptr, arguments);
  __builtin_va_end(arguments);
  return length;
}

#endif
