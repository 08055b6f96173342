// Every call that an operator makes to the CUDA runtime. None of them waits, allocates or copies.
#pragma once

#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <stdexcept>
#include <string>

#include "../step/job.h"

#if CUDART_VERSION < 11080
#error "twinstep needs CUDA 11.8 or later; TWINSTEP_CUDA=0 builds without CUDA"
#endif

namespace twinstep {

inline std::string how_to_build_for_this_gpu() {
  int device = 0, major = 0, minor = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  return ". twinstep was not built for this GPU. Rebuild it from its source with "
         "TWINSTEP_CUDA_ARCHS=" +
         std::to_string(major) + "." + std::to_string(minor) +
         " pip install --force-reinstall --no-deps --no-cache-dir . "
         "(TWINSTEP_CUDA_ARCHS=all serves other GPUs too)";
}

inline void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  std::string message = std::string("CUDA could not ") + what + ": " + cudaGetErrorString(status);
  if (status == cudaErrorInsufficientDriver) {
    message +=
        ". twinstep was built with CUDA " + std::to_string(CUDART_VERSION / 1000) +
        ", and needs an NVIDIA driver for it. Update the driver, or rebuild with an older nvcc";
  } else if (status == cudaErrorNoKernelImageForDevice ||
             status == cudaErrorUnsupportedPtxVersion) {
    message += how_to_build_for_this_gpu();
  }
  throw std::runtime_error(message);
}

// Kernel arguments may take 4 KB, or 32,764 bytes from CUDA 12.1 on. These leave room for a Job.
constexpr int kSmallPayload = 3584, kLargePayload = CUDART_VERSION >= 12010 ? 32256 : kSmallPayload;

// Bytes that travel as a kernel argument. The runtime copies arguments at the launch, or into the
// graph at capture, so no host buffer has to outlive the call. A kernel takes it as a
// __grid_constant__, or indexing it would first copy it to local memory.
template <int Bytes>
struct Payload {
  uint64_t words[Bytes / 8];
};

// The driver's calls for a thread's context. The runtime finds them, so that the extension also
// loads on a machine without a driver.
struct ContextCalls {
  cudaError_t (*get)(void** context);
  cudaError_t (*set)(void* context);

  static const ContextCalls& find() {
    static const ContextCalls calls{find<decltype(get)>("cuCtxGetCurrent"),
                                    find<decltype(set)>("cuCtxSetCurrent")};
    return calls;
  }

 private:
  template <class Function>
  static Function find(const char* name) {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 11080, cudaEnableDefault),
               "reach the driver");
#else
    // An older runtime asks for its own version, which a driver of an older minor version refuses.
    // It has loaded the driver by now.
    if (void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD)) {
      function = dlsym(driver, name);
    }
#endif
    if (function == nullptr) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
    return reinterpret_cast<Function>(function);
  }
};

// Makes a device current for its lifetime, and launches on the caller's stream.
//
// Afterwards it restores the thread's context, and not its device. A thread without a context
// reports device 0, and selecting that device would create a context on a GPU that may be another
// process's.
class Launcher {
 public:
  explicit Launcher(Place place)
      : device_(place.device), stream_(static_cast<cudaStream_t>(place.context.stream)) {
    int current = 0, driver = 0;
    check_cuda(cudaGetDevice(&current), "find the current device");
    check_cuda(cudaDriverGetVersion(&driver), "read the driver's version");
    check_cuda(cudaDeviceGetAttribute(&most_blocks_, cudaDevAttrMaxGridDimX, device_),
               "read the device's limits");
    payload_limit_ = driver >= 12010 ? kLargePayload : kSmallPayload;
    check_cuda(ContextCalls::find().get(&previous_context_), "find the current context");
    switches_ = current != device_ || previous_context_ == nullptr;
    if (switches_) check_cuda(cudaSetDevice(device_), "switch device");
  }
  Launcher(const Launcher&) = delete;
  ~Launcher() {
    if (switches_) ContextCalls::find().set(previous_context_);
  }

  int64_t payload_limit() const { return payload_limit_; }

  // Data-centre GPUs do float64 at half the rate of float32, and most others at a 32nd or less.
  // The driver is slow to answer this, so each thread asks once for each device.
  bool has_slow_doubles() const {
    thread_local std::map<int, int> ratios;
    int& ratio = ratios[device_];
    if (ratio == 0) {
      check_cuda(
          cudaDeviceGetAttribute(&ratio, cudaDevAttrSingleToDoublePrecisionPerfRatio, device_),
          "read the device's speed");
    }
    return ratio > 4;
  }

  // Kernels stride over their work, so they are right with fewer blocks than `blocks` too.
  template <class... Args>
  void launch(const char* what, void (*kernel)(Args...), int64_t blocks, int threads,
              const Args&... args) const {
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(std::clamp<int64_t>(blocks, 1, most_blocks_)));
    config.blockDim = dim3(threads);
    config.stream = stream_;
    check_cuda(cudaLaunchKernelEx(&config, kernel, args...), what);
  }

  // The address at which a kernel reaches pinned host memory.
  int64_t* mapped(int64_t* pinned) const {
    void* address = nullptr;
    if (pinned) check_cuda(cudaHostGetDevicePointer(&address, pinned, 0), "map pinned memory");
    return static_cast<int64_t*>(address);
  }

 private:
  int device_, most_blocks_ = 0;
  void* previous_context_ = nullptr;
  bool switches_;
  int64_t payload_limit_;
  cudaStream_t stream_;
};

// Calls `use` with the smaller Payload that holds the bytes.
template <class Use>
void with_payload(const void* data, int64_t bytes, Use use) {
  const auto fill = [&](auto&& payload) {
    if (bytes > 0) memcpy(payload.words, data, bytes);
    use(payload);
  };
  if (bytes <= kSmallPayload) {
    fill(Payload<kSmallPayload>{});
  } else {
    fill(Payload<kLargePayload>{});
  }
}

// Calls use(first, count, payload) for as few runs of `items` as the limit on kernel arguments
// allows.
template <class Item, class Use>
void in_payloads(const Launcher& launcher, const Item* items, int64_t total, Use use) {
  const int64_t most = launcher.payload_limit() / sizeof(Item);
  for (int64_t first = 0; first < total; first += most) {
    const int count = static_cast<int>(std::min(most, total - first));
    with_payload(items + first, count * sizeof(Item),
                 [&](const auto& payload) { use(first, count, payload); });
  }
}

}  // namespace twinstep
