// Gives Paddle's GPU kernels the arithmetic of its CPU kernels. All around them runs unchanged:
// the choice of kernel and device, the allocators, and the copies between places.
#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <set>

#include "gpus.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/phi/core/kernel_factory.h"

// Its declaration needs CUDA's headers.
stand_in::Stream* stream_of(const phi::DeviceContext*) asm("_ZNK3phi10GPUContext6streamEv");

stand_in::Stream* stand_in::paddle_stream(int gpu) {
  return stream_of(phi::DeviceContextPool::Instance().Get(phi::GPUPlace(gpu)));
}

namespace {

using phi::DataType;
using phi::DenseTensor;
using Inputs = std::vector<const DenseTensor*>;
using Outputs = std::vector<DenseTensor*>;
using OptionalTensor = paddle::optional<DenseTensor>;

// The wheel's DenseTensor ends with a member of oneDNN's, which its headers cannot declare.
template <class T>
struct WithRoom {
  T value;
  void* room[2] = {};  // a shared_ptr
};

// These only allocate, copy or call NCCL, so the GPU's own can run.
bool needs_no_device_code(const std::string& name) {
  static const std::set<std::string> names{
      "all_gather",    "all_reduce", "assign",       "assign_raw",   "broadcast",
      "empty",         "empty_like", "flatten",      "flatten_grad", "memcpy",
      "memcpy_d2h",    "memcpy_h2d", "reshape",      "reshape_grad", "shape",
      "reshape_infer", "squeeze",    "share_buffer", "unsqueeze"};
  return names.count(name) || name.rfind("c_", 0) == 0;
}

bool is_16_bit(DataType dtype) { return dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16; }

template <class Use>
void with_16_bit_type(DataType dtype, Use use) {
  dtype == DataType::FLOAT16 ? use(phi::dtype::float16{}) : use(phi::dtype::bfloat16{});
}

// On the host, Paddle's 16-bit types round towards zero. A GPU rounds to the nearest, or to even.
template <class T>
T nearest(float value) {
  const T inner(value);
  T outer = inner;
  ++outer.x;
  const float in = std::abs(value - float(inner)), out = std::abs(float(outer) - value);
  return out < in || (out == in && outer.x % 2 == 0) ? outer : inner;
}

// Most CPU kernels lack the 16-bit types. For one call of such a kernel, this holds float32 copies
// of the 16-bit tensors, and at its end it rounds the results back.
class Widening {
 public:
  explicit Widening(const phi::DeviceContext& context) : context_(context) {}

  const DenseTensor* input(const DenseTensor* narrow) {
    if (!narrow || !is_16_bit(narrow->dtype())) return narrow;
    DenseTensor* wide = twin_of(narrow);
    if (narrow->initialized()) {
      float* to = context_.Alloc<float>(wide);
      with_16_bit_type(narrow->dtype(), [&](auto value) {
        const auto* from = static_cast<const decltype(value)*>(narrow->data());
        for (int64_t i = 0; i < narrow->numel(); ++i) to[i] = static_cast<float>(from[i]);
      });
    }
    return wide;
  }

  DenseTensor* output(DenseTensor* narrow) {
    if (!narrow || !is_16_bit(narrow->dtype())) return narrow;
    round_later(twin_of(narrow), narrow);
    return twin_of(narrow);
  }

  void round_later(const DenseTensor* wide, DenseTensor* narrow) { results_[narrow] = wide; }

  void round_results() const {
    for (const auto& [narrow, wide] : results_) {
      if (!wide->initialized()) continue;
      narrow->Resize(wide->dims());
      void* start = context_.Alloc(narrow, narrow->dtype());
      with_16_bit_type(narrow->dtype(), [&, from = wide](auto value) {
        using T = decltype(value);
        const float* values = from->data<float>();
        for (int64_t i = 0; i < from->numel(); ++i)
          static_cast<T*>(start)[i] = nearest<T>(values[i]);
      });
    }
  }

