// A work-sharing pool that makes no OS calls. Python owns the helper threads and puts them to sleep (threads.py).
//
// The caller takes slots like any helper and waits only for slots that are already running, so a helper that is
// asleep or has no core costs parallelism and nothing else.
#include "cpu.h"

using Task = void (*)(void* env, int32_t slot);

// All zeros is an idle pool. threads.py allocates it, and mirrors its size and its first two fields.
struct Pool {
  uint32_t serving;        // helpers inside adstack_pool_serve
  uint32_t announcements;  // changes when a launch is about to come
  char python_line[56];

  uint64_t claims;  // the number of slots in the upper half, the next free slot in the lower
  Task task;
  void* env;
  uint64_t float_mode;
  char job_line[64];

  int32_t finished;  // slots completed by helpers
  bool busy;
  char completion_line[88];
};

static_assert(sizeof(Pool) == 256);

constexpr int32_t no_slot = -1;
constexpr uint64_t idle_spins_per_second = 10'000;

// A claimed slot keeps its job open, so the job's fields are safe to read afterwards, and only afterwards.
INLINE int32_t claim(Pool* pool) {
  uint64_t claims = __atomic_load_n(&pool->claims, __ATOMIC_RELAXED);
  while (uint32_t(claims) < claims >> 32) {
    if (__atomic_compare_exchange_n(&pool->claims, &claims, claims + 1, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
      return int32_t(claims);
  }
  return no_slot;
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
  __atomic_store_n(&pool->claims, uint64_t(slots) << 32 | 1, __ATOMIC_RELEASE);

  int32_t left_to_helpers = slots;
  for (int32_t slot = 0; slot != no_slot; slot = claim(pool)) {
    task(env, slot);
    --left_to_helpers;
  }
  while (__atomic_load_n(&pool->finished, __ATOMIC_ACQUIRE) != left_to_helpers) relax();
  __atomic_store_n(&pool->busy, false, __ATOMIC_RELEASE);
}

// The limit is in time and not in iterations, so a helper that lost its core gives up as soon as it is back.
// Returns the last announcement that it waited for.
INLINE uint32_t work_until_idle(Pool* pool) {
  uint32_t seen = __atomic_load_n(&pool->announcements, __ATOMIC_SEQ_CST);
  uint64_t patience = ticks_per_second() / idle_spins_per_second;
  for (uint64_t idle_since = ticks(); ticks() - idle_since < patience; relax()) {
    for (int32_t slot; (slot = claim(pool)) != no_slot; idle_since = ticks()) {
      seen = __atomic_load_n(&pool->announcements, __ATOMIC_RELAXED);
      set_float_mode(pool->float_mode);
      pool->task(pool->env, slot);
      __atomic_fetch_add(&pool->finished, 1, __ATOMIC_RELEASE);
    }
  }
  return seen;
}

// Runs slots until none has come, or been announced, for about 100 microseconds.
extern "C" void adstack_pool_serve(Pool* pool) {
  uint64_t own_mode = float_mode();
  uint32_t announcements;
  // Whoever announced a launch may have counted on this helper, and so woken no other.
  do {
    __atomic_fetch_add(&pool->serving, 1, __ATOMIC_SEQ_CST);
    announcements = work_until_idle(pool);
    __atomic_fetch_sub(&pool->serving, 1, __ATOMIC_SEQ_CST);
  } while (__atomic_load_n(&pool->announcements, __ATOMIC_SEQ_CST) != announcements);
  set_float_mode(own_mode);
}
