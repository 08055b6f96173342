// Host words to device memory, as kernel arguments.
#pragma once

#include "runtime.cuh"

namespace twinstep {

// Threads that read different arguments take turns, so small blocks spread them over more SMs.
constexpr int kUploadThreads = 64;

// Words [first, first + count) of `write`, whose `values` are not used here.
template <class Words>
__global__ void __launch_bounds__(kUploadThreads)
    upload_kernel(Write write, int64_t first, int count, const __grid_constant__ Words payload) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const int64_t word = first + i;
    const int64_t row = write.rows == 1 ? 0 : word / write.width;
    write.target[word + row * (write.pitch - write.width)] = payload.words[i];
  }
}

inline void upload(const Launcher& launcher, const Write& write) {
  const auto launch = [&](int64_t first, int count, const auto& payload) {
    launcher.launch("launch the upload kernel", upload_kernel<std::decay_t<decltype(payload)>>,
                    (count + kUploadThreads - 1) / kUploadThreads, kUploadThreads, write, first,
                    count, payload);
  };
  in_payloads(launcher, write.values, write.rows * write.width, launch);
}

}  // namespace twinstep
