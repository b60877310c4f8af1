// The few things that the pool needs from the processor itself.
#pragma once

#include "base.h"

#if defined(__x86_64__)

INLINE void relax() { __builtin_ia32_pause(); }
INLINE uint64_t ticks() { return __builtin_ia32_rdtsc(); }
INLINE uint64_t ticks_per_second() { return 3'000'000'000; }  // near enough for a spin
INLINE uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
INLINE void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(uint32_t(mode)); }

#elif defined(__aarch64__)

INLINE void relax() { __builtin_arm_yield(); }
INLINE uint64_t ticks() { return __builtin_arm_rsr64("cntvct_el0"); }
INLINE uint64_t ticks_per_second() { return __builtin_arm_rsr64("cntfrq_el0"); }
INLINE uint64_t float_mode() { return __builtin_arm_rsr64("fpcr"); }
INLINE void set_float_mode(uint64_t mode) { __builtin_arm_wsr64("fpcr", mode); }

#else
#error "ti_adstack runs on x86-64 and AArch64"
#endif
