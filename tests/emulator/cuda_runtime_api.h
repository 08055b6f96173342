// The calls that allocate or wait, which only common_csrc/cuda/pinned.cu may include.
#pragma once

#include "cuda_runtime.h"

enum { cudaHostAllocPortable = 1, cudaHostAllocMapped = 2 };

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned flags);
cudaError_t cudaFreeHost(void* memory);
cudaError_t cudaDeviceSynchronize();
