// torch.ops.twinstep: translates tensors and calls the C ABI. No arithmetic, no CUDA headers.
#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "tensors.h"
#include "twinstep_average.h"
#include "twinstep_fp8.h"
#include "twinstep_matrix.h"

namespace {

// Returns null unless the library is loaded and has the function.
template <class Function>
Function exported(const char* library_name, const char* name) {
  void* library = dlopen(library_name, RTLD_LAZY | RTLD_NOLOAD);
  return reinterpret_cast<Function>(library ? dlsym(library, name) : nullptr);
}

// A stable C function of libtorch_cuda, found at run time so that one source serves every build.
void* current_stream(int32_t device) {
  using Getter = int32_t (*)(int32_t, void**);
  static const auto get =
      exported<Getter>("libtorch_cuda.so", "aoti_torch_get_current_cuda_stream");
  void* stream = nullptr;
  TORCH_CHECK(get != nullptr && get(device, &stream) == 0,
              "twinstep cannot get torch's current CUDA stream; only NVIDIA builds are supported");
  return stream;
}

// After an operation torch's threads spin for milliseconds, and ours would have to share their
// cores. So the core borrows them, through a stable C function that torch has from 2.10 on.
ts_parallel_for torchs_threads(int64_t threads) {
  static const auto found = exported<ts_parallel_for>("libtorch_cpu.so", "torch_parallel_for");
  return threads <= at::get_num_threads() ? found : nullptr;
}

ts_context context(const Tensor& first, int64_t threads) {
  if (first.is_cuda()) return {current_stream(first.get_device()), 1, nullptr};
  return {nullptr, static_cast<int32_t>(threads), torchs_threads(threads)};
}

ts_pass pass(const Tensor& workspace, ts_list grads, const Tensor& sums, const Tensor& norms,
             int64_t phases, int64_t threads, const OptionalTensor& alarm = {},
             int64_t alarm_time = 0) {
  return {context(workspace, threads),  view(workspace), grads,     view(sums), view(norms),
          static_cast<int32_t>(phases), view(alarm),     alarm_time};
}

void check(ts_status status) {
  TORCH_CHECK_VALUE(status != TS_REFUSED, "twinstep: ", ts_last_error());
  TORCH_CHECK(status == TS_OK, "twinstep: ", ts_last_error());
}

// The dispatcher does not do this for (a!), and autograd needs it to see that a saved tensor
// changed.
void mark_written(TensorList tensors) {
  for (const Tensor& t : tensors) {
    if (!t.is_inference()) t.unsafeGetTensorImpl()->bump_version();
  }
}

void grad_norm(const Tensor& workspace, TensorList grads, const Tensor& sums, const Tensor& norms,
               double norm_type, int64_t phases, int64_t threads) {
  const Views views(grads);
  const ts_pass p = pass(workspace, views, sums, norms, phases, threads);
  check(ts_grad_norm(&p, norm_type));
}

// `List` is Views for `clip`, and OwnGradients for `clip_parameters`, which gets parameters.
template <class List>
void clip(const Tensor& workspace, TensorList grads, const Tensor& sums, const Tensor& norms,
          const OptionalTensor& alarm, double norm_type, double limit, double eps, int64_t always,
          int64_t alarm_time, int64_t phases, int64_t threads) {
  List views(grads);
  if constexpr (!std::is_same_v<List, Views>) {
    TORCH_CHECK_VALUE(views.sparse.empty(), "twinstep: a gradient is not dense");
  }
  const ts_pass p = pass(workspace, views, sums, norms, phases, threads, alarm, alarm_time);
  check(ts_clip(&p, norm_type, limit, eps, always != 0));
  if (!(phases & TS_APPLY)) return;
  if constexpr (std::is_same_v<List, Views>) {
    mark_written(grads);
  } else {
    views.mark_written();
  }
}

void unscale(const Tensor& workspace, TensorList grads, const Tensor& sums, const Tensor& norms,
             const OptionalTensor& scale, const Tensor& verdict, int64_t phases, int64_t threads) {
  const Views views(grads);
  const ts_pass p = pass(workspace, views, sums, norms, phases, threads);
  check(ts_unscale(&p, view(scale), view(verdict)));
  if (phases & TS_MEASURE) mark_written(grads);
}

// With OwnGradients it is `step_parameters`, which steps each weight by its own gradient. `grads`
// are then the optimizer's other parameters, which must have none.
template <class List>
void step(const Tensor& workspace, TensorList grads, const Tensor& sums, const Tensor& norms,
          TensorList weights, TensorList state, TensorList rates, const Tensor& plan,
          const Tensor& settings, const Tensor& counters, const OptionalTensor& scale,
          const OptionalTensor& found_inf, const OptionalTensor& verdict,
          const OptionalTensor& alarm, const OptionalTensor& notice, const OptionalTensor& present,
          int64_t rule, int64_t scopes, int64_t seed, int64_t marks_weights, int64_t stamp,
          int64_t alarm_time, int64_t phases, int64_t threads) {
  constexpr bool kOwn = std::is_same_v<List, OwnGradients>;
  if (kOwn) TORCH_CHECK_VALUE(ts_list(List(grads)).size == 0, "twinstep: a gradient is new");
  const Views weight_views(weights), rate_views(rates);
  const List grad_views(kOwn ? weights : grads);
  thread_local std::vector<ts_tensor> storage;
  const HeldState state_views(state, storage);
  ts_step_args args{pass(workspace, grad_views, sums, norms, phases, threads, alarm, alarm_time),
                    weight_views,
                    state_views,
                    rate_views,
                    view(plan),
                    view(settings),
                    view(counters),
                    view(scale),
                    view(found_inf),
                    view(verdict),
                    view(notice),
                    view(present),
                    scopes,
                    stamp,
                    seed,
                    grad_views.sparse.data(),
                    static_cast<int64_t>(grad_views.sparse.size())};
  Tensor scratch;  // The rows of sparse gradients are counted anew in each step.
  if (int64_t words = 0; args.sparse_count != 0) {
    check(ts_step_words(&args, rule, &words));
    args.pass.workspace = view(scratch = workspace.new_empty({words}));
  }
  check(ts_step(&args, rule));
  if (marks_weights && (phases & TS_APPLY)) mark_written(weights);
}

void merge_rows(const Tensor& merged, const Tensor& grad, int64_t threads) {
  const Gradients views(grad);
  TORCH_CHECK_VALUE(!views.sparse.empty(), "twinstep: the gradient is not sparse");
  const ts_tensor rows = views.sparse[0].rows;
  const Tensor scratch = merged.new_empty({ts_merge_words(rows.numel)}, at::kLong);
  const int64_t height = c10::multiply_integers(grad.sizes().slice(0, grad.sparse_dim()));
  const ts_merge_args args{context(merged, threads), view(scratch), view(merged),
                           ts_list(views).items[0],  rows,          height};
  check(ts_merge_rows(&args));
}

void pack(const Tensor& packed, TensorList arrays, int64_t rule, int64_t threads) {
  check(ts_pack(context(packed, threads), view(packed), Views(arrays), rule));
}

void unpack(const Tensor& values, const Tensor& packed, int64_t rule, int64_t arrays, int64_t which,
            int64_t threads) {
  check(ts_unpack(context(values, threads), view(values), view(packed), rule, arrays, which));
}

void update_scale(const Tensor& state, const Tensor& scale, const OptionalTensor& notice,
                  int64_t threads) {
  check(ts_update_scale(context(state, threads), view(state), view(scale), view(notice)));
  mark_written(scale);
}

void write_columns(const Tensor& target, const Tensor& values, int64_t column, int64_t threads) {
  check(ts_write(context(target, threads), view(target), view(values), column));
}

void average(const Tensor& workspace, TensorList weights, TensorList averages, TensorList masters,
             const Tensor& state, const OptionalTensor& decays, const OptionalTensor& outcome,
             const OptionalTensor& notice, int64_t first, int64_t threads) {
  thread_local std::vector<ts_tensor> storage[2];
  const Views weight_views(weights);
  const HeldState average_views(averages, storage[0]), master_views(masters, storage[1]);
  const ts_average_args args{context(workspace, threads),
                             view(workspace),
                             weight_views,
                             average_views,
                             master_views,
                             view(state),
                             view(decays),
                             first,
                             view(outcome),
                             view(notice)};
  check(ts_average(&args));
}

void narrow_values(const Tensor& narrow, const Tensor& values, int64_t threads) {
  check(ts_narrow(context(narrow, threads), view(narrow), view(values)));
}

void mix(const Tensor& values, const OptionalTensor& norms, const OptionalTensor& product,
         const OptionalTensor& left, const OptionalTensor& right, const OptionalTensor& by_rows,
         const OptionalTensor& row_units, const OptionalTensor& by_columns,
         const OptionalTensor& column_units, double keep, double weight, double eps,
         int64_t threads) {
  const ts_operand rows{view(by_rows), view(row_units)};
  const ts_operand columns{view(by_columns), view(column_units)};
  const ts_mix_args args{context(values, threads),
                         view(values),
                         view(norms),
                         view(product),
                         view(left),
                         view(right),
                         rows,
                         columns,
                         keep,
                         weight,
                         eps};
  check(ts_mix(&args));
}

void fp8_choose_scale(const Tensor& chosen, const Tensor& values, const OptionalTensor& scale,
                      int64_t format, int64_t margin, int64_t threads) {
  check(ts_fp8_choose_scale(context(chosen, threads), view(chosen), view(values), view(scale),
                            format, margin));
  mark_written(chosen);
}

void fp8_quantize(const Tensor& used_scale, const Tensor& codes, const Tensor& values,
                  const Tensor& scale, const OptionalTensor& history, const OptionalTensor& spare,
                  int64_t format, int64_t threads) {
  const ts_fp8_cast cast{context(used_scale, threads), view(values), view(codes), view(scale),
                         format};
  check(ts_fp8_quantize(&cast, view(used_scale), view(history), view(spare)));
  mark_written({used_scale, codes});
  if (history) mark_written(*history);
}

void fp8_dequantize(const Tensor& values, const Tensor& codes, const Tensor& scale, int64_t format,
                    int64_t threads) {
  const ts_fp8_cast cast{context(values, threads), view(values), view(codes), view(scale), format};
  check(ts_fp8_dequantize(&cast));
  mark_written(values);
}

// The ABI knows codes as bytes. Taking FP8 tensors as they are saves Python a view of each.
ts_tensor codes_view(const OptionalTensor& t, int64_t format) {
  ts_tensor v = view(t);
  const auto dtype = format == TS_E4M3 ? at::kFloat8_e4m3fn : at::kFloat8_e5m2;
  if (t && t->scalar_type() == dtype) v.dtype = TS_UINT8;
  return v;
}

// It marks no record as written. Their order does not matter to a maximum, and a compiled backward
// pass, which holds its record as a saved tensor, would refuse to run after another one.
void fp8_cast_operand(const Tensor& inverse_scale, const OptionalTensor& codes,
                      const OptionalTensor& transposed, const Tensor& values, const Tensor& scale,
                      const OptionalTensor& history, const OptionalTensor& spare, int64_t format,
                      int64_t threads) {
  const ts_fp8_cast cast{context(inverse_scale, threads), view(values), codes_view(codes, format),
                         view(scale), format};
  const ts_fp8_operand operand{cast, codes_view(transposed, format), view(inverse_scale),
                               view(history), view(spare)};
  check(ts_fp8_cast_operand(&operand));
  mark_written(inverse_scale);
  if (codes) mark_written(*codes);
  if (transposed) mark_written(*transposed);
}

void fp8_widen(const Tensor& values, const Tensor& codes, int64_t format, int64_t threads) {
  const ts_fp8_cast cast{
      context(values, threads), view(values), codes_view(codes, format), {}, format};
  check(ts_fp8_widen(&cast));
  mark_written(values);
}

void fp8_finish(const Tensor& values, const Tensor& product, const Tensor& left,
                const Tensor& right, const OptionalTensor& bias, int64_t threads) {
  const ts_fp8_finish_args args{
      context(left, threads), view(values), view(product), view(left), view(right), view(bias)};
  check(ts_fp8_finish(&args));
  mark_written(values);
}

void fp8_collect(const Tensor& amaxes, TensorList histories, TensorList spares, int64_t threads) {
  check(ts_fp8_collect(context(amaxes, threads), view(amaxes), Views(histories), Views(spares)));
}

void fp8_update(const Tensor& amaxes, TensorList histories, TensorList scales,
                const Tensor& recipes, int64_t reduced, int64_t threads) {
  const Views history_views(histories), scale_views(scales);
  const ts_fp8_update_args args{
      context(amaxes, threads), view(amaxes), history_views, scale_views, view(recipes), reduced};
  check(ts_fp8_update(&args));
  mark_written(histories);
  mark_written(scales);
}

// Composite, so that lists may be empty or hold host tensors beside a GPU's. Nothing here is
// differentiable, and falling through autograd saves its boxed fallback's walk over the lists.
template <class Function>
void define(torch::Library& library, const std::string& name, const std::string& arguments,
            Function body, const std::string& result = "()") {
  library.def((name + "(" + arguments + ", int threads) -> " + result).c_str());
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, body));
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

}  // namespace

