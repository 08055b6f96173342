// The operators for static programs. They declare all that they write, since the executor orders
// operators by that.
#pragma once

#include "call.h"
#include "skip_log.h"

namespace {

// The executor of a static program loses the text of an operator's exception.
template <class Body>
void catching_aloud(Body body) {
  try {
    body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "twinstep: %s\n", error.what());
    PD_THROW("twinstep: ", error.what());
  }
}

void DeclaredClip(Tensor& workspace, std::vector<Tensor>& grads, Tensor& sums, Tensor& norms,
                  const Numbers& numbers) {
  catching_aloud([&] { clip(workspace, Views(grads), sums, norms, {}, numbers); });
}

// The latest rate of each program's schedule, which Python posts before a run.
struct PostedRates {
  std::mutex mutex;
  std::map<int64_t, double> by_key;
} posted_rates;

// Its number is the key. It writes 0 if nothing has been posted, as in a program from a file.
void DeclaredRate(Tensor& target, const Numbers& numbers) {
  catching_aloud([&] {
    const Call call(target, numbers, 1);
    const std::lock_guard lock(posted_rates.mutex);
    const int64_t shape[] = {1, 1};
    ts_tensor rate = host_vector(&posted_rates.by_key[numbers[0]], 1, TS_FLOAT64);
    rate.shape = shape, rate.ndim = 2;
    check(ts_write(call.context(), view(target), rate, 0));
  });
}

// The step of a static program. That keeps no tensor on the host, so `tables` holds the plan, the
// settings and the dtype of each tensor of state. The last of those is the counters. Its numbers
// are the rule, scopes, seed, the key of its SkipLog, whether a loss scale moves, and the phases.
void DeclaredStep(Tensor& workspace, const Tensors& grads, Tensor& sums, Tensor& norms,
                  Tensors& weights, Tensors& state, const Tensors& rates, const Tensor& found_inf,
                  const Numbers& tables, const std::vector<std::string>& names,
                  const Numbers& numbers) {
  catching_aloud([&] {
    const Call call(workspace, numbers, 6);
    const int64_t plan = weights.size() * sizeof(ts_plan_row) / 8;
    const int64_t settings = rates.size() * sizeof(ts_settings) / 8;
    if (state.empty() || tables.size() != plan + settings + state.size()) {
      throw std::invalid_argument("the tables do not fit the tensors");
    }
    for (size_t i = 0; i < state.size(); ++i) {
      if (view(state[i]).dtype != tables[plan + settings + i]) {
        throw std::invalid_argument("the optimizer's state was loaded with another dtype");
      }
    }
    const Views grad_views(grads), weight_views(weights), state_views(state), rate_views(rates);
    ts_step_args args{call.pass(grad_views, sums, norms), weight_views, state_views, rate_views};
    args.plan = host_vector(tables.data(), plan, TS_INT64);
    args.settings = host_vector(tables.data() + plan, settings, TS_FLOAT64);
    args.counters = view(state.back()), args.found_inf = view(found_inf);
    args.scopes = numbers[1], args.seed = numbers[2];
    SkipLog& log = SkipLog::under(numbers[3], args.counters.device);
    args.notice = log.notice();
    check(ts_step(&args, numbers[0]));
    log.report(names, numbers[4] != 0);
  });
}

}  // namespace

extern "C" TS_EXPORT void twinstep_post_rate(int64_t key, double rate) {
  const std::lock_guard lock(posted_rates.mutex);
  posted_rates.by_key[key] = rate;
}

PD_BUILD_OP(twinstep_declared_rate)
    .Inputs({"Target"})
    .Outputs({"TargetOut"})
    .Attrs({"numbers: std::vector<int64_t>"})
    .SetInplaceMap({{"Target", "TargetOut"}})
    .SetKernelFn(PD_KERNEL(DeclaredRate));

PD_BUILD_OP(twinstep_declared_clip)
    .Inputs({"Workspace", paddle::Vec("Grads"), "Sums", "Norms"})
    .Outputs({"WorkspaceOut", paddle::Vec("GradsOut"), "SumsOut", "NormsOut"})
    .Attrs({"numbers: std::vector<int64_t>"})
    .SetInplaceMap({{"Workspace", "WorkspaceOut"},
                    {paddle::Vec("Grads"), paddle::Vec("GradsOut")},
                    {"Sums", "SumsOut"},
                    {"Norms", "NormsOut"}})
    .SetKernelFn(PD_KERNEL(DeclaredClip));

PD_BUILD_OP(twinstep_declared_step)
    .Inputs({"Workspace", paddle::Vec("Grads"), "Sums", "Norms", paddle::Vec("Weights"),
             paddle::Vec("State"), paddle::Vec("Rates"), "FoundInf"})
    .Outputs({"WorkspaceOut", "SumsOut", "NormsOut", paddle::Vec("WeightsOut"),
              paddle::Vec("StateOut")})
    .Attrs({"tables: std::vector<int64_t>", "names: std::vector<std::string>",
            "numbers: std::vector<int64_t>"})
    .SetInplaceMap({{"Workspace", "WorkspaceOut"},
                    {"Sums", "SumsOut"},
                    {"Norms", "NormsOut"},
                    {paddle::Vec("Weights"), paddle::Vec("WeightsOut")},
                    {paddle::Vec("State"), paddle::Vec("StateOut")}})
    .SetKernelFn(PD_KERNEL(DeclaredStep));
