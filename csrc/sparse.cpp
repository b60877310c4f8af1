// What kernels call to change a sparse tree or loop over it, and what a Tape calls to save it and put it back.
#include "trees.h"

// Kernels: backends/llvm/sparse.py. Each function serves the lanes whose bits are set, and answers in `a`.

#define FOR_LANES(name, expression)                                                      \
  extern "C" void adstack_##name(Level* level, uint64_t lanes, char** a, int64_t* b) {  \
    for (; lanes; lanes &= lanes - 1) {                                                  \
      int lane = __builtin_ctzll(lanes);                                                 \
      [[maybe_unused]] char*& node = a[lane];                                            \
      [[maybe_unused]] int64_t k = b[lane];                                              \
      expression;                                                                        \
    }                                                                                    \
  }

static char* append(Level* level, char* node) {
  int64_t position = __atomic_fetch_add(&list_of(node)->length, 1, __ATOMIC_RELAXED);
  cell_of_list<true>(level, node, position);
  return reinterpret_cast<char*>(position);
}

// The active cells of a level, in pieces of neighbours. The first word counts the pieces. Each has the address of its
// first cell, that of its block, a bit for each active cell, its number within its node, and the corner of that node.
// A piece is a whole dense node, 32 cells of a bitmasked one, one cell of a pointer, or up to 16 cells of a list.
static char* list_pieces(Level* level) {
  static Bytes pieces;
  int64_t count = 0;
  pieces.restart();
  pieces.add(count);
  each_node(level, nullptr, true, [&](const Node& node) {
    auto add = [&](char* first, int64_t bits, int64_t number) {
      pieces.add(first), pieces.add(node.block), pieces.add(bits), pieces.add(number), ++count;
      for (int64_t axis = 0; axis < level->rank; ++axis) pieces.add(int64_t(node.corner.at[axis]));
    };
    if (level->kind == dense) {
      add(node.address, 0, 0);
    } else if (level->kind == bitmasked) {
      const uint32_t* bits = bits_of(level, node.address);
      for (int64_t word = 0; 32 * word < level->cells; ++word) {
        if (bits[word]) add(node.address + 32 * word * level->cell_size, bits[word], word);
      }
    } else if (level->kind == pointer) {
      each_cell(level, node.address, 0, level->cells, [&](int64_t k, char* cell) { add(cell, 1, k); });
    } else {
      char* chunk = list_of(node.address)->first;
      int64_t length = length_of(level, node.address);
      for (int64_t start = 0; start < length; start += level->chunk_cells, chunk = read<char*>(chunk)) {
        for (int64_t k = 0, end = least(level->chunk_cells, length - start); k < end; k += 16)
          add(chunk + sizeof(char*) + k * level->cell_size, (1 << least(end - k, 16)) - 1, start + k);
      }
    }
  });
  if (pieces.has_failed) abort();  // as Taichi does when its own list has no room
  write(pieces.data, count);
  return pieces.data;
}

FOR_LANES(find_cell, node = find_cell(level, node, k))
FOR_LANES(reach_cell, node = reach_cell(level, node, k))
FOR_LANES(append, node = append(level, node))
FOR_LANES(release_cell, release_cell(level, blocks_of(level, node) + k))
FOR_LANES(release_list, release_node(level, node))
FOR_LANES(collect, collect(level))
FOR_LANES(list_pieces, node = list_pieces(level))

// Tapes: host/direct_copies.py. What is saved is left in one buffer, for Python to copy.

static Bytes saved;

constexpr int32_t no_more = -1;

struct Reader {
  const char* position;

  template <typename T>
  T next() {
    position += sizeof(T);
    return read<T>(position - sizeof(T));
  }
};

// The structure

static void save_node(Level* level, char* node) {
  if (level->kind == bitmasked) {
    const uint32_t* bits = bits_of(level, node);
    for (int32_t word = 0; 32ll * word < level->cells; ++word) {
      if (bits[word]) saved.add(word), saved.add(bits[word]);
    }
    saved.add(no_more);
  } else if (level->kind == dynamic) {
    saved.add(list_of(node)->length);
  }
  bool goes_on = level->kind == pointer;
  for (Level* child = level->child; child; child = child->sibling) goes_on |= child->has_structure;
  each_cell(level, node, 0, goes_on ? level->cells : 0, [=](int64_t k, char* cell) {
    if (level->kind == pointer) saved.add(int32_t(k));
    for (Level* child = level->child; child; child = child->sibling) {
      if (child->has_structure) save_node(child, cell + child->offset);
    }
  });
  if (level->kind == pointer) saved.add(no_more);
}

