// The runtime calls that the launchers make, with the errors that the real ones give.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "cpu/float_mode.h"
#include "step/job.h"
#include "threads.h"

namespace {

using twinstep::Place;

struct Node {
  cudaLaunchConfig_t config;
  std::function<void()> thread;
};

EmulatorSettings settings;
std::deque<EmulatorLaunch> launch_log;
std::vector<std::vector<Node>> graphs;
std::deque<Node> lagging;
std::map<void*, size_t> pinned;
bool capturing = false;
cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

bool is_device(int64_t device) { return device == 0 || device == 1; }

bool run(const Node& node) {
  const twinstep::DefaultFloatMode mode;          // a GPU does not have the host's
  if (settings.seed != 0) settings.seed += 1000;  // another order for each launch
  return emulator::run_grid(node.config, node.thread, settings);
}

bool finish_lagging() {
  const std::deque<Node> nodes = std::exchange(lagging, {});
  return std::all_of(nodes.begin(), nodes.end(), run);
}

// A context is its device's number plus 1, so that null is no context.
cudaError_t get_context(void** context) {
  *context = reinterpret_cast<void*>(settings.current_device + 1);
  return cudaSuccess;
}

cudaError_t set_context(void* context) {
  settings.current_device = reinterpret_cast<int64_t>(context) - 1;
  return cudaSuccess;
}

// Gives the CUDA back end the device and stream that a GPU tensor would have brought.
class PretendGpu final : public twinstep::Backend, twinstep::PinnedMemory {
  void run(Place, const twinstep::Job& job) const override { forward(&Backend::run, job); }
  void update_scale(Place, const twinstep::ScaleUpdate& update) const override {
    forward(&Backend::update_scale, update);
  }
  void write(Place, const twinstep::Write& write) const override {
    forward(&Backend::write, write);
  }
  void repack(Place, const twinstep::Repack& job) const override {
    forward(&Backend::repack, job);
    finish_lagging();  // Every tensor is the host's here, so the caller may read them at once.
  }

  void average(Place, const twinstep::Average& job) const override {
    forward(&Backend::average, job);
  }
  void narrow(Place, const twinstep::Narrowing& job) const override {
    forward(&Backend::narrow, job);
  }
  void merge(Place, const twinstep::Merge& job) const override { forward(&Backend::merge, job); }
  void mix(Place, const twinstep::Mix& job) const override { forward(&Backend::mix, job); }

  const PinnedMemory* pinned_memory() const override { return this; }
  void* allocate(int, int64_t bytes) const override {
    return memory().allocate(settings.tensor_device, bytes);
  }
  void release(int, void* piece) const override { memory().release(settings.tensor_device, piece); }
  void wait(int) const override { memory().wait(settings.tensor_device); }
  void* reach(int, void* piece, int64_t bytes) const override {
    return memory().reach(settings.tensor_device, piece, bytes);
  }
  static const PinnedMemory& memory() { return *twinstep::cuda_backend().pinned_memory(); }

  void fp8_cast(Place, const twinstep::Fp8Cast& cast) const override {
    forward(&Backend::fp8_cast, cast);
  }
  void fp8_collect(Place, const twinstep::Fp8Collect& collect) const override {
    forward(&Backend::fp8_collect, collect);
  }
  void fp8_update(Place, const twinstep::Fp8Update& update) const override {
    forward(&Backend::fp8_update, update);
  }

  template <class Method, class Argument>
  static void forward(Method method, const Argument& argument) {
    const std::lock_guard lock(one_at_a_time_);
    const Place place{int(settings.tensor_device), {reinterpret_cast<void*>(settings.stream), 1}};
    (twinstep::cuda_backend().*method)(place, argument);
  }

  static inline std::mutex one_at_a_time_;
};

}  // namespace

