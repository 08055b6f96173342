// torch.ops.twinstep: translates tensors and calls the C ABI. No arithmetic, no CUDA headers.
#include <ATen/core/Tensor.h>
#include <dlfcn.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include <algorithm>
#include <optional>
#include <vector>

#include "twinstep.h"
#include "twinstep_fp8.h"

namespace {

using at::Tensor;
using at::TensorList;
using OptionalTensor = std::optional<Tensor>;

int32_t dtype_of(const Tensor& t) {
  switch (t.scalar_type()) {
    case at::kFloat:
      return TS_FLOAT32;
    case at::kBFloat16:
      return TS_BFLOAT16;
    case at::kHalf:
      return TS_FLOAT16;
    case at::kDouble:
      return TS_FLOAT64;
    case at::kShort:
      return TS_INT16;
    case at::kLong:
      return TS_INT64;
    case at::kBool:
      return TS_BOOL;
    case at::kByte:
      return TS_UINT8;
    default:
      return TS_OTHER_DTYPE;
  }
}

ts_tensor view(const Tensor& t) {
  ts_tensor v{};
  if (!t.defined()) return v;
  v.numel = t.numel();
  v.dtype = dtype_of(t);
  v.device = t.is_cpu() ? int{TS_HOST} : t.is_cuda() ? int(t.get_device()) : int{TS_OTHER_DEVICE};
  if (t.layout() == at::kStrided && !t.is_nested() && t.has_storage()) {
    v.shape = t.sizes().data();
    v.ndim = t.dim();
    v.contiguous = t.is_contiguous();
    // A storage that was freed by resizing still has its old sizes.
    const size_t end = (t.storage_offset() + v.numel) * t.itemsize();
    if (v.device != TS_OTHER_DEVICE && end <= t.storage().nbytes()) v.data = t.data_ptr();
  }
  return v;
}

ts_tensor view(const OptionalTensor& t) { return t ? view(*t) : ts_tensor{}; }

// Holds the views of one list for the length of a call.
class Views {
 public:
  explicit Views(TensorList tensors) {
    // After a backward pass these are not in the cache. This asks for all before it waits for one.
    for (const Tensor& t : tensors) {
      __builtin_prefetch(t.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl());
    }
    items_.reserve(tensors.size());
    for (const Tensor& t : tensors) items_.push_back(view(t));
  }
  operator ts_list() const { return {items_.data(), static_cast<int64_t>(items_.size())}; }

 private:
  std::vector<ts_tensor> items_;
};

// A stable C function of libtorch_cuda, found at run time so that one source serves every build.
void* current_stream(int32_t device) {
  using Getter = int32_t (*)(int32_t, void**);
  static const Getter get = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<Getter>(library ? dlsym(library, "aoti_torch_get_current_cuda_stream")
                                            : nullptr);
  }();
  void* stream = nullptr;
  TORCH_CHECK(get != nullptr && get(device, &stream) == 0,
              "twinstep cannot get torch's current CUDA stream; only NVIDIA builds are supported");
  return stream;
}

ts_context context(const Tensor& first, int64_t threads) {
  return {first.is_cuda() ? current_stream(first.get_device()) : nullptr,
          static_cast<int32_t>(threads)};
}

