// Finds a weight's state in the buffers of a call.
#pragma once

#include "../step/job.h"
#include "checks.h"

namespace twinstep {

// Returns the buffers with the addresses at which the back end reaches them. They last until this
// thread's next call.
inline ts_list reachable_buffers(ts_list given, const Backend& backend, int device) {
  thread_local std::vector<ts_tensor> buffers;
  buffers.assign(given.items, given.items + given.size);
  const PinnedMemory* pinned = backend.pinned_memory();
  for (int64_t i = 0; i < given.size; ++i) {
    ts_tensor& buffer = buffers[i];
    const bool is_offloaded = pinned != nullptr && buffer.device == TS_HOST && buffer.numel != 0;
    check_tensor(buffer, {"buffers", i}, is_offloaded ? TS_HOST : device,
                 {TS_FLOAT32, TS_INT64, TS_BFLOAT16, TS_FLOAT64, TS_INT16, TS_UINT8});
    if (!is_offloaded) continue;
    buffer.data = pinned->reach(device, buffer.data, buffer.numel * size_of(buffer.dtype));
    if (buffer.data == nullptr) {
      refuse(Name("buffers", i), " must be on ", device_name(device), " or in pinned memory");
    }
  }
  return {buffers.data(), given.size};
}

// The place that a plan gives for some state. One outside the buffers is refused.
struct Region {
  void* data;
  int dtype;

  Region(ts_list buffers, int64_t index, int64_t offset, int64_t length, int64_t align, Name name) {
    if (index < 0 || index >= buffers.size || offset < 0 ||
        offset > buffers.items[index].numel - length) {
      refuse(name, " puts state outside the buffers");
    }
    dtype = buffers.items[index].dtype;
    data = static_cast<char*>(buffers.items[index].data) + offset * size_of(dtype);
    if (length != 0 && reinterpret_cast<uintptr_t>(data) & (align - 1)) {
      refuse(name, " puts state at an address that is not aligned to ", align, " bytes");
    }
  }
};

inline void bind_state(Entry& entry, const ts_plan_row& plan, int arrays, ts_list buffers,
                       Name name) {
  const bool half = size_of(plan.weight_dtype) == 2;
  const bool known_master = plan.master == TS_NO_MASTER ||
                            (plan.master == TS_FULL_MASTER && half) ||
                            ((plan.master == TS_REMAINDER || plan.master == TS_STOCHASTIC) &&
                             plan.weight_dtype == TS_BFLOAT16);
  if (!known_master)
    refuse(name, " asks for a master that ", dtype_name(plan.weight_dtype), " lacks");

  const Region header(buffers, plan.header_buffer, plan.header_offset, TS_HEADER_WORDS, 8, name);
  bool fits = header.dtype == TS_INT64;
  const bool is_double = plan.weight_dtype == TS_FLOAT64;
  entry.format.moments = is_double ? TS_FLOAT64 : TS_FLOAT32;
  if (arrays != 0) {
    const int dtype = Region(buffers, plan.moments_buffer, 0, 0, 1, name).dtype;
    const int64_t length =
        dtype == TS_UINT8 ? PackedLayout(plan.numel, arrays).bytes() : arrays * padded(plan.numel);
    const Region moments(buffers, plan.moments_buffer, plan.moments_offset, length, 16, name);
    const bool is_compact = dtype == TS_BFLOAT16 || dtype == TS_UINT8;
    fits = fits && (dtype == entry.format.moments || (is_compact && !is_double));
    entry.moments = moments.data;
    entry.format.moments = moments.dtype;
  }
  if (master_bytes(plan.master) != 0) {
    const Region master(buffers, plan.master_buffer, plan.master_offset, plan.numel, 16, name);
    fits = fits && master.dtype == (plan.master == TS_FULL_MASTER ? TS_FLOAT32 : TS_INT16);
    entry.master = master.data;
  }
  if (!fits) refuse(name, " puts state in a buffer of the wrong dtype");
  entry.header = static_cast<Header*>(header.data);
  entry.format.weight = plan.weight_dtype;
  entry.format.master = plan.master;
  entry.format.arrays = arrays;
}

inline ts_tally* checked_tally(const ts_plan_row& plan, ts_list buffers, Name name) {
  const Region tally(buffers, plan.tally_buffer, plan.tally_offset, sizeof(ts_tally) / 8, 8, name);
  if (tally.dtype != TS_FLOAT64) refuse(name, " puts a tally in a buffer of the wrong dtype");
  return static_cast<ts_tally*>(tally.data);
}

inline void check_rule(int64_t code) {
  if (code < 0 || code >= Rules::kCount) refuse("unknown update rule ", code);
}

inline void check_arrays(int64_t arrays, int code, Name name) {
  if (code == TS_PREPARE && arrays != 0) refuse(name, " has arrays of state, but no rule");
  Rules::visit(code, [&](auto rule) {
    using Rule = decltype(rule);
    if (arrays < Rule::kFewestArrays || arrays > kArraysOf<Rule>) {
      refuse(name, " has ", arrays, " arrays of state, but ", Rule::kName, " takes from ",
             Rule::kFewestArrays, " to ", kArraysOf<Rule>);
    }
  });
}

}  // namespace twinstep
