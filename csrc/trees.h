// Taichi's sparse trees, as they lie in the host's memory. host/tree_layouts.py checks all this against Taichi.
//
//   dense       its cells
//   bitmasked   its cells, and then a bit for each
//   pointer     a lock for each cell, and then the address of each, or null
//   dynamic     a lock, its length, and the address of its first chunk; a chunk is the next one's address, and cells
//
// A cell holds one node of each level below it. Blocks and chunks come from Taichi's own pools, so that either side
// can free what the other has allocated. No kernel of Taichi's runs meanwhile, so its locks are not needed.
#pragma once

#include "cpu.h"

extern "C" void* realloc(void* memory, __SIZE_TYPE__ size);
extern "C" [[noreturn]] void abort();

constexpr int most_axes = 12;

// An array of Taichi's that grows by whole chunks.
struct ChunkedArray {
  char* chunks[128 * 1024];
  uint64_t element_size, chunk_length;
  int32_t chunk_bits, lock, length;
  void* runtime;
};

// The blocks of one level. The lists hold their numbers; the first `taken` of `free` are in use again.
struct BlockPool {
  void* runtime;
  int32_t lock, block_size, chunk_length, taken;
  ChunkedArray *free, *released, *blocks;
};

enum Kind : int64_t { dense, bitmasked, pointer, dynamic, place };

// host/tree_layouts.py mirrors it. A field is a level with one cell, its element.
struct Level {
  Kind kind;
  int64_t cells, cell_size, chunk_cells;
  int64_t offset;  // of a node, in the cell above
  Level *parent, *child, *sibling;
  char* root;
  BlockPool* pool;
  char* (*allocate)(void* host_memory, uint64_t size, uint64_t alignment);
  void* host_memory;
  int64_t has_structure;  // whether it, or a level below it, is sparse
  int64_t rank;
  int32_t extents[most_axes];  // of one node, whose cells are row-major
  int32_t shape[most_axes];    // of all nodes together
  int64_t lock;
};

struct List {
  int32_t lock, length;
  char* first;
};

