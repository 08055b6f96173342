// The C ABI of the shared source. The framework bindings call nothing else.
//
// Every function checks all of its arguments before it writes anything, and never throws. One
// that takes tensors runs on the device of the first, and never waits for a GPU.
#pragma once

#include <stdint.h>

#define TS_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { TS_OK, TS_REFUSED, TS_FAILED } ts_status;

typedef enum {
  TS_ABSENT,  // an optional tensor that was not given
  TS_FLOAT16,
  TS_BFLOAT16,
  TS_FLOAT32,
  TS_FLOAT64,
  TS_INT16,
  TS_INT64,
  TS_BOOL,
  TS_UINT8,
  TS_INT8,
  TS_INT32,
  TS_OTHER_DTYPE,
} ts_dtype;

// Devices from 0 up are CUDA ordinals.
enum { TS_HOST = -1, TS_OTHER_DEVICE = -2 };

typedef struct {
  void* data;
  int64_t numel;
  const int64_t* shape;
  int32_t ndim;
  int32_t dtype;
  int32_t device;
  int32_t contiguous;  // dense and row-major
} ts_tensor;

typedef struct {
  const ts_tensor* items;
  int64_t size;
} ts_list;

// Calls body(from, to, state) on a framework's threads, for parts of [begin, end).
typedef int32_t (*ts_parallel_for)(int64_t begin, int64_t end, int64_t grain,
                                   void (*body)(int64_t, int64_t, void*), void* state);

typedef struct {
  void* stream;                  // used on a GPU
  int32_t threads;               // used on the host
  ts_parallel_for parallel_for;  // if null, the core uses threads of its own
} ts_context;

// A call runs any of three phases. Tensors on several devices are measured on each, the totals in
// `sums` are combined, and a second call runs the rest. With no phase, a call only checks.
enum {
  TS_MEASURE = 1,  // gradients -> sums
  TS_DECIDE = 2,   // sums -> norms, and whether to skip
  TS_APPLY = 4,    // write the gradients (clip) or the weights (step)
  // Beside those, a step may have this flag. It then judges each tensor by its own norm, and leaves
  // the counters, the verdict and the notice to a later call.
  TS_EACH = 8,
};

// What the multi-tensor operations have in common. `sums` and `norms` hold one cell for each scope
// and then one for each slot. Scope 0 is all gradients, and the others are those of one clip. Only
// a step has more than one scope; elsewhere a gradient's slot is its index.
typedef struct {
  ts_context context;
  ts_tensor workspace;  // int64, of ts_workspace_words() elements; holds nothing between calls
  ts_list grads;
  ts_tensor sums;   // float64
  ts_tensor norms;  // float32 or float64
  int32_t phases;
  // Optional int64. A clip or TS_PREPARE raises it to `alarm_time` if the norm is not finite. An
  // update reads the gradients in its measure phase only if it is above `alarm_time`.
  ts_tensor alarm;
  int64_t alarm_time;
} ts_pass;

// How a 16-bit weight keeps its precision.
typedef enum { TS_NO_MASTER, TS_FULL_MASTER, TS_REMAINDER, TS_STOCHASTIC } ts_master;

// Whose norm a tensor is clipped by.
typedef enum {
  TS_BY_SCOPE,     // that of its scope; scope 0 is not clipped
  TS_BY_OWN_NORM,  // its own
  TS_ADAPTIVE,     // its own, against the running norm in its ts_clip_state
  TS_AS_PREPARED,  // none: its ts_clip_state has the factor and the scale from TS_PREPARE
} ts_clip_kind;

// Where a tensor's sum of squares counts. Wherever it does not, it is still checked for overflow.
typedef enum {
  TS_NOWHERE,  // It is a replica, and the sums of the ranks that hold one are added.
  TS_EVERYWHERE,
  TS_IN_SLOT,  // It is a replica, and only the totals of the ranks that hold one are added.
} ts_counted;

// What the device holds of one tensor's clipping, in a float64 tensor.
typedef struct {
  double running_norm, norms_seen;   // the adaptive clip's state, which starts at 0
  double factor, inverse_scale;      // what TS_PREPARE has decided
  double ratio, beta, warmup_steps;  // the adaptive clip's settings
} ts_clip_state;

// What a step does with a sparse gradient.
typedef enum {
  TS_ALL_ROWS,   // The rows that it lacks are zeros. Plain SGD then leaves those alone.
  TS_OWN_ROWS,   // It steps only the rows that it has, and their state.
  TS_ONLY_DENSE  // It refuses it.
} ts_sparse_kind;

// As a `step_at`, TS_IN_POWERS says that the powers alone hold the exact count.
enum { TS_NONE = -1, TS_IN_POWERS = -2, TS_MOST_ARRAYS = 3, TS_OWN_SETTINGS = 3 };

