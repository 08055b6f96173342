// Sums the repeated rows of a sparse gradient. A back end groups the positions that have one row
// number, in any way it likes. The sums are taken here, so their order is the same everywhere.
#pragma once

#include "job.h"

namespace twinstep {

constexpr int kSparePerRow = 5;

struct Merge {
  const int64_t* rows;
  const void* values;
  int64_t count, width, height;
  int32_t dtype;
  // Each sum goes to the first position that has its row, and the other positions get zeros. If
  // `expands`, `merged` is the whole dense gradient instead.
  void* merged;
  bool expands;

  // What grouping leaves. `order` lists the positions row by row, and ascends within a row.
  int32_t* order;
  int32_t *starts, *lengths;  // in `order`, by position; a length is 0 unless it is a row's first
  int64_t* kept;              // by position: the row at its first position, and elsewhere -1
  int32_t* spare;             // kSparePerRow * count, for the back end

  // Ignored positions get the key `height`. Only a GPU can meet a row beyond the table.
  TS_INLINE int64_t key(int64_t position) const {
    return rows[position] < 0 ? height : at_most(rows[position], height - 1);
  }

  // Writes `columns` elements, at most N, that belong to one position. A sum starts at zero and
  // takes its terms in the order of their positions, in float32 unless they are float64.
  template <class Dtype, int N>
  TS_INLINE void sum(int64_t position, int64_t column, int columns) const {
    using L = typename Dtype::template Choose<Scalar>;
    using Bits = typename L::Bits;
    const int length = lengths[position];
    if (expands && length == 0) return;
    typename L::Real sums[N] = {};
    for (int n = 0; n < length; ++n) {
      const int64_t from = order[starts[position] + n], first = from * width + column;
      for (int k = 0; k < columns; ++k) {
        sums[k] += decode<L>(load_bits<Bits>(values, first + k, Dtype::bytes), Dtype::value);
      }
      if (rows[from] >= height) sums[0] = bit_cast<float>(0x7fc00000u);
    }
    const int64_t first = (expands ? kept[position] : position) * width + column;
    for (int k = 0; k < columns; ++k) {
      store_bits(merged, first + k, Dtype::bytes, encode<L>(sums[k], Dtype::value));
    }
  }
};

// The row of the weight that one position of a sparse gradient steps, as a tensor of its own.
TS_INLINE Entry row_at_position(Entry e, int64_t position) {
  const int64_t first = e.kept[position] * e.width;
  const auto move = [](void*& array, int64_t bytes) TS_INLINE_LAMBDA {
    if (array != nullptr) array = static_cast<char*>(array) + bytes;
  };
  move(e.grad, position * e.width * size_of(e.format.grad));
  move(e.weight, first * size_of(e.format.weight));
  move(e.master, first * master_bytes(e.format.master));
  TS_UNROLL_ON_DEVICE
  for (int a = 0; a < kMostArrays; ++a) move(e.arrays[a], first * size_of(e.format.moments));
  e.origin += static_cast<uint32_t>(first);
  e.numel = e.width;
  return e;
}

}  // namespace twinstep
