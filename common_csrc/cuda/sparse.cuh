// Sparse gradients on a GPU: a stable merge sort finds the repeated rows. Each thread works out
// where one position belongs, so no kernel needs a barrier or an atomic.
#pragma once

#include "../step/sparse_job.h"
#include "tile.cuh"

namespace twinstep {

constexpr int64_t kFirstRun = 256;

template <class Body>
__device__ __forceinline__ void for_each_by_thread(int64_t count, Body body) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) body(i);
}

// The first index in [low, high) of a sorted list of positions whose key is at least `key`.
__device__ __forceinline__ int64_t first_at_least(const Merge& m, const int32_t* sorted,
                                                  int64_t low, int64_t high, int64_t key) {
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (m.key(sorted[middle]) < key) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// Sorts runs of kFirstRun positions, by counting those that come before each.
__global__ void __launch_bounds__(kTileThreads) rank_kernel(Merge m, int32_t* to) {
  for_each_by_thread(m.count, [&](int64_t i) {
    const int64_t begin = i & -kFirstRun, end = at_most(begin + kFirstRun, m.count), key = m.key(i);
    int64_t place = begin;
    for (int64_t j = begin; j < end; ++j) place += m.key(j) < key + (j < i);
    to[place] = i;
  });
}

// Joins each two sorted runs. Among equal keys, those of the left run come first.
__global__ void __launch_bounds__(kTileThreads)
    join_kernel(Merge m, const int32_t* from, int32_t* to, int64_t run) {
  for_each_by_thread(m.count, [&](int64_t i) {
    const int64_t own = i & -run, other = own ^ run;
    const int64_t end = at_least(other, at_most(other + run, m.count));
    const int64_t before = first_at_least(m, from, other, end, m.key(from[i]) + (other < own));
    to[at_most(own, other) + (i - own) + (before - other)] = from[i];
  });
}

__global__ void __launch_bounds__(kTileThreads) group_kernel(Merge m) {
  for_each_by_thread(m.count, [&](int64_t i) {
    const int64_t position = m.order[i], key = m.key(position);
    const bool is_first = key < m.height && (i == 0 || m.key(m.order[i - 1]) != key);
    m.starts[position] = i;
    m.lengths[position] = is_first ? first_at_least(m, m.order, i, m.count, key + 1) - i : 0;
    m.kept[position] = is_first ? key : -1;
  });
}

__global__ void __launch_bounds__(kTileThreads) zero_kernel(Merge m) {
  const int64_t bytes = m.height * m.width * size_of(m.dtype);  // A workspace's parts are padded.
  for_each_by_thread((bytes + 7) / 8, [&](int64_t i) { set_element(m.merged, i, uint64_t{0}); });
}

__global__ void __launch_bounds__(kTileThreads) sum_kernel(Merge m) {
  for_each_by_thread(m.count * m.width, [&](int64_t i) {
    visit_dtype(m.dtype,
                [&](auto dtype) { m.sum<decltype(dtype), 1>(i / m.width, i % m.width, 1); });
  });
}

inline void launch_merge(const Launcher& launcher, const Merge& m) {
  const auto blocks = [](int64_t threads) { return (threads + kTileThreads - 1) / kTileThreads; };
  if (m.expands) {
    launcher.launch("launch the zeroing kernel", zero_kernel, blocks(m.height * m.width / 8),
                    kTileThreads, m);
  }
  if (m.count == 0) return;
  int32_t *sorted = m.order, *other = m.spare;  // The last pass must write `order`.
  for (int64_t run = kFirstRun; run < m.count; run *= 2) std::swap(sorted, other);
  launcher.launch("launch the ranking kernel", rank_kernel, blocks(m.count), kTileThreads, m,
                  sorted);
  for (int64_t run = kFirstRun; run < m.count; run *= 2, std::swap(sorted, other)) {
    launcher.launch<Merge, const int32_t*, int32_t*, int64_t>("launch the joining kernel",
                                                              join_kernel, blocks(m.count),
                                                              kTileThreads, m, sorted, other, run);
  }
  launcher.launch("launch the grouping kernel", group_kernel, blocks(m.count), kTileThreads, m);
  launcher.launch("launch the summing kernel", sum_kernel, blocks(m.count * m.width), kTileThreads,
                  m);
}

}  // namespace twinstep
