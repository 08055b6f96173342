// Sparse gradients on the host: a hash table finds the repeated rows.
#pragma once

#include <algorithm>

#include "../step/sparse_job.h"
#include "kernels.h"
#include "pool.h"
#include "prefetch.h"

namespace twinstep {

inline void group_rows(const Merge& m) {
  int bits = 1;
  while (int64_t{1} << bits < 2 * m.count) ++bits;
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  int32_t *firsts = m.spare, *table = m.spare + m.count;
  std::fill_n(table, mask + 1, -1);
  for (int32_t i = 0; i < m.count; ++i) {
    m.lengths[i] = 0, m.kept[i] = -1;
    if (m.rows[i] < 0) continue;
    const int64_t key = m.key(i);
    uint64_t at = scramble64(key) & mask;
    while (table[at] >= 0 && m.kept[table[at]] != key) at = (at + 1) & mask;
    if (table[at] < 0) table[at] = i, m.kept[i] = key;
    ++m.lengths[firsts[i] = table[at]];
  }
  for (int32_t i = 0, end = 0; i < m.count; ++i) m.starts[i] = end += m.lengths[i];
  for (int32_t i = m.count - 1; i >= 0; --i) {
    if (m.rows[i] >= 0) m.order[--m.starts[firsts[i]]] = i;
  }
}

inline void run_merge(ts_context context, const Merge& m) {
  constexpr int kColumns = 16;
  if (m.expands) {
    const int64_t numel = m.height * m.width, bytes = size_of(m.dtype);
    for_each_range(numel, 32 * kTile, useful_threads(numel, context), [&](int64_t i, int64_t end) {
      memset(static_cast<char*>(m.merged) + i * bytes, 0, (end - i) * bytes);
    });
  }
  if (m.count == 0) return;
  group_rows(m);
  const ts_context threads = useful_threads(m.count * m.width, context);
  for_each_range(m.count, 4 * kTile / m.width + 1, threads, [&](int64_t begin, int64_t end) {
    visit_dtype(m.dtype, [&](auto dtype) {
      using Dtype = decltype(dtype);
      for (int64_t i = begin; i < end; ++i) {
        int64_t column = 0;
        for (; column + kColumns <= m.width; column += kColumns) {
          m.sum<Dtype, kColumns>(i, column, kColumns);
        }
        if (column < m.width) m.sum<Dtype, kColumns>(i, column, m.width - column);
      }
    });
  });
}

// Steps the weights that elements [begin, end) of a merged gradient belong to.
inline void update_sparse(const Kernels& kernels, int rule, const Entry& e, int64_t begin,
                          int64_t end, const Decision& decision) {
  constexpr int kAhead = 8;  // Each row is a miss of the cache in each array.
  const int64_t width = e.width, first = begin / width, last = (end - 1) / width;
  for (int64_t i = first - kAhead; i <= last; ++i) {
    if (i + kAhead <= last && e.kept[i + kAhead] >= 0) {
      const Entry next = row_at_position(e, i + kAhead);
      const auto fetch = [&](const void* array, int bytes) TS_INLINE_LAMBDA {
        if (array != nullptr) prefetch(array, 0, std::min<int64_t>(width * bytes + 63, 512));
      };
      fetch(next.weight, size_of(e.format.weight));
      fetch(next.master, master_bytes(e.format.master));
      for (const void* array : next.arrays) fetch(array, size_of(e.format.moments));
    }
    if (i < first || e.kept[i] < 0) continue;
    // A row belongs to the range in which it starts, so the kernel always gets whole rows.
    if (i * width >= begin) kernels.update(rule, row_at_position(e, i), 0, width, decision);
  }
}

}  // namespace twinstep