static void restore_node(Level* level, char* node, Reader& reader) {
  auto restore_below = [&](int64_t, char* cell) {
    for (Level* child = level->child; child; child = child->sibling) {
      if (child->has_structure) restore_node(child, cell + child->offset, reader);
    }
  };
  if (level->kind == pointer) {
    for (int64_t first = 0, wanted;; first = wanted + 1) {
      wanted = reader.next<int32_t>();
      auto release = [=](int64_t k, char*) { release_cell(level, blocks_of(level, node) + k); };
      each_cell(level, node, first, wanted == no_more ? level->cells : wanted, release);
      if (wanted == no_more) return;
      restore_below(wanted, reach_cell(level, node, wanted));
    }
  }
  if (level->kind == bitmasked) {
    uint32_t* bits = bits_of(level, node);
    __builtin_memset(bits, 0, (level->cells + 31) / 32 * sizeof *bits);
    for (int32_t word; (word = reader.next<int32_t>()) != no_more;) bits[word] = reader.next<uint32_t>();
  } else if (level->kind == dynamic) {
    int32_t length = reader.next<int32_t>();
    if (!length) return release_node(level, node);
    each_cell(level, node, length, list_of(node)->length, [=](int64_t, char* cell) {
      release_below(level, cell);
      __builtin_memset(cell, 0, level->cell_size);
    });
    reach_cell(level, node, length - 1);
    list_of(node)->length = length;
  }
  bool goes_on = false;
  for (Level* child = level->child; child; child = child->sibling) goes_on |= child->has_structure;
  if (goes_on) each_cell(level, node, 0, level->cells, restore_below);
}

// `top` has no level above it.
extern "C" Bytes* adstack_save_structure(Level* top) {
  saved.restart();
  save_node(top, top->root + top->offset);
  return &saved;
}

extern "C" void adstack_restore_structure(Level* top, const char* bytes) {
  Reader reader = {bytes};
  restore_node(top, top->root + top->offset, reader);
  collect(top);
}

// Values. An element that has no memory counts as zero.

template <typename Act>
INLINE void with_word(const Level* leaf, Act act) {
  switch (leaf->cell_size) {
    case 1: return act(static_cast<unsigned char>(0));
    case 2: return act(static_cast<unsigned short>(0));
    case 4: return act(uint32_t(0));
    default: return act(uint64_t(0));
  }
}

// Calls visit(k, element) for the elements of a node that are in the box and are not zero.
template <typename Word, typename Visit>
INLINE void each_element(const Level* leaf, const Node& node, const Box* box, Visit visit) {
  int64_t offset = leaf->offset;
  each_row(leaf->parent, node.corner, box, [&](int64_t first, int64_t end) {
    each_cell(leaf->parent, node.address, first, end, [&](int64_t k, char* cell) {
      if (read<Word>(cell + offset)) visit(k, cell + offset);
    });
  });
}

enum Reach { finds, allocates, activates };

// The cell of a level at an index, or null.
static char* cell_at(Level* level, const Index& index, Reach reach);

static char* cell_in(Level* level, char* node, int64_t k, Reach reach) {
  if (reach == activates && level->kind == bitmasked) bits_of(level, node)[k >> 5] |= 1u << (k & 31);
  return reach == finds ? find_cell(level, node, k) : reach_cell(level, node, k);
}

// The node that holds the cell at an index, or null.
static char* node_at(Level* level, Index index, Reach reach) {
  for (int64_t axis = 0; axis < level->rank; ++axis) index.at[axis] /= level->extents[axis];
  char* above = level->parent ? cell_at(level->parent, index, reach) : level->root;
  return above ? above + level->offset : nullptr;
}

INLINE int64_t number_of(const Level* level, const Index& index) {
  int64_t k = 0;
  for (int64_t axis = 0; axis < level->rank; ++axis) k = k * level->extents[axis] + index.at[axis] % level->extents[axis];
  return k;
}

static char* cell_at(Level* level, const Index& index, Reach reach) {
  char* node = node_at(level, index, reach);
  return node ? cell_in(level, node, number_of(level, index), reach) : nullptr;
}

// Of a cell that has memory.
static bool is_active_at(Level* level, Index index) {
  for (; level; level = level->parent) {
    if (!has_bit(level, node_at(level, index, finds), number_of(level, index))) return false;
    for (int64_t axis = 0; axis < level->rank; ++axis) index.at[axis] /= level->extents[axis];
  }
  return true;
}

// For each node: its corner and whether it is active; then the number and the value of each element. The number is
// doubled, plus one for an active cell.
extern "C" Bytes* adstack_save_values(Level* leaf, const Box* box) {
  Level* level = leaf->parent;
  saved.restart();
  with_word(leaf, [&](auto zero) {
    each_node(level, box, false, [&](const Node& node) {
      bool is_open = false;
      each_element<decltype(zero)>(leaf, node, box, [&](int64_t k, char* element) {
        if (!is_open) {
          for (int64_t axis = 0; axis < level->rank; ++axis) saved.add(node.corner.at[axis]);
          saved.add(node.is_active), is_open = true;
        }
        saved.add(uint32_t(2 * k + (node.is_active && has_bit(level, node.address, k))));
        saved.add(read<decltype(zero)>(element));
      });
      if (is_open) saved.add(no_more);
    });
  });
  return &saved;
}

