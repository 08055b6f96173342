// The Paddle custom operators: translates tensors and calls the C ABI. No arithmetic, no CUDA
// headers.
//
// Only the first input of an operator is declared in-place. Paddle refuses a declared write to a
// Parameter or its gradient even under no_grad, and declared lists cost five times as much.
// Paddle hands over a copy of a strided tensor, so the caller must pass contiguous ones.
#include <dlfcn.h>

#include <cstring>
#include <stdexcept>
#include <vector>

#include "paddle/common/ddim.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "twinstep.h"
#include "twinstep_fp8.h"

namespace {

using paddle::Tensor;
using OptionalTensor = paddle::optional<Tensor>;
// Never an optional list: Paddle drops all of one that holds a tensor without elements.
using Tensors = std::vector<Tensor>;

// `double` attributes do not work in static programs, so doubles come as bit patterns.
// Each operator's numbers end with the thread count and the stream.
using Numbers = std::vector<int64_t>;
constexpr int64_t kAskPaddleForStream = -1;

double as_double(int64_t bits) {
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

int32_t dtype_of(const Tensor& t) {
  switch (t.dtype()) {
    case paddle::DataType::FLOAT32:
      return TS_FLOAT32;
    case paddle::DataType::BFLOAT16:
      return TS_BFLOAT16;
    case paddle::DataType::FLOAT16:
      return TS_FLOAT16;
    case paddle::DataType::FLOAT64:
      return TS_FLOAT64;
    case paddle::DataType::INT16:
      return TS_INT16;
    case paddle::DataType::INT64:
      return TS_INT64;
    case paddle::DataType::BOOL:
      return TS_BOOL;
    case paddle::DataType::UINT8:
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
  v.device = TS_HOST;
  v.contiguous = t.is_dense_tensor();
  if (v.contiguous) {
    const auto& dims = t.dims();
    v.shape = dims.Get();
    v.ndim = dims.size() < 0 ? 0 : dims.size();
  }
  if (v.numel != 0 && t.initialized()) {
    const paddle::Place& place = t.place();
    const auto kind = place.GetType();
    if (kind == phi::AllocationType::GPU) {
      v.device = place.GetDeviceId();
    } else if (kind != phi::AllocationType::CPU && kind != phi::AllocationType::GPUPINNED) {
      v.device = TS_OTHER_DEVICE;
    }
    if (v.contiguous) v.data = const_cast<void*>(t.data());
  }
  return v;
}

ts_tensor view(const OptionalTensor& t) { return t ? view(*t) : ts_tensor{}; }

// Holds the views of one list for the length of a call.
class Views {
 public:
  explicit Views(const Tensors& tensors) {
    items_.reserve(tensors.size());
    for (const Tensor& t : tensors) items_.push_back(view(t));
  }
  operator ts_list() const { return {items_.data(), static_cast<int64_t>(items_.size())}; }

 private:
  std::vector<ts_tensor> items_;
};

// A static program would freeze a stream given as an attribute. Tensor::stream() exists only in GPU
// builds, and its declaration needs CUDA's headers, so it is found at run time.
void* stream_of(const Tensor& t) {
  using Getter = void* (*)(const Tensor*);
  static const Getter get = [] {
    Dl_info self;
    const bool found = dladdr(reinterpret_cast<void*>(&as_double), &self) != 0;
    void* library = found ? dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
    return reinterpret_cast<Getter>(library ? dlsym(library, "_ZNK6paddle6Tensor6streamEv")
                                            : nullptr);
  }();
  if (get == nullptr) throw std::runtime_error("this Paddle does not export Tensor::stream()");
  return get(&t);
}

// The numbers of one call, checked for their count.
class Call {
 public:
  Call(const Tensor& first, const Numbers& numbers, size_t own) : first_(first), numbers_(numbers) {
    if (numbers.size() != own + 2) throw std::invalid_argument("wrong count of numbers");
  }

  ts_context context() const {
    const int64_t stream = numbers_.back();
    const bool ask = stream == kAskPaddleForStream && first_.is_gpu();
    return {ask ? stream_of(first_) : reinterpret_cast<void*>(stream),
            static_cast<int32_t>(numbers_.end()[-2])};
  }

  // The last of a multi-tensor operator's own numbers.
  int32_t phases() const { return static_cast<int32_t>(numbers_.end()[-3]); }

  ts_pass pass(ts_list grads, const Tensor& sums, const Tensor& norms) const {
    return {context(), view(first_), grads, view(sums), view(norms), phases()};
  }

 private:
  const Tensor& first_;
  const Numbers& numbers_;
};

void check(ts_status status) {
  if (status == TS_REFUSED) throw std::invalid_argument(ts_last_error());
  if (status != TS_OK) throw std::runtime_error(ts_last_error());
}

// Any exception but Paddle's own would abort the process. Python gets an OSError, and reads the
// error's real type between the tags.
template <class Body>
void guarded(Body body) {
  try {
    body();
  } catch (const std::invalid_argument& error) {
    PD_THROW("<refused>twinstep: ", error.what(), "</refused>");
  } catch (const std::exception& error) {
    PD_THROW("<failed>twinstep: ", error.what(), "</failed>");
  }
}

// So that autograd sees that a saved tensor changed.
void mark_written(const Tensors& tensors) {
  for (const Tensor& t : tensors) const_cast<Tensor&>(t).bump_inplace_version();
}

void GradNorm(Tensor& workspace, const Tensors& grads, const Tensor& sums, const Tensor& norms,
              const Numbers& numbers) {
  guarded([&] {
    const Views views(grads);
    const ts_pass pass = Call(workspace, numbers, 2).pass(views, sums, norms);
    check(ts_grad_norm(&pass, as_double(numbers[0])));
  });
}

void clip(const Tensor& workspace, ts_list grads, const Tensor& sums, const Tensor& norms,
          const Numbers& numbers) {
  const ts_pass pass = Call(workspace, numbers, 4).pass(grads, sums, norms);
  check(ts_clip(&pass, as_double(numbers[0]), as_double(numbers[1]), as_double(numbers[2])));
}

void Clip(Tensor& workspace, const Tensors& grads, const Tensor& sums, const Tensor& norms,
          const Numbers& numbers) {
  guarded([&] {
    clip(workspace, Views(grads), sums, norms, numbers);
    if (numbers[3] & TS_APPLY) mark_written(grads);
  });
}

// For static programs, which order operators by their declared writes.
void DeclaredClip(Tensor& workspace, std::vector<Tensor>& grads, Tensor& sums, Tensor& norms,
                  const Numbers& numbers) {
  guarded([&] { clip(workspace, Views(grads), sums, norms, numbers); });
}

void Unscale(Tensor& workspace, const Tensors& grads, const Tensor& sums, const Tensor& norms,
             const OptionalTensor& scale, const Tensor& verdict, const Numbers& numbers) {
  guarded([&] {
    const Views views(grads);
    const ts_pass pass = Call(workspace, numbers, 1).pass(views, sums, norms);
    check(ts_unscale(&pass, view(scale), view(verdict)));
    if (pass.phases & TS_MEASURE) mark_written(grads);
  });
}

// Serves `step`, whose first number is the code of a rule, and `adam`, which lacks that number.
template <bool HasRule>
void Step(Tensor& workspace, const Tensors& grads, const Tensor& sums, const Tensor& norms,
          const Tensors& weights, const Tensors& buffers, const Tensors& rates, const Tensor& plan,
          const Tensor& settings, const Tensor& counters, const OptionalTensor& scale,
          const OptionalTensor& found_inf, const OptionalTensor& verdict,
          const OptionalTensor& notice, const OptionalTensor& present, const Numbers& numbers) {
  guarded([&] {
    const Call call(workspace, numbers, HasRule + 4);
    const int64_t* shared = numbers.data() + HasRule;
    const Views grad_views(grads), weight_views(weights), buffer_views(buffers), rate_views(rates);
    const ts_step_args args{call.pass(grad_views, sums, norms),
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
                            shared[0],
                            shared[1],
                            shared[2]};
    check(HasRule ? ts_step(&args, numbers[0]) : ts_adam(&args));
    if (call.phases() & TS_APPLY) mark_written(weights);
  });
}

void Pack(Tensor& packed, const Tensors& arrays, const Numbers& numbers) {
  guarded([&] {
    check(ts_pack(Call(packed, numbers, 1).context(), view(packed), Views(arrays), numbers[0]));
  });
}

void Unpack(Tensor& values, const Tensor& packed, const Numbers& numbers) {
  guarded([&] {
    const ts_context context = Call(values, numbers, 3).context();
    check(ts_unpack(context, view(values), view(packed), numbers[0], numbers[1], numbers[2]));
  });
}

void UpdateScale(Tensor& state, const Tensor& scale, const OptionalTensor& notice,
                 const Numbers& numbers) {
  guarded([&] {
    check(
        ts_update_scale(Call(state, numbers, 0).context(), view(state), view(scale), view(notice)));
  });
}

void Write(Tensor& target, const Tensor& values, const Numbers& numbers) {
  guarded([&] {
    const ts_context context = Call(target, numbers, 1).context();
    check(ts_write(context, view(target), view(values), numbers[0]));
  });
}

void Fp8Quantize(Tensor& used_scale, const Tensor& codes, const Tensor& values, const Tensor& scale,
                 const OptionalTensor& history, const OptionalTensor& spare,
                 const Numbers& numbers) {
  guarded([&] {
    const ts_context context = Call(used_scale, numbers, 1).context();
    const ts_fp8_cast cast{context, view(values), view(codes), view(scale), numbers[0]};
    check(ts_fp8_quantize(&cast, view(used_scale), view(history), view(spare)));
  });
}

void Fp8Dequantize(Tensor& values, const Tensor& codes, const Tensor& scale,
                   const Numbers& numbers) {
  guarded([&] {
    const ts_context context = Call(values, numbers, 1).context();
    const ts_fp8_cast cast{context, view(values), view(codes), view(scale), numbers[0]};
    check(ts_fp8_dequantize(&cast));
  });
}

void Fp8CastOperand(Tensor& inverse_scale, const OptionalTensor& codes,
                    const OptionalTensor& transposed, const Tensor& values, const Tensor& scale,
                    const OptionalTensor& history, const OptionalTensor& spare,
                    const Numbers& numbers) {
  guarded([&] {
    const ts_context context = Call(inverse_scale, numbers, 1).context();
    const ts_fp8_cast cast{context, view(values), view(codes), view(scale), numbers[0]};
    const ts_fp8_operand operand{cast, view(transposed), view(inverse_scale), view(history),
                                 view(spare)};
    check(ts_fp8_cast_operand(&operand));
  });
}

void Fp8Widen(Tensor& values, const Tensor& codes, const Numbers& numbers) {
  guarded([&] {
    const ts_context context = Call(values, numbers, 1).context();
    const ts_fp8_cast cast{context, view(values), view(codes), {}, numbers[0]};
    check(ts_fp8_widen(&cast));
  });
}

void Fp8Finish(Tensor& values, const Tensor& product, const Tensor& left, const Tensor& right,
               const OptionalTensor& bias, const Numbers& numbers) {
  guarded([&] {
    const ts_context context = Call(left, numbers, 0).context();
    const ts_fp8_finish_args args{context,    view(values), view(product),
                                  view(left), view(right),  view(bias)};
    check(ts_fp8_finish(&args));
  });
}

void Fp8Collect(Tensor& amaxes, const Tensors& histories, const Tensors& spares,
                const Numbers& numbers) {
  guarded([&] {
    const ts_context context = Call(amaxes, numbers, 0).context();
    check(ts_fp8_collect(context, view(amaxes), Views(histories), Views(spares)));
  });
}

void Fp8Update(Tensor& amaxes, const Tensors& histories, const Tensors& scales,
               const Tensor& recipes, const Numbers& numbers) {
  guarded([&] {
    const ts_context context = Call(amaxes, numbers, 1).context();
    const Views history_views(histories), scale_views(scales);
    const ts_fp8_update_args args{context,     view(amaxes),  history_views,
                                  scale_views, view(recipes), numbers[0]};
    check(ts_fp8_update(&args));
    mark_written(scales);
  });
}

}  // namespace

#define TS_BUILD_OP(name, kernel, first, ...)   \
  PD_BUILD_OP(twinstep_##name)                  \
      .Inputs({first, __VA_ARGS__})             \
      .Outputs({first "Out"})                   \
      .Attrs({"numbers: std::vector<int64_t>"}) \
      .SetInplaceMap({{first, first "Out"}})    \
      .SetKernelFn(PD_KERNEL(kernel))

// No name may contain "_grad": Paddle takes that for the backward pass of another operator.
TS_BUILD_OP(norm, GradNorm, "Workspace", paddle::Vec("Grads"), "Sums", "Norms");
TS_BUILD_OP(clip, Clip, "Workspace", paddle::Vec("Grads"), "Sums", "Norms");
TS_BUILD_OP(unscale, Unscale, "Workspace", paddle::Vec("Grads"), "Sums", "Norms",
            paddle::Optional("Scale"), "Verdict");
#define TS_STEP_INPUTS                                                                       \
  paddle::Vec("Grads"), "Sums", "Norms", paddle::Vec("Weights"), paddle::Vec("Buffers"),     \
      paddle::Vec("Rates"), "Plan", "Settings", "Counters", paddle::Optional("Scale"),       \
      paddle::Optional("FoundInf"), paddle::Optional("Verdict"), paddle::Optional("Notice"), \
      paddle::Optional("Present")
TS_BUILD_OP(step, Step<true>, "Workspace", TS_STEP_INPUTS);
TS_BUILD_OP(adam, Step<false>, "Workspace", TS_STEP_INPUTS);
TS_BUILD_OP(pack, Pack, "Packed", paddle::Vec("Arrays"));
TS_BUILD_OP(unpack, Unpack, "Values", "Packed");
TS_BUILD_OP(update_scale, UpdateScale, "State", "Scale", paddle::Optional("Notice"));
TS_BUILD_OP(write, Write, "Target", "Values");
TS_BUILD_OP(fp8_quantize, Fp8Quantize, "UsedScale", "Codes", "Values", "Scale",
            paddle::Optional("History"), paddle::Optional("Spare"));
TS_BUILD_OP(fp8_dequantize, Fp8Dequantize, "Values", "Codes", "Scale");
TS_BUILD_OP(fp8_cast_operand, Fp8CastOperand, "InverseScale", paddle::Optional("Codes"),
            paddle::Optional("Transposed"), "Values", "Scale", paddle::Optional("History"),
            paddle::Optional("Spare"));
TS_BUILD_OP(fp8_widen, Fp8Widen, "Values", "Codes");
TS_BUILD_OP(fp8_finish, Fp8Finish, "Values", "Product", "Left", "Right", paddle::Optional("Bias"));
TS_BUILD_OP(fp8_collect, Fp8Collect, "Amaxes", paddle::Vec("Histories"), paddle::Vec("Spares"));
TS_BUILD_OP(fp8_update, Fp8Update, "Amaxes", paddle::Vec("Histories"), paddle::Vec("Scales"),
            "Recipes");

PD_BUILD_OP(twinstep_declared_clip)
    .Inputs({"Workspace", paddle::Vec("Grads"), "Sums", "Norms"})
    .Outputs({"WorkspaceOut", paddle::Vec("GradsOut"), "SumsOut", "NormsOut"})
    .Attrs({"numbers: std::vector<int64_t>"})
    .SetInplaceMap({{"Workspace", "WorkspaceOut"},
                    {paddle::Vec("Grads"), paddle::Vec("GradsOut")},
                    {"Sums", "SumsOut"},
                    {"Norms", "NormsOut"}})
    .SetKernelFn(PD_KERNEL(DeclaredClip));