// One row of the int64 `plan`: what the caller believes of a weight, and where its state lies.
// Each `*_at` indexes ts_step_args.state, and the matching `*_offset` counts that tensor's
// elements.
typedef struct {
  int64_t slot, row, scope;
  int64_t numel, weight_dtype, grad_dtype, master;
  int64_t arrays;  // how many of the rule's arrays of state the weight has
  // If the first is uint8, it holds them all, packed (math/packed.h) in ts_packed_bytes().
  int64_t array_at[TS_MOST_ARRAYS];
  int64_t master_at;
  int64_t step_at, step_offset;      // a float32, float64 or int64 count of steps, or TS_NONE
  int64_t power_at[2];               // Paddle's powers of the betas (step/count.h), or TS_NONE
  int64_t replay_at, replay_offset;  // a ts_replay in an int64 tensor, or TS_NONE
  int64_t clip_at, clip_offset;      // a ts_clip_state, for the last two kinds and for TS_PREPARE
  int64_t origin;   // for a shard, the index of its first element in the whole weight
  int64_t counted;  // a ts_counted
  int64_t l1;       // not 0 if ts_settings.l2 multiplies the weight's sign, and not the weight
  int64_t shape;    // the weight's ts_shape_code(), or 0 if any shape will do
  int64_t clip;     // a ts_clip_kind
  int64_t written;  // for TS_PREPARE: not 0 if the gradient is to be unscaled and clipped in place
  int64_t master_wins;  // not 0 to step from a full master even if the weight has been written
  int64_t sparse;       // a ts_sparse_kind
} ts_plan_row;

// One row of the float64 `settings`.
typedef struct {
  double lr;
  double own[TS_OWN_SETTINGS];  // the rule's own, such as Adam's beta1, beta2 and eps
  double decay;                 // decoupled weight decay
  double l2;                    // weight decay added to the gradient
  double sign;  // multiplies the gradient after the clip and before `l2`: -1 maximizes
  double clip_limit, clip_eps;
} ts_settings;

// The newest settings that any call has brought for one weight. A replayed graph steps by these.
typedef struct {
  int64_t stamp;
  ts_settings settings;
} ts_replay;

// A gradient that has only some rows of its weight. `pass.grads[index]` holds their values. Its
// first axis counts the rows, and its other axes are the weight's last ones.
//
// Repeated rows are summed in the order in which they stand, and a negative number is ignored. A
// number beyond the weight is refused if `rows` is on the host. A GPU cannot refuse without a wait,
// so there it makes the last row's gradient NaN. A gradient that TS_PREPARE is to write must have
// been through ts_merge_rows.
typedef struct {
  int64_t index;
  ts_tensor rows;  // int64, in any order; on the host or on the values' device
} ts_sparse;

typedef struct {
  ts_pass pass;
  ts_list weights;
  ts_list state;        // on the device; arrays and masters may also be in pinned host memory
  ts_list rates;        // empty, or for each row a scalar that multiplies lr, or an empty tensor
  ts_tensor plan;       // on the host
  ts_tensor settings;   // on the host
  ts_tensor counters;   // int64: a ts_counters, and perhaps a window of norms
  ts_tensor scale;      // optional float32: the loss scale that the gradients carry
  ts_tensor found_inf;  // optional: skip if positive
  ts_tensor verdict;    // optional float64: raised to 0 by a clean step, and to 1 by a skipped one
  ts_tensor notice;     // optional int64 in pinned host memory: a ts_skip_log
  // Optional float64, laid out as `sums`: positive where any rank has a gradient. The other slots
  // are left alone, whatever their gradients hold.
  ts_tensor present;
  int64_t scopes;
  int64_t stamp;  // orders `settings` in time: a replayed graph does not undo a later change
  int64_t seed;
  // By ascending index. With any of these, the workspace needs ts_step_words() elements.
  const ts_sparse* sparse;
  int64_t sparse_count;
} ts_step_args;

// Sums the repeated rows of a sparse gradient, as a step does. Each sum goes to the first place
// that has its row, and the other places get zeros. So the row numbers hold for `merged` too.
typedef struct {
  ts_context context;
  ts_tensor workspace;  // int64, of ts_merge_words() elements
  ts_tensor merged;     // like `values`, in other memory
  ts_tensor values, rows;
  int64_t height;  // how many rows the weight has
} ts_merge_args;

enum { TS_SKIP_RING = 64, TS_SKIP_SLOT_BITS = 24 };

