// Finds a weight's state among the tensors of a call.
#pragma once

#include "../step/job.h"
#include "checks.h"

namespace twinstep {

// Checks each tensor of state as the plan asks for it, and gives its address on the device.
class StateTensors {
 public:
  StateTensors(ts_list tensors, const Backend& backend, int device, bool are_written = true)
      : tensors_(tensors), pinned_(backend.pinned_memory()), device_(device) {
    if (are_written) check_disjoint(tensors, "state");
  }

  const ts_tensor& at(int64_t index) const {
    if (index < 0 || index >= tensors_.size) refuse("the plan has no state at ", index);
    return tensors_.items[index];
  }

  // A whole tensor of `length` elements, which may be offloaded.
  void* array(int64_t index, int dtype, int64_t length, uintptr_t align = 1) const {
    const ts_tensor& t = at(index);
    const Name name{"state", index};
    const bool is_offloaded = pinned_ != nullptr && t.device == TS_HOST && t.numel != 0;
    check_tensor(t, name, is_offloaded ? TS_HOST : device_, {dtype});
    if (t.numel != length) refuse(name, " must have ", length, " elements, got ", t.numel);
    if (length != 0 && reinterpret_cast<uintptr_t>(t.data) & (align - 1)) {
      refuse(name, " is not aligned to ", align, " bytes");
    }
    void* data = is_offloaded ? pinned_->reach(device_, t.data, length * size_of(dtype)) : t.data;
    if (is_offloaded && data == nullptr) {
      refuse(name, " must be on ", device_name(device_), " or in pinned memory");
    }
    return data;
  }

  // Elements [offset, offset + length) of a tensor on the device.
  void* part(int64_t index, Dtypes dtypes, int64_t offset, int64_t length) const {
    const ts_tensor& t = at(index);
    check_tensor(t, {"state", index}, device_, dtypes);
    if (offset < 0 || offset > t.numel - length) {
      refuse("the plan puts state outside ", Name("state", index));
    }
    return static_cast<char*>(t.data) + offset * size_of(t.dtype);
  }

 private:
  const ts_list tensors_;
  const PinnedMemory* pinned_;
  const int device_;
};

inline void bind_arrays(Entry& entry, const ts_plan_row& plan, const StateTensors& state,
                        Name name) {
  const bool half = size_of(plan.weight_dtype) == 2;
  const bool known_master = plan.master == TS_NO_MASTER ||
                            (plan.master == TS_FULL_MASTER && half) ||
                            ((plan.master == TS_REMAINDER || plan.master == TS_STOCHASTIC) &&
                             plan.weight_dtype == TS_BFLOAT16);
  if (!known_master) {
    refuse(name, " asks for a master that ", dtype_name(plan.weight_dtype), " lacks");
  }
  if (master_bytes(plan.master) != 0) {
    const int dtype = plan.master == TS_FULL_MASTER ? TS_FLOAT32 : TS_INT16;
    entry.master = state.array(plan.master_at, dtype, plan.numel);
  }

  int dtype = plan.weight_dtype == TS_FLOAT64 ? TS_FLOAT64 : TS_FLOAT32;
  if (plan.arrays != 0 && dtype == TS_FLOAT32) {
    const int given = state.at(plan.array_at[0]).dtype;
    if (given == TS_BFLOAT16 || given == TS_UINT8) dtype = given;
  }
  if (dtype == TS_UINT8) {
    const int64_t bytes = PackedLayout(plan.numel, plan.arrays).bytes();
    entry.arrays[0] = state.array(plan.array_at[0], dtype, bytes, 16);
  } else {
    for (int a = 0; a < plan.arrays; ++a) {
      entry.arrays[a] = state.array(plan.array_at[a], dtype, plan.numel);
    }
  }
  entry.format.weight = plan.weight_dtype;
  entry.format.moments = dtype;
  entry.format.master = plan.master;
  entry.format.arrays = plan.arrays;
}

inline void bind_count(Entry& entry, const ts_plan_row& plan, const StateTensors& state) {
  const bool has_powers = plan.power_at[0] != TS_NONE;
  for (int i = 0; has_powers && i < 2; ++i) {
    const int dtype = plan.weight_dtype == TS_FLOAT64 ? TS_FLOAT64 : TS_FLOAT32;
    entry.powers[i] = state.part(plan.power_at[i], {dtype}, 0, 1);
  }
  if (plan.step_at == TS_NONE) return;
  if (plan.step_at == TS_IN_POWERS && has_powers) {
    entry.step_dtype = TS_INT64;  // with no `step`
    return;
  }
  entry.step = has_powers ? state.part(plan.step_at, {TS_INT64}, plan.step_offset, 2)
                          : state.part(plan.step_at, {TS_FLOAT32, TS_INT64, TS_FLOAT64},
                                       plan.step_offset, 1);
  entry.step_dtype = state.at(plan.step_at).dtype;
}

inline std::pair<const ts_plan_row*, int64_t> checked_plan(const ts_step_args& args) {
  const auto [plans, count] = checked_rows<ts_plan_row>(args.plan, "plan", TS_INT64);
  if (args.weights.size != count || args.pass.grads.size != count) {
    refuse("got ", args.weights.size, " weights and ", args.pass.grads.size, " grads for ", count,
           " rows of the plan");
  }
  return {plans, count};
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
