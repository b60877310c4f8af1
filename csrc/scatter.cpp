// base[offsets[lane]] += values[lane] for each set bit of `mask`, in lane order. Unlike a vector scatter, this
// counts every one of a repeated offset.
//
//   void adstack_scatter_[atomic_]add_<f32|f64>_<i32|i64>(T* base, const I* offsets, const T* values, uint64_t mask)
#include "base.h"

template <typename T, typename Offset>
INLINE void scatter_add(T* base, const Offset* offsets, const T* values, uint64_t mask) {
  for (; mask; mask &= mask - 1) {
    int lane = __builtin_ctzll(mask);
    base[offsets[lane]] += values[lane];
  }
}

template <typename T, typename Offset>
INLINE void scatter_atomic_add(T* base, const Offset* offsets, const T* values, uint64_t mask) {
  for (; mask; mask &= mask - 1) {
    int lane = __builtin_ctzll(mask);
    if (values[lane] != 0) __atomic_fetch_add(base + offsets[lane], values[lane], __ATOMIC_RELAXED);
  }
}

#define EXPORT(name, suffix, T, Offset)                                                                               \
  extern "C" NOINLINE void adstack_##name##_##suffix(T* base, const Offset* offsets, const T* values, uint64_t mask) { \
    name(base, offsets, values, mask);                                                                                \
  }

#define EXPORT_ALL_TYPES(name)           \
  EXPORT(name, f32_i32, float, int32_t)  \
  EXPORT(name, f32_i64, float, int64_t)  \
  EXPORT(name, f64_i32, double, int32_t) \
  EXPORT(name, f64_i64, double, int64_t)

EXPORT_ALL_TYPES(scatter_add)
EXPORT_ALL_TYPES(scatter_atomic_add)
