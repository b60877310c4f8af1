// A work-sharing pool. Python starts the helper threads (threads.py), which then stay in here, asleep or awake.
//
// The caller takes slots like any helper and waits only for slots that are already running, so a helper that is
// asleep or has no core costs parallelism and nothing else.
//
// Two edges order all plain memory, on Arm as on x86. Storing `claims` releases the job and the caller's writes to
// whoever claims a slot, and adding to `finished` releases a helper's writes to the caller. `claims` and `is_asleep` are
// each stored and the other then loaded in sequential consistency, so a new job and a helper going to sleep cannot
// both miss each other.
#include "cpu.h"

using Task = void (*)(void* env, int32_t slot);

// A helper sleeps on one of Python's own locks, which are portable and need no GIL.
struct Helper {
  void* lock;
  uint64_t is_asleep;
};

constexpr uint32_t most_helpers = 1023;

// threads.py allocates it, zeroed, and mirrors its layout.
struct Pool {
  int32_t (*acquire)(void* lock, int32_t wait);
  void (*release)(void* lock);
  uint64_t wanted_helpers;
  char python_line[40];

  uint64_t claims;  // the number of slots in the upper half, the next free slot in the lower
  Task task;
  void* env;
  uint64_t float_mode;
  char job_line[64];

  int32_t finished;  // slots completed by helpers
  bool busy;
  char completion_line[88];

  Helper helpers[most_helpers];
};

static_assert(sizeof(Pool) == 256 + 16 * most_helpers);

constexpr int32_t no_slot = -1;
constexpr uint64_t idle_spins_per_second = 10'000;
constexpr uint64_t unbroken_spins_per_second = 200'000;

#if defined(_WIN32)
extern "C" int32_t SwitchToThread();
INLINE void yield_core() { SwitchToThread(); }
#else
extern "C" int32_t sched_yield();
INLINE void yield_core() { sched_yield(); }
#endif

// After a few microseconds of waiting, the thread that is waited for may be one that needs this very core.
INLINE void wait_a_little(uint64_t since) {
  if (ticks() - since < ticks_per_second() / unbroken_spins_per_second) relax();
  else yield_core();
}

INLINE bool has_free_slot(uint64_t claims) { return uint32_t(claims) < claims >> 32; }

// A claimed slot keeps its job open, so the job's fields are safe to read afterwards, and only afterwards.
INLINE int32_t claim(Pool* pool) {
  uint64_t claims = __atomic_load_n(&pool->claims, __ATOMIC_RELAXED);
  while (has_free_slot(claims)) {
    if (__atomic_compare_exchange_n(&pool->claims, &claims, claims + 1, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
      return int32_t(claims);
  }
  return no_slot;
}

// Whoever clears the flag has woken the helper.
INLINE bool clear_sleep(Helper* helper) {
  return __atomic_load_n(&helper->is_asleep, __ATOMIC_SEQ_CST) &&
         __atomic_exchange_n(&helper->is_asleep, 0, __ATOMIC_SEQ_CST);
}

// Runs task(env, slot) once for each slot in [0, slots), and returns when all have finished.
extern "C" void adstack_pool_run(Pool* pool, Task task, void* env, int32_t slots) {
  if (slots <= 1 || __atomic_exchange_n(&pool->busy, true, __ATOMIC_ACQUIRE)) {
    for (int32_t slot = 0; slot < slots; ++slot) task(env, slot);
    return;
  }
  pool->task = task;
  pool->env = env;
  pool->float_mode = float_mode();
  __atomic_store_n(&pool->finished, 0, __ATOMIC_RELAXED);
  // Slot 0 is the caller's, so that its data stays in one core's cache from launch to launch.
  __atomic_store_n(&pool->claims, uint64_t(slots) << 32 | 1, __ATOMIC_SEQ_CST);
  for (uint64_t k = 0; k < pool->wanted_helpers && k + 1 < uint64_t(slots); ++k) {
    if (clear_sleep(&pool->helpers[k])) pool->release(pool->helpers[k].lock);
  }

  int32_t left_to_helpers = slots;
  for (int32_t slot = 0; slot != no_slot; slot = claim(pool)) {
    task(env, slot);
    --left_to_helpers;
  }
  for (uint64_t since = ticks(); __atomic_load_n(&pool->finished, __ATOMIC_ACQUIRE) != left_to_helpers;)
    wait_a_little(since);
  __atomic_store_n(&pool->busy, false, __ATOMIC_RELEASE);
}

// Runs slots until none has come for about 100 microseconds. The limit is in time and not in iterations, so a helper
// that lost its core gives up as soon as it is back.
INLINE void work_until_idle(Pool* pool) {
  uint64_t patience = ticks_per_second() / idle_spins_per_second;
  for (uint64_t idle_since = ticks(); ticks() - idle_since < patience; wait_a_little(idle_since)) {
    for (int32_t slot; (slot = claim(pool)) != no_slot; idle_since = ticks()) {
      set_float_mode(pool->float_mode);
      pool->task(pool->env, slot);
      __atomic_fetch_add(&pool->finished, 1, __ATOMIC_RELEASE);
    }
  }
}

// The life of helper number `index`. Its lock starts out held.
extern "C" void adstack_pool_serve(Pool* pool, int32_t index) {
  for (Helper* helper = &pool->helpers[index];;) {
    work_until_idle(pool);
    __atomic_store_n(&helper->is_asleep, 1, __ATOMIC_SEQ_CST);
    // A job that came just now may have found this helper awake.
    bool is_needed = has_free_slot(__atomic_load_n(&pool->claims, __ATOMIC_SEQ_CST));
    if (!(is_needed && clear_sleep(helper))) pool->acquire(helper->lock, 1);
  }
}
