// The C ABI: turns arguments into a checked Job, and hands it to the device's back end.
#include <functional>

#include "dispatch.h"
#include "sparse_checks.h"

namespace twinstep {
namespace {

// Byte offsets of the parts of a workspace.
struct WorkspaceLayout {
  int64_t decisions, entry_sums, tile_sums, end;

  WorkspaceLayout(int64_t entries, int64_t rows, int64_t tiles)
      : decisions(kTablePrefix + entries * sizeof(Entry) + rows * sizeof(Row)),
        entry_sums(decisions + entries * sizeof(Decision)),
        tile_sums(entry_sums + entries * sizeof(double)),
        end(tile_sums + tiles * sizeof(double)) {}
};

// Builds a Job in storage that each thread keeps, so that a steady step allocates nothing.
class JobBuilder {
 public:
  Job job{};
  std::vector<Entry>& entries = storage<Entry>();
  std::vector<Row>& rows = storage<Row>();
  const int device;

  JobBuilder(const ts_pass& pass, Action action, double norm_type, int64_t scopes = 1)
      : device(pass.workspace.device), pass_(pass), backend_(backend_for(device)) {
    const int known = TS_MEASURE | TS_DECIDE | TS_APPLY | (action == Action::kStep ? TS_EACH : 0);
    if (pass.phases & ~known) refuse("unknown phases ", pass.phases);
    if ((pass.phases & TS_APPLY) && (action == Action::kNorm || action == Action::kUnscale)) {
      refuse("this operation has no apply phase");
    }
    if (!(norm_type > 0)) refuse("norm_type must be positive, got ", norm_type);
    if (scopes < 1 || scopes >= 1 << kScopeBits) refuse("scopes must be positive, got ", scopes);
    if (pass.sums.numel > INT32_MAX) refuse("sums has too many cells: ", pass.sums.numel);
    job.action = action;
    job.phases = pass.phases;
    job.norm_type = norm_type;
    job.scopes = scopes;
    job.alarm = checked_scalar<int64_t>(pass.alarm, "alarm", device, {TS_INT64});
    job.alarm_time = pass.alarm_time;
    job.cells = pass.sums.numel;
    const int64_t least = scopes + (action == Action::kStep ? 0 : pass.grads.size);
    job.sums = checked_array<double>(pass.sums, "sums", device, {TS_FLOAT64}, least);
    job.norms =
        checked_array<void>(pass.norms, "norms", device, {TS_FLOAT32, TS_FLOAT64}, job.cells);
    job.double_norms = pass.norms.dtype == TS_FLOAT64;

    entries.assign(pass.grads.size, Entry{});
    rows.clear();
    for (int64_t i = 0; i < pass.grads.size; ++i) {
      const ts_tensor& grad = pass.grads.items[i];
      check_tensor(grad, {"grads", i}, device, kFloats);
      if (grad.dtype == TS_FLOAT64 && !job.double_norms) {
        refuse("norms must be float64, since ", Name("grads", i), " is");
      }
      Entry& entry = entries[i];
      entry.grad = grad.data;
      entry.numel = grad.numel;
      entry.first_tile = job.tile_count;
      entry.slot = i;
      entry.counted = TS_EVERYWHERE;
      entry.format.grad = grad.dtype;
      job.tile_count += tiles_in(grad.numel);
      job.element_count += grad.numel;
      if (job.tile_count > UINT32_MAX) refuse("grads has too many elements");
    }
    if (action == Action::kClip || action == Action::kUnscale) check_disjoint(pass.grads, "grads");
  }

  void add_row(const ts_settings& s, uintptr_t rate = 0) {
    if (!(s.clip_limit >= 0)) refuse("the clip limit must be at least 0, got ", s.clip_limit);
    if (!(s.clip_eps >= 0)) refuse("the clip eps must be at least 0, got ", s.clip_eps);
    rows.push_back({s, rate});
  }

  void use_scaler(const ts_tensor& scale, const ts_tensor& verdict) {
    job.scale = {checked_scalar<void>(scale, "scale", device, {TS_FLOAT32}), TS_FLOAT32};
    job.verdict = checked_scalar<double>(verdict, "verdict", device, {TS_FLOAT64});
  }

