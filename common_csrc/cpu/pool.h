// A thread pool that survives fork. OpenMP does not: a parallel region hangs in a forked child.
#pragma once

#include <stdint.h>

#include <algorithm>

#include "../math/norm.h"

namespace twinstep {

inline int useful_threads(int64_t elements, int threads) {
  constexpr int64_t kElementsPerThread = 8 * kTile;  // less is not worth waking a thread
  return std::clamp<int64_t>(elements / kElementsPerThread, 1, std::max(threads, 1));
}

// Runs task(state, i) for every i in [0, count) on up to `threads` threads, the caller among them,
// in the default floating-point mode. If another thread is using the pool, the caller works alone.
void run_tasks(int threads, int64_t count, void (*task)(const void*, int64_t), const void* state);

template <class Task>
void parallel_for(int threads, int64_t count, const Task& task) {
  run_tasks(
      threads, count, [](const void* self, int64_t i) { (*static_cast<const Task*>(self))(i); },
      &task);
}

// Calls body(begin, end) over [0, count), in ranges of `grain`.
template <class Body>
void for_each_range(int64_t count, int64_t grain, int threads, Body body) {
  parallel_for(threads, (count + grain - 1) / grain,
               [&](int64_t task) { body(task * grain, std::min((task + 1) * grain, count)); });
}

}  // namespace twinstep
