// What the standard headers would give: the helpers are built without any.
#pragma once

using int32_t = __INT32_TYPE__;
using int64_t = __INT64_TYPE__;
using uint32_t = __UINT32_TYPE__;
using uint64_t = __UINT64_TYPE__;

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))

template <typename To, typename From>
INLINE To bit_cast(From value) {
  return __builtin_bit_cast(To, value);
}
