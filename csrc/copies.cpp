// Commands that save, restore and clear parts of dense memory. memory/dense.py builds their blocks.
#include "base.h"

using Task = void (*)(void* env, int32_t slot);

// The address of an element is a sum with one term for each axis.
struct Axis {
  int64_t count;
  int64_t stride;          // in bytes
  const int64_t* offsets;  // in place of the stride, for an axis that is cut into blocks
};

INLINE int64_t offset(const Axis& axis, int64_t index) { return axis.offsets ? axis.offsets[index] : index * axis.stride; }

enum Direction : int64_t { save, restore, clear };

struct BoxCopy {
  void* pool;
  void (*run)(void* pool, Task task, void* env, int32_t slots);
  int64_t workers;  // which share out the first axis
  Direction direction;
  int64_t element_size;
  char* memory;
  char* packed;  // the elements of the box, row-major
  int64_t rank;  // at least 1
  Axis axes[1];
};

template <typename Word>
INLINE void copy_row(Direction direction, char* memory, char* packed, const Axis& axis, int64_t first, int64_t end) {
  constexpr int64_t size = sizeof(Word);
  if (!axis.offsets && axis.stride == size) {
    memory += first * size;
    if (direction == save) __builtin_memcpy(packed, memory, (end - first) * size);
    else if (direction == restore) __builtin_memcpy(memory, packed, (end - first) * size);
    else __builtin_memset(memory, 0, (end - first) * size);
    return;
  }
  for (int64_t k = first; k < end; ++k, packed += size) {
    if (direction == save) __builtin_memcpy(packed, memory + offset(axis, k), size);
    else if (direction == restore) __builtin_memcpy(memory + offset(axis, k), packed, size);
    else __builtin_memset(memory + offset(axis, k), 0, size);
  }
}

// Returns the end of what it has packed.
template <typename Word, Direction direction>
static char* copy_axis(const Axis* axis, const Axis* last, char* memory, char* packed, int64_t first, int64_t end) {
  if (axis == last) {
    copy_row<Word>(direction, memory, packed, Axis(*axis), first, end);
    return packed + (end - first) * sizeof(Word);
  }
  for (int64_t k = first; k < end; ++k)
    packed = copy_axis<Word, direction>(axis + 1, last, memory + offset(*axis, k), packed, 0, axis[1].count);
  return packed;
}

template <typename Word>
static void copy_share(void* env, int32_t slot) {
  const BoxCopy* copy = static_cast<BoxCopy*>(env);
  const Axis *axes = copy->axes, *last = axes + copy->rank - 1;
  int64_t first = axes->count * slot / copy->workers, end = axes->count * (slot + 1) / copy->workers;
  int64_t skipped = first * sizeof(Word);
  for (const Axis* axis = axes + 1; axis <= last; ++axis) skipped *= axis->count;
  auto run = copy->direction == save      ? copy_axis<Word, save>
             : copy->direction == restore ? copy_axis<Word, restore>
                                          : copy_axis<Word, clear>;
  run(axes, last, copy->memory, copy->packed + skipped, first, end);
}

extern "C" void adstack_copy_box(BoxCopy* copy) {
  int64_t size = copy->element_size;
  Task task = size == 8   ? copy_share<uint64_t>
              : size == 4 ? copy_share<uint32_t>
              : size == 2 ? copy_share<short>
                          : copy_share<char>;
  copy->run(copy->pool, task, copy, int32_t(copy->workers));
}

// Elements that were saved one by one, each with its index.
struct Scatter {
  int64_t element_size;
  char* memory;
  const char* values;
  const int32_t* indices;  // `rank` for each value; the first is negative where there is no value
  int64_t count;
  int64_t rank;
  Axis axes[1];
};

extern "C" void adstack_scatter(const Scatter* scatter) {
  int64_t size = scatter->element_size;
  for (int64_t k = 0; k < scatter->count; ++k) {
    const int32_t* index = scatter->indices + k * scatter->rank;
    if (index[0] < 0) continue;
    char* element = scatter->memory;
    for (int64_t axis = 0; axis < scatter->rank; ++axis) element += offset(scatter->axes[axis], index[axis]);
    if (size == 4) __builtin_memcpy(element, scatter->values + k * 4, 4);
    else __builtin_memcpy(element, scatter->values + k * size, size);
  }
}