 private:
  DenseTensor* twin_of(const DenseTensor* narrow) {
    auto [twin, is_new] = twins_.try_emplace(narrow);
    DenseTensor* wide = &twin->second.value;
    const phi::DenseTensorMeta meta(DataType::FLOAT32, narrow->dims());
    if (is_new) wide->set_meta(meta);
    return wide;
  }

  const phi::DeviceContext& context_;
  std::map<const DenseTensor*, WithRoom<DenseTensor>> twins_;
  std::map<DenseTensor*, const DenseTensor*> results_;
};

// Paddle's older operators hand a kernel its arguments in lists.
phi::KernelFn widen_for_lists(const phi::Kernel& float32) {
  return [float32](phi::KernelContext* call) {
    Widening widening(*call->dev_ctx_);
    for (const phi::TensorBase*& tensor : call->inputs_) {
      if (auto* dense = dynamic_cast<const DenseTensor*>(tensor)) tensor = widening.input(dense);
    }
    for (phi::TensorBase*& tensor : call->outputs_) {
      if (auto* dense = dynamic_cast<DenseTensor*>(tensor)) tensor = widening.output(dense);
    }
    float32(call);
    widening.round_results();
  };
}

// The newer ones call it as a plain function. Its arguments are its context, inputs, attributes and
// outputs. On x86-64, floats travel in eight registers of their own, and all the others are one
// word each: six in registers, and the rest on the stack. So one signature can pass on the
// arguments of any kernel.
using Word = const void*;
struct StackWords {
  Word words[34];
};
using AnyKernel = void(Word, Word, Word, Word, Word, Word, double, double, double, double, double,
                       double, double, double, StackWords);
struct Arguments {
  Word registers[6];
  StackWords stack;
  double floats[8];

  Word& operator[](size_t i) { return i < 6 ? registers[i] : stack.words[i - 6]; }