// What the host can learn of skipped steps without waiting for the device.
typedef struct {
  int64_t steps, skips;
  // Skip n is at n % TS_SKIP_RING. From the top, its word holds the number of its step, a bit that
  // is set for a spike, and in TS_SKIP_SLOT_BITS the slot at fault plus 1, or 0 if none is known.
  int64_t ring[TS_SKIP_RING];
} ts_skip_log;

typedef enum { TS_STEPPED, TS_OVERFLOW, TS_SPIKE } ts_outcome;

// What the device remembers of an optimizer's steps. If at least two more words follow it, they are
// a ring of the latest norms as doubles, and a step whose norm lies far above those is skipped.
typedef struct {
  int64_t outcome;  // the last step's ts_outcome
  int64_t skipped;
  int64_t stamp;   // the last step's, which tells an interrupted caller whether its step has run
  int64_t spikes;  // Paddle's sharded checkpoints hold the words from here on.
  double sigmas;
  int64_t norms_recorded;
} ts_counters;

// In place of a rule, this runs a step up to the update. It leaves each tensor's factor in its
// ts_clip_state, for the calls of other optimizers, and writes only the gradients that the plan
// names.
enum { TS_PREPARE = -1 };

// In place of a rule, this ends a step whose rule has written a direction and not the weight. It
// takes each direction, given as the gradient, times the rate off the weight, and decays that. It
// counts nothing, and writes only if the outcome in `counters` is TS_STEPPED.
enum { TS_FINISH = -2 };

// When a scaler's hysteresis credits come back.
typedef enum { TS_REFILL_CLEAN, TS_REFILL_GROWTH, TS_REFILL_BACKOFF } ts_refill;

// The float64 `state` of a loss scaler.
typedef struct {
  double verdict;  // -1 until a gradient has been measured
  double clean_steps, credits_spent;
  double growth_factor, backoff_factor, growth_interval, hysteresis, refill, min_scale, max_scale;
} ts_scaler_state;

TS_EXPORT int64_t ts_workspace_words(int64_t tensors, int64_t elements, int64_t rows);
// A hash of a shape. It is never 0.
TS_EXPORT int64_t ts_shape_code(const int64_t* shape, int32_t ndim);

TS_EXPORT ts_status ts_grad_norm(const ts_pass* pass, double norm_type);
// If the norm is not finite the gradients stay. With `always` they are multiplied even then, by the
// 0 or NaN that the frameworks' own clips use.
TS_EXPORT ts_status ts_clip(const ts_pass* pass, double norm_type, double limit, double eps,
                            int32_t always);
// Divides by the scale while it measures, and judges the values that it wrote.
TS_EXPORT ts_status ts_unscale(const ts_pass* pass, ts_tensor scale, ts_tensor verdict);
// Updates the weights by the rule with this code, which is its place in math/rules/all.h.
TS_EXPORT ts_status ts_step(const ts_step_args* args, int64_t rule);
// The size of the workspace for this very call. It reads only the device of `pass.workspace`.
TS_EXPORT ts_status ts_step_words(const ts_step_args* args, int64_t rule, int64_t* words);
TS_EXPORT int64_t ts_merge_words(int64_t rows);
TS_EXPORT ts_status ts_merge_rows(const ts_merge_args* args);
// Consumes the verdict in `state`. Sets `notice` when an overflow leaves the scale at its floor.
TS_EXPORT ts_status ts_update_scale(ts_context context, ts_tensor state, ts_tensor scale,
                                    ts_tensor notice);
// target[:, column:column + width] = values, for 8-byte matrices, with `values` on the host.
TS_EXPORT ts_status ts_write(ts_context context, ts_tensor target, ts_tensor values,
                             int64_t column);

// The size of the packed state of one tensor that has so many of its rule's arrays.
TS_EXPORT int64_t ts_packed_bytes(int64_t numel, int64_t arrays);
// Packs a tensor's arrays of state, which are float32, bfloat16 or float16.
TS_EXPORT ts_status ts_pack(ts_context context, ts_tensor packed, ts_list arrays, int64_t rule);
// Writes the bfloat16 values of array `which`, of the `arrays` that are packed.
TS_EXPORT ts_status ts_unpack(ts_context context, ts_tensor values, ts_tensor packed, int64_t rule,
                              int64_t arrays, int64_t which);

// Pinned host memory for a GPU's state. These three are the only functions that wait or allocate.
// The memory holds zeros, and `*memory` is null if there is too little.
TS_EXPORT ts_status ts_pin(int32_t device, int64_t bytes, void** memory);
// Frees it, once the device has finished all that was launched on it.
TS_EXPORT ts_status ts_unpin(int32_t device, void* memory);
TS_EXPORT ts_status ts_wait(int32_t device);

// Why this thread's last call did not return TS_OK.
TS_EXPORT const char* ts_last_error(void);

#ifdef __cplusplus
}
#endif
