// Stands in for CUDA's header, so that g++ compiles common_csrc/cuda/backend.cu unchanged.
//
// It has only what the back end may use. There is no cudaMalloc, cudaMemcpy or synchronize here,
// so source that allocated, copied or waited would not compile.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <functional>
#include <initializer_list>
#include <utility>

#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static  // blocks run one after another

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct __attribute__((aligned(8), may_alias)) uint2 {
  unsigned x, y;
};

struct __attribute__((aligned(16), may_alias)) uint4 {
  unsigned x, y, z, w;
};

struct float2 {
  float x, y;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __syncwarp();
inline void __threadfence() {}
double __shfl_xor_sync(unsigned mask, double value, int lane_mask);
unsigned __shfl_xor_sync(unsigned mask, unsigned value, int lane_mask);
bool __all_sync(unsigned mask, bool value);
unsigned atomicAdd(unsigned* address, unsigned value);
int atomicMax(int* address, int value);
int atomicMin(int* address, int value);

// Each of the low four nibbles of `selector` picks one of the eight bytes.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned result = 0;
  for (int k = 0; k < 4; ++k) result |= (bytes >> 8 * (selector >> 4 * k & 7) & 0xff) << 8 * k;
  return result;
}

enum cudaError_t {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInvalidConfiguration = 9,
  cudaErrorInsufficientDriver = 35,
  cudaErrorInvalidDevice = 101,
  cudaErrorNoKernelImageForDevice = 209,
  cudaErrorUnsupportedPtxVersion = 222,
  cudaErrorInvalidResourceHandle = 400,
  cudaErrorLaunchFailure = 719,
  cudaErrorStreamCaptureUnsupported = 900,
};
enum cudaDeviceAttr {
  cudaDevAttrMaxGridDimX = 5,
  cudaDevAttrComputeCapabilityMajor = 75,
  cudaDevAttrComputeCapabilityMinor = 76,
  cudaDevAttrSingleToDoublePrecisionPerfRatio = 87
};
enum { cudaEnableDefault };
using cudaStream_t = struct CUstream_st*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaHostGetDevicePointer(void** address, void* host, unsigned flags);
cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);

namespace emulator {
cudaError_t launch(const cudaLaunchConfig_t& config, void* kernel, size_t argument_bytes,
                   std::function<void()> thread);
}

// The arguments are copied now, as the runtime copies them.
template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  size_t bytes = 0;
  ((bytes = (bytes + alignof(Parameters) - 1) / alignof(Parameters) * alignof(Parameters) +
            sizeof(Parameters)),
   ...);
  return emulator::launch(*config, reinterpret_cast<void*>(kernel), bytes,
                          [=] { kernel(arguments...); });
}