  template <class T>
  T* as(size_t i) {
    return static_cast<T*>(const_cast<void*>((*this)[i]));
  }
};

struct WideKernel {
  std::string name;
  phi::Kernel float32;
};
std::deque<WideKernel> wide_kernels;

template <class T>
bool is(const phi::TensorArgDef& argument) {
  return argument.type_index == typeid(T);
}

void run_widened(const WideKernel& kernel, Arguments arguments) {
  const phi::KernelArgsDef& signature = kernel.float32.args_def();
  Widening widening(*arguments.as<phi::DeviceContext>(0));
  std::deque<Inputs> input_lists;
  std::deque<Outputs> output_lists;
  std::deque<WithRoom<OptionalTensor>> optionals;

  size_t at = 1;
  for (const phi::TensorArgDef& input : signature.input_defs()) {
    if (is<DenseTensor>(input)) {
      arguments[at] = widening.input(arguments.as<DenseTensor>(at));
    } else if (is<Inputs>(input)) {
      Inputs& list = input_lists.emplace_back(*arguments.as<Inputs>(at));
      for (const DenseTensor*& tensor : list) tensor = widening.input(tensor);
      arguments[at] = &list;
    } else if (is<OptionalTensor>(input) && *arguments.as<OptionalTensor>(at)) {
      const DenseTensor* given = arguments.as<OptionalTensor>(at)->get_ptr();
      arguments[at] = &(optionals.emplace_back().value = *widening.input(given));
    }
    ++at;
  }
  for (const phi::AttributeArgDef& attribute : signature.attribute_defs()) {
    using Type = phi::AttributeType;
    if (attribute.type_index == Type::DATA_TYPE && is_16_bit(DataType(uintptr_t(arguments[at])))) {
      arguments[at] = Word(DataType::FLOAT32);
    }
    at += attribute.type_index != Type::FLOAT32 && attribute.type_index != Type::FLOAT64;
  }

  // The CPU's Adam ignores master weights, so it gets the master in place of the weight.
  constexpr size_t kWeight = 1, kMaster = 8, kMasterAmongOutputs = 5;
  if ((kernel.name == "adam" || kernel.name == "adamw") && *arguments.as<OptionalTensor>(kMaster)) {
    DenseTensor* master = arguments.as<DenseTensor>(at + kMasterAmongOutputs);
    widening.round_later(master, arguments.as<DenseTensor>(at));
    arguments[kWeight] = arguments[at] = master;
  }

  for (const phi::TensorArgDef& output : signature.output_defs()) {
    if (is<DenseTensor*>(output)) {
      arguments[at] = widening.output(arguments.as<DenseTensor>(at));
    } else if (is<Outputs>(output)) {
      Outputs& list = output_lists.emplace_back(*arguments.as<Outputs>(at));
      for (DenseTensor*& tensor : list) tensor = widening.output(tensor);
      arguments[at] = &list;
    }
    ++at;
  }

  const auto& [r, stack, f] = arguments;
  kernel.float32.GetVariadicKernelFn<AnyKernel*>()(r[0], r[1], r[2], r[3], r[4], r[5], f[0], f[1],
                                                   f[2], f[3], f[4], f[5], f[6], f[7], stack);
  widening.round_results();
}

// Paddle keeps a bare function pointer for each kernel, so each needs a function of its own.
template <size_t Index>
void widened(Word a, Word b, Word c, Word d, Word e, Word f, double s, double t, double u, double v,
             double w, double x, double y, double z, StackWords stack) {
  run_widened(wide_kernels[Index], {{a, b, c, d, e, f}, stack, {s, t, u, v, w, x, y, z}});
}

template <size_t... Indices>
void* widened_function(size_t index, std::index_sequence<Indices...>) {
  return reinterpret_cast<void*>(std::array{widened<Indices>...}.at(index));
}

void* widen(const std::string& name, const phi::Kernel& float32) {
  if (wide_kernels.empty() || wide_kernels.back().name != name) {
    wide_kernels.push_back({name, float32});
  }
  return widened_function(wide_kernels.size() - 1, std::make_index_sequence<700>());
}

// The CPU's kernel does nothing when its context is a GPU's.
void clip(const phi::DeviceContext& context, const DenseTensor& x, const phi::Scalar& least,
          const phi::Scalar& most, DenseTensor* out) {
  const float* values = x.data<float>();
  float* results = context.Alloc<float>(out);
  for (int64_t i = 0; i < x.numel(); ++i) {
    results[i] = std::clamp(values[i], least.to<float>(), most.to<float>());
  }
}

// The CPU's kernel would round towards zero.
void cast_float32(const phi::DeviceContext& context, const DenseTensor& x, DataType dtype,
                  DenseTensor* out) {
  if (!is_16_bit(dtype)) {
    const phi::KernelKey key{phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT32};
    const phi::Kernel& cast = phi::KernelFactory::Instance().SelectKernel("cast", key);
    return cast.GetVariadicKernelFn<decltype(&cast_float32)>()(context, x, dtype, out);
  }
  const WithRoom<DenseTensor> source{x};  // It keeps the memory, in case `out` is `x` itself.
  out->clear();
  out->meta_.dtype = dtype;
  Widening widening(context);
  widening.round_later(&source.value, out);
  widening.round_results();
}

int64_t rows_before(const DenseTensor& tensor, int axis) {
  int64_t rows = 1;
  for (int i = 0; i < axis; ++i) rows *= tensor.dims()[i];
  return rows;
}

}  // namespace