  // `merged` runs first, once all has been checked.
  void run(const MergedGradients* merged = nullptr) {
    job.entries = entries.data();
    job.entry_count = entries.size();
    job.rows = rows.data();
    job.row_count = rows.size();
    const WorkspaceLayout layout(job.entry_count, job.row_count, job.tile_count);
    char* base =
        checked_array<char>(pass_.workspace, "workspace", device, {TS_INT64}, layout.end / 8);
    job.table = base;
    job.decisions = reinterpret_cast<Decision*>(base + layout.decisions);
    job.entry_sums = reinterpret_cast<double*>(base + layout.entry_sums);
    job.tile_sums = reinterpret_cast<double*>(base + layout.tile_sums);
    if (job.phases == 0) return;
    if (merged != nullptr) merged->run(backend_, {device, pass_.context});
    backend_.run({device, pass_.context}, job);
  }

 private:
  template <class T>
  static std::vector<T>& storage() {
    thread_local std::vector<T> items;
    return items;
  }

  const ts_pass& pass_;
  const Backend& backend_;
};

void add_rows(JobBuilder& builder, const ts_step_args& args) {
  const auto [settings, count] = checked_rows<ts_settings>(args.settings, "settings", TS_FLOAT64);
  if (args.rates.size != 0 && args.rates.size != count) {
    refuse("got ", args.rates.size, " rates for ", count, " rows of settings");
  }
  for (int64_t i = 0; i < count; ++i) {
    uintptr_t rate = 0;
    if (args.rates.size != 0 && args.rates.items[i].numel != 0) {
      const ts_tensor& t = args.rates.items[i];
      void* data = checked_scalar<void>(t, {"rates", i}, builder.device, {TS_FLOAT32, TS_FLOAT64});
      rate = reinterpret_cast<uintptr_t>(data) + (t.dtype == TS_FLOAT64);
    }
    builder.add_row(settings[i], rate);
  }
}

void bind_weights(JobBuilder& builder, const ts_step_args& args) {
  const auto [plans, count] = checked_plan(args);
  const StateTensors state(args.state, backend_for(builder.device), builder.device);
  const auto below = [](int64_t index, int64_t size) { return index >= 0 && index < size; };
  for (int64_t i = 0, sparse = 0; i < count; ++i) {
    const ts_tensor &weight = args.weights.items[i], &grad = args.pass.grads.items[i];
    const ts_plan_row& plan = plans[i];
    check_tensor(weight, {"weights", i}, builder.device, kFloats,
                 /*any_address=*/builder.device == TS_HOST);
    if (sparse < args.sparse_count && args.sparse[sparse].index == i) {
      ++sparse;                               // MergedGradients has checked its shape.
    } else if (grad.numel != weight.numel ||  // With a predicate, `equal` makes no call of memcmp.
               !std::equal(grad.shape, grad.shape + grad.ndim, weight.shape,
                           weight.shape + weight.ndim, std::equal_to())) {
      refuse(Name("grads", i), " must have shape ", shape_text(weight), ", got ", shape_text(grad));
    }
    if (weight.numel != plan.numel || weight.dtype != plan.weight_dtype ||
        grad.dtype != plan.grad_dtype) {
      refuse(Name("plan", i), " is for ", plan.numel, " ", dtype_name(plan.weight_dtype),
             " weights and ", dtype_name(plan.grad_dtype), " gradients, got ", weight.numel, " ",
             dtype_name(weight.dtype), " and ", dtype_name(grad.dtype));
    }
    if (plan.shape != 0 && plan.shape != ts_shape_code(weight.shape, weight.ndim)) {
      refuse(Name("plan", i), " is for another shape than ", shape_text(weight));
    }
    if (!below(plan.slot, builder.job.cells - args.scopes) ||
        !below(plan.row, builder.rows.size()) || !below(plan.scope, args.scopes)) {
      refuse(Name("plan", i), " has a slot, row or scope out of range");
    }
    Entry& entry = builder.entries[i];
    entry.weight = weight.data;
    entry.slot = plan.slot;
    entry.row = plan.row;
    entry.scope = plan.scope;
    entry.origin = plan.origin;
    if (!below(plan.counted, TS_IN_SLOT + 1) || !below(plan.clip, TS_AS_PREPARED + 1)) {
      refuse(Name("plan", i), " has an unknown kind of counting or clipping");
    }
    entry.counted = plan.counted;
    entry.clip = plan.clip;
    entry.written = plan.written != 0;
    entry.l1 = plan.l1 != 0;
    entry.master_wins = plan.master_wins != 0 && plan.master == TS_FULL_MASTER;
    check_arrays(plan.arrays, builder.job.rule, {"plan", i});
    bind_arrays(entry, plan, state, {"plan", i});
    bind_count(entry, plan, state);
    if (plan.replay_at != TS_NONE) {
      entry.replay = static_cast<ts_replay*>(
          state.part(plan.replay_at, {TS_INT64}, plan.replay_offset, sizeof(ts_replay) / 8));
    }
    if (plan.clip >= TS_ADAPTIVE || !builder.job.updates()) {
      entry.clip_state = static_cast<ts_clip_state*>(
          state.part(plan.clip_at, {TS_FLOAT64}, plan.clip_offset, sizeof(ts_clip_state) / 8));
    }
  }
  check_disjoint(args.weights, "weights");
  if (std::any_of(plans, plans + count, [](const ts_plan_row& plan) { return plan.written; })) {
    check_disjoint(args.pass.grads, "grads");
  }
}

void run_step(const ts_step_args& args, int rule, const MergedGradients* merged = nullptr) {
  JobBuilder builder(args.pass, Action::kStep, 2, args.scopes);
  Job& job = builder.job;
  job.finishes = rule == TS_FINISH;
  job.rule = job.finishes ? Rules::code_of<Sgd>() : rule;
  add_rows(builder, args);
  bind_weights(builder, args);
  builder.use_scaler(args.scale, args.verdict);
  job.found_inf = {checked_scalar<void>(args.found_inf, "found_inf", builder.device,
                                        {TS_FLOAT32, TS_FLOAT64, TS_BOOL, TS_INT64}),
                   args.found_inf.dtype};
  constexpr int64_t kWords = sizeof(ts_counters) / 8;
  job.counters =
      checked_array<ts_counters>(args.counters, "counters", builder.device, {TS_INT64}, kWords);
  const int64_t window = args.counters.numel - kWords;
  job.window = window < 2 ? 0 : std::min<int64_t>(window, INT32_MAX);
  job.notice = checked_notice(args.notice, sizeof(ts_skip_log) / 8);
  if (args.present.dtype != TS_ABSENT) {
    job.present =
        checked_array<double>(args.present, "present", builder.device, {TS_FLOAT64}, job.cells);
  }
  job.stamp = args.stamp;
  job.seed = args.seed;
  if (merged != nullptr) merged->bind(builder.entries);
  builder.run(merged);
}

// Returns the size of the workspace, of which `room` has given the first part to `merged`.
int64_t words_with(const ts_step_args& args, const MergedGradients& merged, const Room& room) {
  const ts_list grads = merged.grads();
  int64_t elements = 0;
  for (int64_t i = 0; i < grads.size; ++i) elements += grads.items[i].numel;
  const int64_t rows = args.settings.numel / (sizeof(ts_settings) / 8);
  return room.words() + ts_workspace_words(grads.size, elements, rows);
}

void run_sparse_step(ts_step_args args, int rule) {
  ts_tensor& workspace = args.pass.workspace;
  Room room(checked_array<void>(workspace, "workspace", workspace.device, {TS_INT64}, 1));
  const MergedGradients merged(args, rule, room);
  workspace.data = checked_array<int64_t>(workspace, "workspace", workspace.device, {TS_INT64},
                                          words_with(args, merged, room)) +
                   room.words();
  workspace.numel -= room.words();
  args.pass.grads = merged.grads();
  run_step(args, rule, &merged);
}

}  // namespace

void set_host_backend(const Backend* backend) { host_override = backend; }

}  // namespace twinstep

