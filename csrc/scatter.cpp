// Atomically, base[offsets[lane]] += values[lane] for each set bit of `mask`, in lane order.
//
//   void adstack_scatter_atomic_add_<f32|f64>_<i32|i64>(T* base, const I* offsets, const T* values, uint64_t mask)
#include "base.h"

#define EXPORT(suffix, T, Offset)                                                                               \
  extern "C" NOINLINE void adstack_scatter_atomic_add_##suffix(T* base, const Offset* offsets, const T* values, \
                                                               uint64_t mask) {                                 \
    for (; mask; mask &= mask - 1) {                                                                            \
      int lane = __builtin_ctzll(mask);                                                                         \
      if (values[lane] != 0) __atomic_fetch_add(base + offsets[lane], values[lane], __ATOMIC_RELAXED);          \
    }                                                                                                           \
  }

EXPORT(f32_i32, float, int32_t)
EXPORT(f32_i64, float, int64_t)
EXPORT(f64_i32, double, int32_t)
EXPORT(f64_i64, double, int64_t)
