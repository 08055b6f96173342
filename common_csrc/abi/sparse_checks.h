// Checks sparse gradients, and finds room in a workspace for merging them.
#pragma once

#include "../step/sparse_job.h"
#include "state_checks.h"

namespace twinstep {

// Hands out the parts of a workspace. Without one, it only adds up their sizes.
class Room {
 public:
  explicit Room(void* base = nullptr) : base_(static_cast<char*>(base)) {}

  template <class T>
  T* take(int64_t count) {
    char* part = base_ == nullptr ? nullptr : base_ + bytes_;
    bytes_ += (count * sizeof(T) + 15) / 16 * 16;
    return reinterpret_cast<T*>(part);
  }
  int64_t words() const { return bytes_ / 8; }

 private:
  char* base_;
  int64_t bytes_ = 0;
};

inline void place_groups(Merge& merge, Room& room) {
  merge.kept = room.take<int64_t>(merge.count);
  for (int32_t** part : {&merge.order, &merge.starts, &merge.lengths}) {
    *part = room.take<int32_t>(merge.count);
  }
  merge.spare = room.take<int32_t>(kSparePerRow * merge.count);
}

// A Merge, and the way of its row numbers to a GPU.
struct PlannedMerge {
  Merge merge{};
  const int64_t* host_rows = nullptr;

  PlannedMerge(const ts_tensor& values, const ts_tensor& rows, int64_t height, int device,
               Name name) {
    check_tensor(values, name, device, kFloats);
    check_tensor(rows, "the row numbers", rows.device == TS_HOST ? TS_HOST : device, {TS_INT64});
    if (values.ndim < 1 || values.shape[0] != rows.numel || rows.numel > 1 << 28) {
      refuse(name, " has ", rows.numel, " row numbers, and values of shape ", shape_text(values));
    }
    merge.rows = static_cast<const int64_t*>(rows.data);
    merge.values = values.data;
    merge.dtype = values.dtype;
    merge.height = height;
    merge.width = width_of(values);
    merge.count = values.numel == 0 ? 0 : rows.numel;
    if (merge.width > UINT32_MAX) refuse(name, " has rows of too many elements");
    if (rows.device != TS_HOST) return;
    for (int64_t i = 0; i < merge.count; ++i) {
      if (merge.rows[i] < height) continue;
      refuse(name, " has row ", merge.rows[i], ", but its weight has ", height, " rows");
    }
    if (device != TS_HOST) host_rows = merge.rows;
  }

  static int64_t width_of(const ts_tensor& values) {
    int64_t width = 1;
    for (int axis = 1; axis < values.ndim; ++axis) width *= values.shape[axis];
    return width;
  }

  void place(Room& room) {
    if (host_rows != nullptr) merge.rows = room.take<int64_t>(merge.count);
    place_groups(merge, room);
  }

  void run(const Backend& backend, Place place) const {
    if (host_rows != nullptr && merge.count != 0) {
      backend.write(place,
                    {reinterpret_cast<uint64_t*>(const_cast<int64_t*>(merge.rows)),
                     reinterpret_cast<const uint64_t*>(host_rows), 1, merge.count, merge.count});
    }
    backend.merge(place, merge);
  }
};

// A step's gradients, with a merged one in the place of each sparse one. A merged one keeps its
// shape, even where it has been expanded to all rows.
class MergedGradients {
 public:
  MergedGradients(const ts_step_args& args, int64_t rule, Room& room)
      : grads_(args.pass.grads.items, args.pass.grads.items + args.pass.grads.size) {
    const auto [plans, count] = checked_plan(args);
    plans_ = plans;
    for (int64_t n = 0, last = -1; n < args.sparse_count; last = args.sparse[n++].index) {
      const int64_t i = args.sparse[n].index;
      if (i <= last || i >= count) refuse("sparse gradients must be listed in the order of grads");
      add(args, rule, args.sparse[n], plans[i], room);
    }
  }

  ts_list grads() const { return {grads_.data(), static_cast<int64_t>(grads_.size())}; }

  // Tells the entries which rows they step.
  void bind(std::vector<Entry>& entries) const {
    for (const auto& [i, planned] : merges_) {
      if (is_packed(entries[i].format) && plans_[i].sparse == TS_OWN_ROWS) {
        refuse("lazy_mode=True cannot be combined with moment_dtype='int8'");
      }
      if (planned.merge.expands) continue;
      entries[i].kept = planned.merge.kept;
      entries[i].width = planned.merge.width;
    }
  }

  void run(const Backend& backend, Place place) const {
    for (const auto& each : merges_) each.second.run(backend, place);
  }

 private:
  // Whether the step would move a weight whose gradient is zero. A replayed graph may get a decay.
  static bool moves_all_rows(const ts_step_args& args, int64_t rule, const ts_plan_row& plan) {
    if (rule == TS_PREPARE || plan.sparse == TS_OWN_ROWS) return false;
    const auto [settings, count] = checked_rows<ts_settings>(args.settings, "settings", TS_FLOAT64);
    if (plan.row < 0 || plan.row >= count) refuse("the plan has a row out of range");
    return rule != Rules::code_of<Sgd>() || plan.arrays != 0 || plan.replay_at != TS_NONE ||
           settings[plan.row].l2 != 0 || settings[plan.row].decay != 0;
  }

  void add(const ts_step_args& args, int64_t rule, const ts_sparse& sparse, const ts_plan_row& plan,
           Room& room) {
    const Name name{"grads", sparse.index};
    const ts_tensor& weight = args.weights.items[sparse.index];
    ts_tensor& grad = grads_[sparse.index];
    if (plan.sparse != TS_ALL_ROWS && plan.sparse != TS_OWN_ROWS) refuse(name, " must be dense");
    const int axes = grad.ndim - 1;
    if (axes < 0 || axes > weight.ndim ||
        !std::equal(grad.shape + 1, grad.shape + grad.ndim, weight.shape + weight.ndim - axes)) {
      refuse(name, " has values of shape ", shape_text(grad), ", which are no rows of ",
             shape_text(weight));
    }
    if (weight.numel == 0 && grad.numel != 0) refuse(name, " has rows, but its weight has none");
    const int64_t height = weight.numel / std::max<int64_t>(PlannedMerge::width_of(grad), 1);
    PlannedMerge planned(grad, sparse.rows, height, args.pass.workspace.device, name);
    if (rule == TS_PREPARE && plan.written) return;

    Merge& merge = planned.merge;
    merge.expands = moves_all_rows(args, rule, plan) && (args.pass.phases & TS_APPLY);
    if (merge.expands) grad.numel = weight.numel;
    grad.data = merge.merged = room.take<char>(grad.numel * size_of(grad.dtype));
    grad.device = args.pass.workspace.device, grad.contiguous = true;
    planned.place(room);
    merges_.emplace_back(sparse.index, planned);
  }

  const ts_plan_row* plans_;
  std::vector<ts_tensor> grads_;
  std::vector<std::pair<int64_t, PlannedMerge>> merges_;
};

}  // namespace twinstep
