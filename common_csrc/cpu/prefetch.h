// The hardware prefetcher stops at the end of each page, and takes some lines to find the next.
#pragma once

#include "../math/lanes.h"

namespace twinstep {

// How far ahead to ask: in a pass that reads one array, and in one that writes several.
constexpr int kReadAheadBytes = 4096, kWriteAheadBytes = 512;

// The bytes may lie beyond the array.
TS_INLINE void prefetch(const void* array, int64_t offset, int64_t bytes) {
  constexpr int kLineBytes = 64;
  const uintptr_t first = reinterpret_cast<uintptr_t>(array) + offset;
  for (int64_t i = 0; i < bytes; i += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(first + i));
  }
}

}  // namespace twinstep
