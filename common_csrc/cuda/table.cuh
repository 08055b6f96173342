// Brings a job's entries to the device, as kernel arguments.
//
// An entry is 34 columns of 32 bits. Many are the same in all entries: null pointers, flags, and
// the upper halves of sizes and addresses. Those travel once, so that a launch holds more entries.
#pragma once

#include <vector>

#include "upload.cuh"

namespace twinstep::table {

// What lies before the entries.
struct Prefix {
  unsigned arrivals;  // of the decide kernel's blocks
  // An update's copy of the alarm. A clip on another stream may raise the alarm itself at any time,
  // and all threads of the measure and decide kernels must agree on whether to look.
  int64_t alarm;
};
static_assert(sizeof(Prefix) == kTablePrefix);

constexpr int kColumns = sizeof(Entry) / 4;

struct Columns {
  uint32_t values[kColumns];
};

struct Packing {
  Columns first;            // the first entry, which has the common columns
  int8_t places[kColumns];  // of each column among those that travel, or -1 for a common one
  int width;                // how many travel for each entry
};

template <class Words>
__global__ void __launch_bounds__(kUploadThreads)
    upload_kernel(Prefix* prefix, const int64_t* alarm, uint32_t* target, int entries,
                  const __grid_constant__ Packing packing, const __grid_constant__ Words payload) {
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread == 0) *prefix = {0, alarm != nullptr ? *alarm : 0};
  for (int i = thread; i < entries * kColumns; i += gridDim.x * blockDim.x) {
    const int column = i % kColumns, place = packing.places[column];
    const int at = i / kColumns * packing.width + place;
    target[i] = place < 0 ? packing.first.values[column]
                          : static_cast<uint32_t>(payload.words[at / 2] >> at % 2 * 32);
  }
}

// Fills `packed` with the columns that differ between entries, entry after entry.
inline Packing pack(const Job& job, std::vector<uint32_t>& packed) {
  Packing packing{};
  Columns differences{};
  if (job.entry_count > 0) packing.first = bit_cast<Columns>(job.entries[0]);
  for (int64_t i = 1; i < job.entry_count; ++i) {
    const auto own = bit_cast<Columns>(job.entries[i]);
    for (int c = 0; c < kColumns; ++c) {
      differences.values[c] |= own.values[c] ^ packing.first.values[c];
    }
  }
  int travelling[kColumns];
  for (int c = 0; c < kColumns; ++c) {
    packing.places[c] = differences.values[c] != 0 ? packing.width : -1;
    if (differences.values[c] != 0) travelling[packing.width++] = c;
  }
  packed.resize(job.entry_count * packing.width);
  uint32_t* next = packed.data();
  for (int64_t i = 0; i < job.entry_count; ++i) {
    for (int k = 0; k < packing.width; ++k) {
      *next++ = element_at<uint32_t>(job.entries + i, travelling[k]);
    }
  }
  return packing;
}

// Returns the job as the kernels see it. Its rows are null if they fit in a Payload.
inline Job on_device(const Launcher& launcher, Job job) {
  auto* prefix = static_cast<Prefix*>(job.table);
  auto* entries = reinterpret_cast<Entry*>(prefix + 1);
  const int64_t* alarm = job.updates() ? job.alarm : nullptr;

  thread_local std::vector<uint32_t> packed;
  const Packing packing = pack(job, packed);
  const int64_t most = launcher.payload_limit() / 4 / std::max(packing.width, 1);
  // A job without entries needs its prefix too.
  for (int64_t first = 0; first == 0 || first < job.entry_count; first += most) {
    const int count = static_cast<int>(std::min(most, job.entry_count - first));
    const auto launch = [&](const auto& payload) {
      launcher.launch("launch the upload kernel", upload_kernel<std::decay_t<decltype(payload)>>,
                      (count * kColumns + kUploadThreads - 1) / kUploadThreads, kUploadThreads,
                      prefix, alarm, reinterpret_cast<uint32_t*>(entries + first), count, packing,
                      payload);
    };
    with_payload(packed.data() + first * packing.width, 4 * count * packing.width, launch);
  }

  Row* rows = nullptr;
  if (const int64_t words = job.row_count * sizeof(Row) / 8; 8 * words > launcher.payload_limit()) {
    rows = reinterpret_cast<Row*>(entries + job.entry_count);
    upload(launcher, {reinterpret_cast<uint64_t*>(rows),
                      reinterpret_cast<const uint64_t*>(job.rows), 1, words, words});
  }
  job.entries = entries;
  job.rows = rows;
  if (alarm != nullptr) job.alarm = &prefix->alarm;
  job.notice = launcher.mapped(job.notice);
  return job;
}

}  // namespace twinstep::table