cudaError_t cudaGetDevice(int* device) {
  if (settings.driver_version == 0) return fail(cudaErrorInsufficientDriver);
  *device = std::max<int64_t>(settings.current_device, 0);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (!is_device(device)) return fail(cudaErrorInvalidDevice);
  settings.current_device = device;
  settings.selected_devices |= 1 << device;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = settings.driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long) {
  *function = nullptr;
  if (strcmp(name, "cuCtxGetCurrent") == 0) *function = reinterpret_cast<void*>(get_context);
  if (strcmp(name, "cuCtxSetCurrent") == 0) *function = reinterpret_cast<void*>(set_context);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  if (!is_device(device)) return fail(cudaErrorInvalidDevice);
  // Device 0 is a data-centre GPU, and the others are a desktop's.
  if (attribute == cudaDevAttrMaxGridDimX) *value = settings.most_blocks;
  if (attribute == cudaDevAttrComputeCapabilityMajor) *value = device == 0 ? 9 : 8;
  if (attribute == cudaDevAttrComputeCapabilityMinor) *value = device == 0 ? 0 : 6;
  if (attribute == cudaDevAttrSingleToDoublePrecisionPerfRatio) *value = device == 0 ? 2 : 64;
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** address, void* host, unsigned) {
  *address = host;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  if (int64_t(bytes) > settings.pinnable_bytes) return fail(cudaErrorMemoryAllocation);
  *memory = memset(aligned_alloc(256, (bytes + 255) / 256 * 256), 0xff, bytes);
  pinned[*memory] = bytes;
  settings.pinnable_bytes -= bytes;
  ++settings.pinned_pieces;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  if (!pinned.count(memory) || !lagging.empty()) return fail(cudaErrorInvalidValue);
  settings.pinnable_bytes += pinned.extract(memory).mapped();
  --settings.pinned_pieces;
  free(memory);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  if (capturing) return fail(cudaErrorStreamCaptureUnsupported);
  ++settings.waits;
  return finish_lagging() ? cudaSuccess : fail(cudaErrorLaunchFailure);
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInsufficientDriver:
      return "insufficient driver";
    case cudaErrorInvalidDevice:
      return "invalid device";
    case cudaErrorLaunchFailure:
      return "launch failure";
    default:
      return "invalid launch";
  }
}

cudaError_t emulator::launch(const cudaLaunchConfig_t& config, void* kernel, size_t argument_bytes,
                             std::function<void()> thread) {
  const int64_t blocks = config.gridDim.x, threads = config.blockDim.x;
  if (settings.fail_launch > 0 && --settings.fail_launch == 0) {
    return fail(static_cast<cudaError_t>(settings.fail_with));
  }
  if (blocks < 1 || blocks > settings.most_blocks || threads < 1 || threads > 1024) {
    return fail(cudaErrorInvalidConfiguration);
  }
  if (argument_bytes > (settings.driver_version >= 12010 ? 32764 : 4096)) {
    return fail(cudaErrorInvalidValue);
  }
  // A stream belongs to one device.
  if (settings.current_device != settings.tensor_device)
    return fail(cudaErrorInvalidResourceHandle);

  Dl_info symbol{};
  dladdr(kernel, &symbol);
  if (launch_log.size() == 1000) launch_log.pop_front();
  launch_log.push_back({symbol.dli_sname ? symbol.dli_sname : "", blocks, threads,
                        int64_t(argument_bytes), settings.current_device,
                        reinterpret_cast<int64_t>(config.stream)});
  Node node{config, std::move(thread)};
  if (capturing) {
    graphs.back().push_back(std::move(node));
    return cudaSuccess;
  }
  lagging.push_back(std::move(node));
  return settings.lags || finish_lagging() ? cudaSuccess : fail(cudaErrorLaunchFailure);
}

EmulatorSettings* emulator_reset() {
  launch_log.clear();
  graphs.clear();
  lagging.clear();
  capturing = false;
  return &(settings = {});
}

const void* emulator_backend() {
  static const PretendGpu backend;
  return static_cast<const twinstep::Backend*>(&backend);
}

int emulator_next_launch(EmulatorLaunch* launch) {
  if (launch_log.empty()) return 0;
  *launch = launch_log.front();
  launch_log.pop_front();
  return 1;
}

void emulator_begin_capture() {
  graphs.emplace_back();
  capturing = true;
}

int emulator_end_capture() {
  capturing = false;
  return graphs.size() - 1;
}

int emulator_replay(int graph) {
  for (const Node& node : graphs.at(graph)) {
    if (!run(node)) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}
