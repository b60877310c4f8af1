// Runs commands with no Python between them. commands.py builds them, and mirrors their layout.
#include "cpu.h"

struct Clock {
  uint64_t ticks, runs;
};

struct Command {
  void (*code)(void* block);
  const int32_t* status;  // not zero after a fault; null if there can be none
  Clock* clock;           // may be null
  uint64_t block[1];      // the arguments, as many as the code takes
};

// Python handles signals only between two calls into here.
constexpr uint64_t time_slices_per_second = 50;

static uint64_t busy_ticks;

extern "C" uint64_t adstack_ticks() { return ticks(); }
extern "C" uint64_t adstack_busy_ticks() { return busy_ticks; }

INLINE bool faults(Command* command, uint64_t* now) {
  uint64_t start = *now;
  command->code(command->block);
  *now = ticks();
  busy_ticks += *now - start;
  if (command->clock) {
    command->clock->ticks += *now - start;
    ++command->clock->runs;
  }
  return command->status && *command->status;
}

// Returns whether the command faulted.
extern "C" int32_t adstack_run(Command* command) {
  uint64_t now = ticks();
  return faults(command, &now);
}

// Runs commands from `position` on, for one time slice. Returns the next position, or ~position after a fault.
extern "C" int64_t adstack_run_list(Command** commands, int64_t position, int64_t count) {
  uint64_t now = ticks(), deadline = now + ticks_per_second() / time_slices_per_second;
  for (; position < count && now < deadline; ++position) {
    if (position + 1 < count) __builtin_prefetch(commands[position + 1]);
    if (faults(commands[position], &now)) return ~position;
  }
  return position;
}
