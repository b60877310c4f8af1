// Adds up symmetric dense blocks into the upper triangle of a sparse matrix. derivatives/sparse/patterns.py calls it.
//
// An entry of the matrix has a number from 1, and 0 collects what belongs to constants. The slot of a block's entry is
// twice that number, plus 1 if its mirror image falls on the same place.
#include "base.h"

// Numbers the entries row by row, and returns how many there are.
//
//   indices           for each of the `runs`, its `width` rows of the matrix; negative for a constant
//   first_partner     for each row of a block, where its entries start in `partners`
//   partners          pairs of a column of a block and the entry there, of which there are `entries`
//   ends, members     scratch: `size` + 1 zeros, and room for all of `indices`
//   latest            scratch: `size` zeros
//   slots             zeros, one for each entry of each run
//   indptr, columns   the entries in compressed rows, which are not sorted
extern "C" int64_t adstack_number_entries(const int32_t* indices, int64_t runs, int64_t width, int64_t size,
                                          const int32_t* first_partner, const int32_t* partners, int64_t entries,
                                          int32_t* ends, uint32_t* members, int32_t* latest, uint32_t* slots,
                                          int32_t* indptr, int32_t* columns) {
  for (int64_t k = 0; k < runs * width; ++k)
    if (indices[k] >= 0) ++ends[indices[k] + 1];
  for (int64_t row = 0; row < size; ++row) ends[row + 1] += ends[row];
  for (int64_t k = 0; k < runs * width; ++k)
    if (indices[k] >= 0) members[ends[indices[k]]++] = uint32_t(k);

  int32_t count = 0, member = 0;
  for (int32_t row = 0; row < size; ++row) {
    const int32_t before = indptr[row] = count;
    for (; member < ends[row]; ++member) {
      const uint32_t run = members[member] / uint32_t(width), own = members[member] % uint32_t(width);
      const int32_t *block = indices + run * width, *end = partners + 2 * first_partner[own + 1];
      uint32_t* block_slots = slots + run * entries;
      for (const int32_t* partner = partners + 2 * first_partner[own]; partner < end; partner += 2) {
        const int32_t column = block[partner[0]];
        if (column < row) continue;
        if (latest[column] <= before) {
          columns[count++] = column;
          latest[column] = count;
        }
        block_slots[partner[1]] = 2 * uint32_t(latest[column]) + (column == row && uint32_t(partner[0]) != own);
      }
    }
  }
  return indptr[size] = count;
}

// The whole matrix in sorted rows, with the number of each entry, from what `adstack_number_entries` found.
// `indptr` holds zeros, and `cursors` is scratch. Each transposition sorts what it writes.
extern "C" int64_t adstack_mirror_entries(int64_t size, const int32_t* upper_indptr, const int32_t* upper_columns,
                                          int32_t* cursors, int32_t* indptr, int32_t* columns, int32_t* numbers) {
  for (int32_t row = 0; row < size; ++row) {
    for (int32_t k = upper_indptr[row]; k < upper_indptr[row + 1]; ++k)
      indptr[upper_columns[k] + 1] += upper_columns[k] != row;
    cursors[row] = indptr[row];
    indptr[row + 1] += indptr[row] + upper_indptr[row + 1] - upper_indptr[row];
  }
  for (int32_t row = 0; row < size; ++row) {
    for (int32_t k = upper_indptr[row]; k < upper_indptr[row + 1]; ++k) {
      const int32_t below = cursors[upper_columns[k]]++;
      columns[below] = row, numbers[below] = k + 1;
    }
    for (int32_t k = indptr[row]; k < cursors[row] && columns[k] < row; ++k) {
      const int32_t above = cursors[columns[k]]++;
      columns[above] = row, numbers[above] = numbers[k];
    }
  }
  return indptr[size];
}

extern "C" void adstack_spread_sums(const double* sums, const int32_t* numbers, int64_t count, double* data) {
  for (int64_t k = 0; k < count; ++k) data[k] = sums[numbers[k]];
}

// Each run has `stride` values, and its entries are those at `positions`.
#define EXPORT(suffix, T)                                                                                        \
  extern "C" void adstack_add_entries_##suffix(const T* values, int64_t runs, int64_t stride,                    \
                                               const int32_t* positions, int64_t entries, const uint32_t* slots, \
                                               double* sums) {                                                   \
    for (; runs; --runs, values += stride, slots += entries)                                                     \
      for (int64_t entry = 0; entry < entries; ++entry) {                                                        \
        const double value = values[positions[entry]];                                                           \
        sums[slots[entry] / 2] += value;                                                                         \
        if (__builtin_expect(slots[entry] % 2, 0)) sums[slots[entry] / 2] += value;                              \
      }                                                                                                          \
  }

EXPORT(float32, float)
EXPORT(float64, double)
