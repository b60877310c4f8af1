"""Stated limits. Past most, a kernel is refused before any gradient is touched."""

# Recomputation makes the adjoint grow with the square of the nesting depth.
MAX_LOOP_NESTING = 12
MAX_NESTING = 100
MAX_OPERATIONS = 200_000

# A custom derivative may call a function that has one, even its own. Each level serves one more order.
MAX_NESTED_RULES = 3

# Trip counters are 32-bit, as Taichi's loop indices are.
MAX_TRIPS = 2**31 - 1

# Offsets into stacks and records are 32-bit too.
MAX_SCRATCH_ELEMENTS = 2**31 - 1

# Outside a Tape, the records of one kernel take at most this many bytes until its `grad` is first called.
RECORD_ALLOWANCE = 64 * 2**20

# Outside a Tape, the draws and records of this many launches of one kernel wait for their `grad` calls.
MAX_PENDING_LAUNCHES = 16_384

# Taichi has room for 512 SNode trees, and writes past it unchecked. We add none to a program that has this many.
MAX_TREES = 500

# This many launches of a kernel in a row leave a copy of what a bare `grad` call would need, in this many bytes in all.
SPOT_CHECKS = 16
SPOT_CHECK_BYTES = 16 * 2**20

# Each level of checkpoints replays the loop once more; eight levels of 15 cover MAX_TRIPS.
MAX_CHECKPOINT_LEVELS = 8

# A sparse Jacobian or Hessian is refused as dense past both of these: its entries, and its entries for each element.
MAX_DENSE_ENTRIES = 2**25
MAX_ENTRIES_PER_ELEMENT = 2048

# The entries of a sparse Hessian have 32-bit numbers. A term is one entry in the triangle of one run of a block.
MAX_HESSIAN_TERMS = 2**30 - 1

# A sparse Jacobian or Hessian keeps a number for each element that may depend on its inputs, inactive cells too.
MAX_FOLLOWED_ELEMENTS = 2**28
