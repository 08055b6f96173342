// A call as the back ends get it. Its arguments have been checked, and are plain pointers now.
#pragma once

#include "../math/norm.h"
#include "../math/stepper.h"
#include "../twinstep.h"
#include "fp8_job.h"
#include "matrix_job.h"

namespace twinstep {

constexpr int kScopeBits = 21;
static_assert(kMostArrays == TS_MOST_ARRAYS);

// One tensor of a call. A GPU gets these in kernel arguments (cuda/table.cuh), so they are small.
struct Entry {
  void* grad;
  void* weight;
  void* arrays[kMostArrays];  // packed ones are all in the first
  void* master;
  int64_t numel;
  uint32_t first_tile;  // tiles are numbered through all entries
  int32_t slot, row;
  uint32_t origin;  // random bits use the low 32 bits of an index
  uint32_t scope : kScopeBits, counted : 2, clip : 2, l1 : 1, written : 1, master_wins : 1,
      step_dtype : 4;
  Format format;

  // Only the decision between the passes reads these. Each may be null.
  void* step;
  void* powers[2];
  ts_replay* replay;
  ts_clip_state* clip_state;
  // A GPU sorts the entries by format, but sums keep the caller's order. The caller's entry i is
  // then at `i ^ entries[i].moved`.
  uint32_t moved;

  // A sparse gradient has `width` elements for each of these rows of the weight. It is merged, and
  // -1 stands for each row that was repeated or ignored. `numel` counts the gradient's elements.
  uint32_t width;
  const int64_t* kept;

  TS_INLINE uint32_t folded_index(int64_t i) const {
    return folded(origin + static_cast<uint32_t>(i));
  }

  // The loops without checks cannot do L1 decay. They also fold one index for many elements.
  TS_INLINE bool needs_checks() const { return l1 || origin % 64 != 0; }
};
static_assert(sizeof(Entry) == 136);

// The settings that a group of tensors shares.
struct Row {
  ts_settings settings;
  // A Cell in 8 bytes, so that 400 rows fit in one launch too: the address of a float32 or float64
  // multiplier of lr, plus 1 for float64.
  uintptr_t rate;

  TS_INLINE Cell rate_cell() const {
    return {reinterpret_cast<const void*>(rate & ~uintptr_t{1}),
            rate & 1 ? TS_FLOAT64 : TS_FLOAT32};
  }
};

enum class Action : int32_t { kNorm, kClip, kUnscale, kStep };

struct Job {
  Action action;
  int32_t phases;
  double norm_type;

  const Entry* entries;  // on the host, until a back end points these at its own copies
  const Row* rows;
  int64_t entry_count, row_count, tile_count, element_count;

  // Parts of the workspace.
  void* table;  // room for a device's copy of the entries and rows, after kTablePrefix bytes
  Decision* decisions;
  double* entry_sums;
  double* tile_sums;

  double* sums;
  const double* present;
  void* norms;
  int64_t scopes, cells;
  bool double_norms;

  int32_t rule;  // the code of a step's update rule, or TS_PREPARE
  Cell scale, found_inf;
  ts_counters* counters;
  uint32_t window;  // of norms behind the counters
  double* verdict;
  int64_t* notice;
  int64_t stamp;
  uint64_t seed;
  int64_t* alarm;
  int64_t alarm_time;
  bool clips_always;
  bool finishes;  // whether the caller's rule was TS_FINISH, which runs as SGD

  TS_INLINE bool runs(int phase) const { return (phases & phase) != 0; }

  // Whether the second pass writes weights, and not gradients.
  TS_INLINE bool updates() const { return action == Action::kStep && rule != TS_PREPARE; }

  // Whether the first pass reads the gradients. If it does not, their sums are 0.
  TS_INLINE bool looks() const { return alarm == nullptr || !updates() || *alarm > alarm_time; }

  // Finds the last entry that starts at or before `tile`. Empty entries own no tile, and are never
  // found.
  TS_INLINE int64_t entry_of(int64_t tile) const {
    int64_t low = 0, high = entry_count;
    while (high - low > 1) {
      const int64_t middle = (low + high) / 2;
      (entries[middle].first_tile <= tile ? low : high) = middle;
    }
    return low;
  }
};

constexpr int64_t kTablePrefix = 16;

struct ScaleUpdate {
  ts_scaler_state* state;
  float* scale;
  int64_t* notice;
};

// Copies `rows` rows of `width` host words to rows that start `pitch` words apart.
struct Write {
  uint64_t* target;
  const uint64_t* values;
  int64_t rows, width, pitch;
};

// Turns a rule's arrays into packed state, or packed state into bfloat16 arrays.
struct Repack {
  uint8_t* packed;
  void* arrays[kMostArrays];  // null for one that is not to be unpacked
  int32_t dtypes[kMostArrays];
  int32_t rule, count;
  int64_t numel;
  bool packs;

  TS_INLINE PackedLayout layout() const { return {numel, count}; }
};

struct Place {
  int device;
  ts_context context;
};

// Host memory that a GPU's kernels read and write across the bus.
class PinnedMemory {
 public:
  // Returns null if there is too little.
  virtual void* allocate(int device, int64_t bytes) const = 0;
  virtual void release(int device, void* memory) const = 0;
  // Returns once all that has been launched on the device has finished.
  virtual void wait(int device) const = 0;
  // Returns the address at which kernels reach these bytes, or null if they are not pinned.
  virtual void* reach(int device, void* memory, int64_t bytes) const = 0;

 protected:
  ~PinnedMemory() = default;
};

struct Average;  // These two are in average_job.h.
struct Narrowing;
struct Merge;  // in sparse_job.h

// Back ends report a failure of the device by throwing.
class Backend {
 public:
  virtual void run(Place place, const Job& job) const = 0;
  virtual void update_scale(Place place, const ScaleUpdate& update) const = 0;
  virtual void write(Place place, const Write& write) const = 0;
  virtual void repack(Place place, const Repack& repack) const = 0;
  virtual void average(Place place, const Average& average) const = 0;
  virtual void narrow(Place place, const Narrowing& narrowing) const = 0;
  virtual void merge(Place place, const Merge& merge) const = 0;
  virtual void mix(Place place, const Mix& mix) const = 0;
  // Null for a back end that runs on the host.
  virtual const PinnedMemory* pinned_memory() const = 0;
  virtual void fp8_cast(Place place, const Fp8Cast& cast) const = 0;
  virtual void fp8_collect(Place place, const Fp8Collect& collect) const = 0;
  virtual void fp8_update(Place place, const Fp8Update& update) const = 0;

 protected:
  ~Backend() = default;
};

const Backend& cpu_backend();
const Backend& cuda_backend();

// Lets a test send host tensors to another back end, such as the CUDA source under an emulator.
// Null restores the CPU's.
void set_host_backend(const Backend* backend);

}  // namespace twinstep