using namespace twinstep;

int64_t ts_workspace_words(int64_t tensors, int64_t elements, int64_t rows) {
  return WorkspaceLayout(tensors, rows, elements / kTile + tensors).end / 8;
}

int64_t ts_shape_code(const int64_t* shape, int32_t ndim) {
  uint64_t code = ndim;
  for (int32_t axis = 0; axis < ndim; ++axis) code = scramble64(code ^ uint64_t(shape[axis]));
  return bit_cast<int64_t>(code << 1 | 1);
}

ts_status ts_grad_norm(const ts_pass* pass, double norm_type) {
  return catching([&] { JobBuilder(*pass, Action::kNorm, norm_type).run(); });
}

ts_status ts_clip(const ts_pass* pass, double norm_type, double limit, double eps, int32_t always) {
  return catching([&] {
    JobBuilder builder(*pass, Action::kClip, norm_type);
    ts_settings settings{};
    settings.clip_limit = limit;
    settings.clip_eps = eps;
    builder.add_row(settings);
    builder.job.clips_always = always != 0;
    builder.run();
  });
}

ts_status ts_unscale(const ts_pass* pass, ts_tensor scale, ts_tensor verdict) {
  return catching([&] {
    JobBuilder builder(*pass, Action::kUnscale, 2);
    builder.use_scaler(scale, verdict);
    builder.run();
  });
}