template <typename T>
INLINE T read(const char* address) {
  T value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
INLINE void write(char* address, T value) {
  __builtin_memcpy(address, &value, sizeof value);
}

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

INLINE char** blocks_of(const Level* level, char* node) { return reinterpret_cast<char**>(node) + level->cells; }
INLINE uint32_t* bits_of(const Level* level, char* node) {
  return reinterpret_cast<uint32_t*>(node + level->cells * level->cell_size);
}
INLINE List* list_of(char* node) { return reinterpret_cast<List*>(node); }

// `append` goes on counting when a list is full.
INLINE int64_t length_of(const Level* level, char* node) { return least(list_of(node)->length, level->cells); }

// Pools

struct Locked {
  Level* level;
  explicit Locked(Level* level) : level(level) {
    while (__atomic_exchange_n(&level->lock, 1, __ATOMIC_ACQUIRE)) relax();
  }
  ~Locked() { __atomic_store_n(&level->lock, 0, __ATOMIC_RELEASE); }
};

INLINE char* entry(const ChunkedArray* array, int64_t k) {
  return array->chunks[k >> array->chunk_bits] + (k & (array->chunk_length - 1)) * array->element_size;
}

static char* new_entry(const Level* level, ChunkedArray* array) {
  char*& chunk = array->chunks[array->length >> array->chunk_bits];
  if (!chunk) chunk = level->allocate(level->host_memory, array->chunk_length * array->element_size, 4096);
  return entry(array, array->length++);
}

// Gives `link` a block of zeros, unless it has one.
static char* fill_link(Level* level, char* link) {
  Locked locked(level);
  if (char* block = read<char*>(link)) return block;
  BlockPool* pool = level->pool;
  char* block = pool->taken < pool->free->length ? entry(pool->blocks, read<int32_t>(entry(pool->free, pool->taken++)))
                                                 : new_entry(level, pool->blocks);
  __atomic_thread_fence(__ATOMIC_RELEASE);
  write(link, block);
  return block;
}

// Other threads may still be reading the block, so it is not reused before `collect`.
static void release(Level* level, char* block) {
  Locked locked(level);
  ChunkedArray* blocks = level->pool->blocks;
  int64_t chunk = 0;
  while (uint64_t(block - blocks->chunks[chunk]) >= blocks->chunk_length * blocks->element_size) ++chunk;
  int32_t number = (chunk << blocks->chunk_bits) + (block - blocks->chunks[chunk]) / blocks->element_size;
  write(new_entry(level, level->pool->released), number);
}

// Zeroes and frees all that was released at this level and below.
static void collect(Level* level) {
  if (BlockPool* pool = level->pool) {
    pool->taken = least(pool->taken, pool->free->length);
    for (int32_t k = 0; k < pool->released->length; ++k) {
      int32_t number = read<int32_t>(entry(pool->released, k));
      __builtin_memset(entry(pool->blocks, number), 0, pool->block_size);
      write(pool->taken ? entry(pool->free, --pool->taken) : new_entry(level, pool->free), number);
    }
    pool->released->length = 0;
  }
  for (Level* child = level->child; child; child = child->sibling) collect(child);
}

// Cells

// Null if the list lacks its chunk, as it does for a moment while another thread lengthens it.
template <bool allocates>
INLINE char* cell_of_list(Level* level, char* node, int64_t k) {
  for (char* link = reinterpret_cast<char*>(&list_of(node)->first);; k -= level->chunk_cells) {
    char* chunk = read<char*>(link);
    if (!chunk && !allocates) return nullptr;
    link = chunk ? chunk : fill_link(level, link);
    if (k < level->chunk_cells) return link + sizeof(char*) + k * level->cell_size;
  }
}

// Null if the cell has no memory.
INLINE char* find_cell(Level* level, char* node, int64_t k) {
  if (level->kind == pointer) return blocks_of(level, node)[k];
  if (level->kind == dynamic) return k < list_of(node)->length ? cell_of_list<false>(level, node, k) : nullptr;
  return node + k * level->cell_size;
}

// Gives the cell memory, if it has none. It sets no bit.
static char* reach_cell(Level* level, char* node, int64_t k) {
  if (level->kind == dynamic) {
    char* cell = cell_of_list<true>(level, node, k);
    __atomic_fetch_max(&list_of(node)->length, int32_t(k + 1), __ATOMIC_RELEASE);
    return cell;
  }
  char* cell = find_cell(level, node, k);
  return cell ? cell : fill_link(level, reinterpret_cast<char*>(blocks_of(level, node) + k));
}

INLINE bool has_bit(const Level* level, char* node, int64_t k) {
  return level->kind != bitmasked || bits_of(level, node)[k >> 5] >> (k & 31) & 1;
}

// Calls visit(k, cell) for the cells from `first` to `end` that have memory.
template <typename Visit>
INLINE void each_cell(Level* level, char* node, int64_t first, int64_t end, Visit visit) {
  int64_t size = level->cell_size;
  if (level->kind == pointer) {
    auto words = reinterpret_cast<const uint64_t*>(blocks_of(level, node));
    for (int64_t k = first; k < end; ++k) {
      for (const uint64_t* w; k + 8 < end && (w = words + k, !(w[0] | w[1] | w[2] | w[3] | w[4] | w[5] | w[6] | w[7]));)
        k += 8;
      if (char* block = blocks_of(level, node)[k]) visit(k, block);
    }
  } else if (level->kind == dynamic) {
    char* chunk = list_of(node)->first;
    end = least(end, list_of(node)->length);
    for (int64_t start = 0; start < end; start += level->chunk_cells, chunk = read<char*>(chunk)) {
      for (int64_t k = most(start, first); k < least(start + level->chunk_cells, end); ++k)
        visit(k, chunk + sizeof(char*) + (k - start) * size);
    }
  } else {
    for (int64_t k = first; k < end; ++k) visit(k, node + k * size);
  }
}

static void release_node(Level* level, char* node);

INLINE void release_below(Level* level, char* cell) {
  for (Level* child = level->child; child; child = child->sibling) {
    if (child->has_structure) release_node(child, cell + child->offset);
  }
}

// Of a pointer. Unlike Taichi, it also frees the blocks that this one points to.
static void release_cell(Level* level, char** link) {
  if (char* block = __atomic_exchange_n(link, nullptr, __ATOMIC_ACQ_REL)) {
    release_below(level, block);
    release(level, block);
  }
}

static void release_node(Level* level, char* node) {
  each_cell(level, node, 0, level->cells, [=](int64_t k, char* cell) {
    if (level->kind == pointer) return release_cell(level, blocks_of(level, node) + k);
    release_below(level, cell);
  });
  if (level->kind != dynamic) return;
  list_of(node)->length = 0;
  char* chunk = __atomic_exchange_n(&list_of(node)->first, nullptr, __ATOMIC_ACQ_REL);
  for (; chunk; chunk = read<char*>(chunk)) release(level, chunk);
}

// Walks

struct Index {
  int32_t at[most_axes];
};

// In the elements of `leaf`.
struct Box {
  const Level* leaf;
  Index start, end;
};

// A node with memory.
struct Node {
  char* address;
  char* block;     // the nearest cell above it that was allocated
  Index corner;    // of its first cell, among all the cells of its level
  bool is_active;  // whether the cells above it have their bits
};

INLINE Index index_of(const Level* level, const Index& corner, int64_t k) {
  Index index = corner;
  uint32_t rest = k;
  for (int64_t axis = level->rank - 1; axis >= 0; --axis) {
    index.at[axis] += rest % level->extents[axis];
    rest /= level->extents[axis];
  }
  return index;
}

// Calls visit(first, end) for each row of the node's cells that meets the box. A null box holds everything.
template <typename Visit>
INLINE void each_row(const Level* level, const Index& corner, const Box* box, Visit visit) {
  Index low, high;
  int64_t last = -1, inner = 1;  // the last axis that the box cuts, and the cells that one step along it passes
  for (int64_t axis = 0; box && axis < level->rank; ++axis) {
    int64_t span = box->leaf->shape[axis] / level->shape[axis];
    low.at[axis] = most(box->start.at[axis] / span - corner.at[axis], 0);
    high.at[axis] = least((box->end.at[axis] + span - 1) / span - corner.at[axis], level->extents[axis]);
    if (low.at[axis] >= high.at[axis]) return;
    inner *= level->extents[axis];
    if (high.at[axis] - low.at[axis] < level->extents[axis]) last = axis, inner = 1;
  }
  for (Index row = low;;) {
    int64_t first = 0, end = level->cells, axis;
    for (axis = 0; axis <= last; ++axis) first = first * level->extents[axis] + row.at[axis];
    if (last >= 0) end = (first + high.at[last] - low.at[last]) * inner;
    visit(first * inner, end);
    for (axis = last - 1; axis >= 0 && ++row.at[axis] == high.at[axis]; --axis) row.at[axis] = low.at[axis];
    if (axis < 0) return;
  }
}

// A function with its captures, which spares the recursion below a copy for each caller.
struct NodeVisitor {
  void* captures;
  void (*call)(void* captures, const Node& node);
};

static void descend(Level* target, Level* level, const Node& node, const Box* box, bool only_active, NodeVisitor visit) {
  if (level == target) return visit.call(visit.captures, node);
  Level* next = target;
  while (next->parent != level) next = next->parent;
  auto enter = [&](int64_t k, char* cell) {
    bool is_active = node.is_active && has_bit(level, node.address, k);
    if (only_active && !is_active) return;
    bool is_block = level->kind == pointer || level->kind == dynamic;
    Node below = {cell + next->offset, is_block ? cell : node.block, index_of(level, node.corner, k), is_active};
    for (int64_t axis = 0; axis < level->rank; ++axis) below.corner.at[axis] *= next->extents[axis];
    descend(target, next, below, box, only_active, visit);
  };
  each_row(level, node.corner, box, [&](int64_t first, int64_t end) { each_cell(level, node.address, first, end, enter); });
}

// Calls visit(node), in a fixed order, for the nodes of a level that have memory and meet the box.
template <typename Visit>
INLINE void each_node(Level* level, const Box* box, bool only_active, Visit visit) {
  Level* top = level;
  while (top->parent) top = top->parent;
  NodeVisitor visitor = {&visit, [](void* captures, const Node& node) { (*static_cast<Visit*>(captures))(node); }};
  descend(level, top, {top->root + top->offset, nullptr, {}, true}, box, only_active, visitor);
}

// Memory that is kept from call to call. Once it has failed to grow, it takes nothing more.
struct Bytes {
  char* data;
  int64_t size, capacity;
  bool has_failed;

  void restart() { size = 0, has_failed = false; }

  template <typename T>
  __attribute__((always_inline)) void add(T value) {
    if (size + int64_t(sizeof value) > capacity && !grow()) return;
    write(data + size, value);
    size += sizeof value;
  }

  NOINLINE bool grow() {
    void* larger = has_failed ? nullptr : realloc(data, 2 * capacity + 4096);
    if (larger) data = static_cast<char*>(larger), capacity = 2 * capacity + 4096;
    return !(has_failed = !larger);
  }
};