TORCH_LIBRARY(twinstep, library) {
  define(library, "norm",
         "Tensor(a!) workspace, Tensor[] grads, Tensor(c!) sums, Tensor(d!) norms, "
         "float norm_type, int phases",
         TORCH_FN(grad_norm));
  const std::string clip_arguments =
      "Tensor(a!) workspace, Tensor(b!)[] grads, Tensor(c!) sums, Tensor(d!) norms, "
      "Tensor(e!)? alarm, float norm_type, float limit, float eps, int always, "
      "int alarm_time, int phases";
  define(library, "clip", clip_arguments, TORCH_FN(clip<Views>));
  define(library, "clip_parameters", clip_arguments, TORCH_FN(clip<OwnGradients>));
  define(library, "unscale",
         "Tensor(a!) workspace, Tensor(b!)[] grads, Tensor(c!) sums, Tensor(d!) norms, "
         "Tensor? scale, Tensor(e!) verdict, int phases",
         TORCH_FN(unscale));
  define(library, "hold", "Tensor[] tensors", TORCH_FN(Handles::hold), "Tensor");
  const std::string step_arguments =
      "Tensor(a!) workspace, Tensor[] grads, Tensor(c!) sums, Tensor(d!) norms, "
      "Tensor(e!)[] weights, Tensor(f!)[] state, Tensor[] rates, Tensor plan, "
      "Tensor settings, Tensor(g!) counters, Tensor? scale, Tensor? found_inf, "
      "Tensor(h!)? verdict, Tensor(j!)? alarm, Tensor(i!)? notice, Tensor? present, int rule, "
      "int scopes, int seed, int marks_weights, int stamp, int alarm_time, int phases";
  define(library, "step", step_arguments, TORCH_FN(step<Gradients>));
  define(library, "step_parameters", step_arguments, TORCH_FN(step<OwnGradients>));
  define(library, "merge_rows", "Tensor(a!) merged, Tensor grad", TORCH_FN(merge_rows));
  define(library, "pack", "Tensor(a!) packed, Tensor[] arrays, int rule", TORCH_FN(pack));
  define(library, "unpack", "Tensor(a!) values, Tensor packed, int rule, int arrays, int which",
         TORCH_FN(unpack));
  define(library, "update_scale", "Tensor(a!) state, Tensor(b!) scale, Tensor(c!)? notice",
         TORCH_FN(update_scale));
  define(library, "write", "Tensor(a!) target, Tensor values, int column", TORCH_FN(write_columns));
  define(library, "average",
         "Tensor(a!) workspace, Tensor[] weights, Tensor(b!)[] averages, Tensor[] masters, "
         "Tensor(c!) state, Tensor? decays, Tensor? outcome, Tensor(d!)? notice, int first",
         TORCH_FN(average));
  define(library, "narrow", "Tensor(a!) narrow, Tensor values", TORCH_FN(narrow_values));
  define(library, "mix",
         "Tensor(a!) values, Tensor? norms, Tensor? product, Tensor? left, Tensor? right, "
         "Tensor(b!)? by_rows, Tensor(c!)? row_units, Tensor(d!)? by_columns, "
         "Tensor(e!)? column_units, float keep, float weight, float eps",
         TORCH_FN(mix));
  define(library, "fp8_choose_scale",
         "Tensor(a!) chosen, Tensor values, Tensor? scale, int format, int margin",
         TORCH_FN(fp8_choose_scale));
  define(library, "fp8_quantize",
         "Tensor(a!) used_scale, Tensor(b!) codes, Tensor values, Tensor scale, "
         "Tensor(c!)? history, Tensor(d!)? spare, int format",
         TORCH_FN(fp8_quantize));
  define(library, "fp8_dequantize", "Tensor(a!) values, Tensor codes, Tensor scale, int format",
         TORCH_FN(fp8_dequantize));
  define(library, "fp8_cast_operand",
         "Tensor(a!) inverse_scale, Tensor(b!)? codes, Tensor(c!)? transposed, Tensor values, "
         "Tensor scale, Tensor(d!)? history, Tensor(e!)? spare, int format",
         TORCH_FN(fp8_cast_operand));
  define(library, "fp8_widen", "Tensor(a!) values, Tensor codes, int format", TORCH_FN(fp8_widen));
  define(library, "fp8_finish",
         "Tensor(a!) values, Tensor product, Tensor left, Tensor right, Tensor? bias",
         TORCH_FN(fp8_finish));
  define(library, "fp8_collect", "Tensor(a!) amaxes, Tensor(b!)[] histories, Tensor(c!)[] spares",
         TORCH_FN(fp8_collect));
  define(library, "fp8_update",
         "Tensor amaxes, Tensor(a!)[] histories, Tensor(b!)[] scales, Tensor recipes, int reduced",
         TORCH_FN(fp8_update));
}