ts_status ts_step(const ts_step_args* args, int64_t code) {
  return catching([&] {
    if (code != TS_PREPARE && code != TS_FINISH) check_rule(code);
    args->sparse_count == 0 ? run_step(*args, code) : run_sparse_step(*args, code);
  });
}

ts_status ts_step_words(const ts_step_args* args, int64_t rule, int64_t* words) {
  return catching([&] {
    Room room;
    const MergedGradients merged(*args, rule, room);
    *words = words_with(*args, merged, room);
  });
}

int64_t ts_merge_words(int64_t rows) {
  Room room;
  Merge merge{};
  merge.count = rows;
  place_groups(merge, room);
  room.take<int64_t>(rows + 1);  // for row numbers from the host
  return room.words();
}

ts_status ts_merge_rows(const ts_merge_args* args) {
  return catching([&] {
    const int device = args->workspace.device;
    const ts_tensor both[] = {args->merged, args->values};
    PlannedMerge planned(args->values, args->rows, args->height, device, "the gradient");
    if (args->height < (planned.merge.count != 0)) refuse("the gradient's weight has no rows");
    planned.merge.merged =
        checked_array<void>(args->merged, "merged", device, {both[1].dtype}, both[1].numel);
    check_disjoint({both, 2}, "(merged, values)");
    Room room(checked_array<void>(args->workspace, "workspace", device, {TS_INT64},
                                  ts_merge_words(args->rows.numel)));
    planned.place(room);
    planned.run(backend_for(device), {device, args->context});
  });
}

ts_status ts_update_scale(ts_context context, ts_tensor state, ts_tensor scale, ts_tensor notice) {
  return catching([&] {
    const Backend& backend = backend_for(state.device);
    backend.update_scale({state.device, context},
                         {checked_array<ts_scaler_state>(state, "state", state.device, {TS_FLOAT64},
                                                         sizeof(ts_scaler_state) / 8),
                          checked_array<float>(scale, "scale", state.device, {TS_FLOAT32}, 1),
                          checked_notice(notice, 1)});
  });
}

ts_status ts_write(ts_context context, ts_tensor target, ts_tensor values, int64_t column) {
  return catching([&] {
    const Backend& backend = backend_for(target.device);
    auto* to = checked_array<uint64_t>(target, "target", target.device, {TS_INT64, TS_FLOAT64}, 1);
    const auto* from = checked_array<uint64_t>(values, "values", TS_HOST, {target.dtype}, 1);
    if (target.ndim != 2 || values.ndim != 2 || values.shape[0] != target.shape[0] || column < 0 ||
        column > target.shape[1] - values.shape[1]) {
      refuse("values of shape ", shape_text(values), " do not fit a target of shape ",
             shape_text(target), " at column ", column);
    }
    backend.write({target.device, context},
                  {to + column, from, values.shape[0], values.shape[1], target.shape[1]});
  });
}

const char* ts_last_error(void) { return last_error.c_str(); }