ts_pass pass(const Tensor& workspace, ts_list grads, const Tensor& sums, const Tensor& norms,
             int64_t phases, int64_t threads) {
  return {context(workspace, threads), view(workspace), grads, view(sums), view(norms),
          static_cast<int32_t>(phases)};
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

void clip(const Tensor& workspace, TensorList grads, const Tensor& sums, const Tensor& norms,
          double norm_type, double limit, double eps, int64_t phases, int64_t threads) {
  const Views views(grads);
  const ts_pass p = pass(workspace, views, sums, norms, phases, threads);
  check(ts_clip(&p, norm_type, limit, eps));
  if (phases & TS_APPLY) mark_written(grads);
}

void unscale(const Tensor& workspace, TensorList grads, const Tensor& sums, const Tensor& norms,
             const OptionalTensor& scale, const Tensor& verdict, int64_t phases, int64_t threads) {
  const Views views(grads);
  const ts_pass p = pass(workspace, views, sums, norms, phases, threads);
  check(ts_unscale(&p, view(scale), view(verdict)));
  if (phases & TS_MEASURE) mark_written(grads);
}

// Serves `step`, whose `Rule` is the code of a rule, and `adam`, which has no such argument.
template <class... Rule>
struct Step {
  static void run(const Tensor& workspace, TensorList grads, const Tensor& sums,
                  const Tensor& norms, TensorList weights, TensorList buffers, TensorList rates,
                  const Tensor& plan, const Tensor& settings, const Tensor& counters,
                  const OptionalTensor& scale, const OptionalTensor& found_inf,
                  const OptionalTensor& verdict, const OptionalTensor& notice,
                  const OptionalTensor& present, Rule... rule, int64_t scopes, int64_t stamp,
                  int64_t seed, int64_t phases, int64_t threads) {
    const Views grad_views(grads), weight_views(weights), buffer_views(buffers), rate_views(rates);
    const ts_step_args args{pass(workspace, grad_views, sums, norms, phases, threads),
                            weight_views,
                            buffer_views,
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
                            seed};
    if constexpr (sizeof...(rule) == 0) {
      check(ts_adam(&args));
    } else {
      check(ts_step(&args, rule...));
    }
    if (phases & TS_APPLY) mark_written(weights);
  }
};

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

// Tells whether one of some tensors has been resized, or given other memory by `.data = ...`.
// Python would take longer over that than over the rest of a step.
class Watch : public torch::CustomClassHolder {
 public:
  explicit Watch(std::vector<Tensor> tensors) {
    for (const Tensor& t : tensors) {
      items_.push_back({WeakTensor(t.getIntrusivePtr()), t.storage().unsafeGetStorageImpl(),
                        t.storage().data(), t.storage_offset(), t.numel()});
    }
  }

  bool moved() const {
    constexpr size_t kAhead = 12;
    for (size_t i = 0; i < items_.size(); ++i) {
      if (i + kAhead < items_.size()) items_[i + kAhead].prefetch();
      if (items_[i].moved()) return true;
    }
    return false;
  }

 private:
  // Weak, so that a program frees the state's memory by dropping the tensors.
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Item {
    WeakTensor tensor;
    const c10::StorageImpl* storage;  // read only while the tensor still holds it
    const void* memory;
    int64_t offset, numel;

    void prefetch() const {
      const auto* bytes = reinterpret_cast<const char*>(tensor._unsafe_get_target());
      for (size_t at = 0; at < sizeof(c10::TensorImpl); at += 64) __builtin_prefetch(bytes + at);
      __builtin_prefetch(storage);
    }

    // It takes no strong reference, since torch would take the GIL for each one.
    bool moved() const {
      const c10::TensorImpl& now = *tensor._unsafe_get_target();
      return tensor.expired() || now.unsafe_storage().unsafeGetStorageImpl() != storage ||
             storage->data() != memory || now.storage_offset() != offset || now.numel() != numel;
    }
  };
  std::vector<Item> items_;
};

// Composite, so that lists may be empty or hold host tensors beside a GPU's. Nothing here is
// differentiable, and falling through autograd saves its boxed fallback's walk over the lists.
template <class Function>
void define(torch::Library& library, const std::string& name, const std::string& arguments,
            Function body) {
  library.def((name + "(" + arguments + ", int threads) -> ()").c_str());
  library.impl(name.c_str(), torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, body));
  library.impl(name.c_str(),
               torch::dispatch(c10::DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
}

}  // namespace

TORCH_LIBRARY(twinstep, library) {
  library.class_<Watch>("Watch")
      .def(torch::init<std::vector<Tensor>>())
      .def("moved", &Watch::moved);
  define(library, "norm",
         "Tensor(a!) workspace, Tensor[] grads, Tensor(c!) sums, Tensor(d!) norms, "
         "float norm_type, int phases",
         TORCH_FN(grad_norm));
  define(library, "clip",
         "Tensor(a!) workspace, Tensor(b!)[] grads, Tensor(c!) sums, Tensor(d!) norms, "
         "float norm_type, float limit, float eps, int phases",
         TORCH_FN(clip));
  define(library, "unscale",
         "Tensor(a!) workspace, Tensor(b!)[] grads, Tensor(c!) sums, Tensor(d!) norms, "
         "Tensor? scale, Tensor(e!) verdict, int phases",
         TORCH_FN(unscale));
  const std::string step_tensors =
      "Tensor(a!) workspace, Tensor[] grads, Tensor(c!) sums, Tensor(d!) norms, "
      "Tensor(e!)[] weights, Tensor(f!)[] buffers, Tensor[] rates, Tensor plan, "
      "Tensor settings, Tensor(g!) counters, Tensor? scale, Tensor? found_inf, "
      "Tensor(h!)? verdict, Tensor(i!)? notice, Tensor? present, ";
  define(library, "step", step_tensors + "int rule, int scopes, int stamp, int seed, int phases",
         TORCH_FN(Step<int64_t>::run));
  define(library, "adam", step_tensors + "int scopes, int stamp, int seed, int phases",
         TORCH_FN(Step<>::run));
  define(library, "pack", "Tensor(a!) packed, Tensor[] arrays, int rule", TORCH_FN(pack));
  define(library, "unpack", "Tensor(a!) values, Tensor packed, int rule, int arrays, int which",
         TORCH_FN(unpack));
  define(library, "update_scale", "Tensor(a!) state, Tensor(b!) scale, Tensor(c!)? notice",
         TORCH_FN(update_scale));
  define(library, "write", "Tensor(a!) target, Tensor values, int column", TORCH_FN(write_columns));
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