// It writes private members of phi::Kernel, so this file is compiled with -fno-access-control.
extern "C" void use_cpu_kernels() {
  using phi::Backend;
  phi::KernelNameMap& all = phi::KernelFactory::Instance().kernels();
  const phi::KernelKey float32{Backend::CPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT32};
  all.at("clip").at(float32).variadic_fn_ = reinterpret_cast<void*>(clip);
  for (auto& [name, kernels] : all) {
    if (needs_no_device_code(name)) continue;
    for (auto& [key, kernel] : kernels) {
      const Backend backend = key.backend();
      if (backend != Backend::GPU && backend != Backend::GPUDNN && backend != Backend::KPS)
        continue;
      if (key.layout() == phi::DataLayout::STRIDED) continue;  // it only makes a view
      const auto same = kernels.find({Backend::CPU, key.layout(), key.dtype()});
      const auto wide = kernels.find({Backend::CPU, key.layout(), DataType::FLOAT32});
      // A GPU adds up 16-bit values in float32, and the CPU's own kernel does not.
      const bool sums_16_bit = name == "sum" && is_16_bit(key.dtype());
      if (same != kernels.end() && !sums_16_bit) {
        kernel.fn_ = same->second.fn_;
        kernel.variadic_fn_ = same->second.variadic_fn_;
      } else if (is_16_bit(key.dtype()) && wide != kernels.end() && wide->second.variadic_fn_) {
        kernel.fn_ = widen_for_lists(wide->second);
        kernel.variadic_fn_ = widen(name, wide->second);
      }
    }
  }
  const phi::KernelKey on_gpu{Backend::GPU, phi::DataLayout::ALL_LAYOUT, DataType::FLOAT32};
  all.at("cast").at(on_gpu).variadic_fn_ = reinterpret_cast<void*>(cast_float32);
}

// CPU kernels copy through this. Paddle's own does nothing when a place is a GPU.
extern "C" void copy_without_stream(Word, void* to, Word, const void* from, size_t bytes) {
  if (bytes) memmove(to, from, bytes);
}

// A CPU kernel asks its context for this, and a GPU's context has none. It has no members.
extern "C" const void* eigen_device() {
  static const char device = 0;
  return &device;
}

// Autograd calls this one directly, to accumulate gradients.
extern "C" void add_16_bit(Word context, const DenseTensor& x, Word y, Word out) {
  const phi::KernelKey key{phi::Backend::GPU, phi::DataLayout::ALL_LAYOUT, x.dtype()};
  const phi::Kernel& add =
      phi::KernelFactory::Instance().SelectKernelOrThrowError("add", key).kernel;
  add.GetVariadicKernelFn<void (*)(Word, Word, Word, Word)>()(context, &x, y, out);
}

// The CPU's concatenation and split copy nothing when their context is a GPU's.
extern "C" void concatenate(Word, Word, const std::vector<WithRoom<DenseTensor>>& parts, int axis,
                            DenseTensor* whole) {
  const int64_t rows = rows_before(parts[0].value, axis);
  char* to = static_cast<char*>(whole->data());
  for (int64_t row = 0; row < rows; ++row) {
    for (const auto& [part, room] : parts) {
      const size_t bytes = part.numel() / rows * phi::SizeOf(part.dtype());
      if (bytes) memcpy(to, static_cast<const char*>(part.data()) + row * bytes, bytes);
      to += bytes;
    }
  }
}

extern "C" void split(Word, const phi::DeviceContext& context, const DenseTensor& whole,
                      const Inputs& shapes, int axis, Outputs* parts) {
  // Paddle splits what NCCL has brought on NCCL's own stream.
  if (context.GetPlace().GetType() == phi::AllocationType::GPU) stream_of(&context)->finish();
  const int64_t rows = rows_before(*shapes[0], axis);
  const char* from = static_cast<const char*>(whole.data());
  for (int64_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < shapes.size(); ++i) {
      const size_t bytes = shapes[i]->numel() / rows * phi::SizeOf(whole.dtype());
      DenseTensor* part = parts->at(i);
      if (part && bytes) memcpy(static_cast<char*>(part->data()) + row * bytes, from, bytes);
      from += bytes;
    }
  }
}