extern "C" void adstack_clear_values(Level* leaf, const Box* box, int32_t only_inactive) {
  with_word(leaf, [&](auto zero) {
    each_node(leaf->parent, box, false, [&](const Node& node) {
      each_element<decltype(zero)>(leaf, node, box, [&](int64_t k, char* element) {
        if (!only_inactive || !node.is_active || !has_bit(leaf->parent, node.address, k)) write(element, zero);
      });
    });
  });
}

// Calls visit(corner, k, cell, value) for what `adstack_save_values` saved. Unless it `makes_cells`, one may be null.
template <typename Word, typename Visit>
INLINE void each_saved(Level* level, const char* bytes, int64_t size, bool makes_cells, Visit visit) {
  auto reach = [=](bool was_active) { return !makes_cells ? finds : was_active ? activates : allocates; };
  for (Reader reader = {bytes}; reader.position < bytes + size;) {
    Index corner = {};
    for (int64_t axis = 0; axis < level->rank; ++axis) corner.at[axis] = reader.next<int32_t>();
    char* node = node_at(level, corner, reach(reader.next<bool>()));
    for (uint32_t number; (number = reader.next<uint32_t>()) != uint32_t(no_more);) {
      char* cell = node ? cell_in(level, node, number / 2, reach(number % 2)) : nullptr;
      visit(corner, number / 2, cell, reader.next<Word>());
    }
  }
}

// Returns how many values have no cell to go to.
extern "C" int64_t adstack_restore_values(Level* leaf, const Box* box, const char* bytes, int64_t size,
                                          int32_t makes_cells) {
  adstack_clear_values(leaf, box, false);
  int64_t left = 0;
  with_word(leaf, [&](auto zero) {
    each_saved<decltype(zero)>(leaf->parent, bytes, size, makes_cells, [&](const Index&, int64_t, char* cell, auto value) {
      cell ? write(cell + leaf->offset, value) : void(++left);
    });
  });
  return left;
}

// The arguments of a command that puts back a trail. `indices` has a row for each value, whose first entry is negative
// if there is no value. `axes` says which of the tree's axes each entry of a row is on.
struct Trail {
  Level* leaf;
  const char* values;
  const int32_t* indices;
  int64_t count, rank, axes[most_axes];
};

extern "C" void adstack_restore_trail(const Trail* trail) {
  Level* leaf = trail->leaf;
  with_word(leaf, [&](auto zero) {
    for (int64_t k = 0; k < trail->count; ++k) {
      const int32_t* row = trail->indices + k * trail->rank;
      if (row[0] < 0) continue;
      Index index = {};
      for (int64_t axis = 0; axis < trail->rank; ++axis) index.at[trail->axes[axis]] = row[axis];
      auto value = read<decltype(zero)>(trail->values + k * sizeof zero);
      if (char* cell = cell_at(leaf->parent, index, value ? allocates : finds)) write(cell + leaf->offset, value);
    }
  });
}

// Annexes: host/annexes.py. `annex` is a field of floats with the shape of `gradient`.

enum Move : int32_t { take = 1, give = 2, only_to_active = 4 };

template <typename Float>
INLINE void move_gradients(Level* annex, Level* gradient, int32_t move) {
  Level *level = annex->parent, *users = gradient->parent;
  each_node(level, nullptr, true, [&](const Node& node) {
    each_cell(level, node.address, 0, level->cells, [&](int64_t k, char* own) {
      if (!has_bit(level, node.address, k)) return;
      Index index = index_of(level, node.corner, k);
      Float total = read<Float>(own + annex->offset);
      char* cell = cell_at(users, index, finds);
      if (cell && move & take) total += read<Float>(cell + gradient->offset), write(cell + gradient->offset, Float(0));
      bool is_given = move & give && total != 0 && (!(move & only_to_active) || (cell && is_active_at(users, index)));
      if (is_given) write(cell_at(users, index, activates) + gradient->offset, total);
      write(own + annex->offset, is_given ? Float(0) : total);
    });
  });
}

// Adds to the annex those saved values of `gradient` that have no cell.
template <typename Float>
INLINE void annex_saved(Level* annex, Level* gradient, const char* bytes, int64_t size) {
  each_saved<Float>(gradient->parent, bytes, size, false, [&](const Index& corner, int64_t k, char* cell, Float value) {
    if (cell) return;
    char* own = cell_at(annex->parent, index_of(gradient->parent, corner, k), activates) + annex->offset;
    write(own, read<Float>(own) + value);
  });
}

extern "C" void adstack_annex_saved(Level* annex, Level* gradient, const char* bytes, int64_t size) {
  gradient->cell_size == 4 ? annex_saved<float>(annex, gradient, bytes, size) : annex_saved<double>(annex, gradient, bytes, size);
}

extern "C" void adstack_move_gradients(Level* annex, Level* gradient, int32_t move) {
  gradient->cell_size == 4 ? move_gradients<float>(annex, gradient, move) : move_gradients<double>(annex, gradient, move);
}
