// Runs a grid on the CPU: blocks one after another, and one fibre for each thread of a block.
#pragma once

#include <functional>

#include "cuda_runtime.h"
#include "emulator.h"

namespace emulator {

// Returns false if threads wait for each other for ever, as at a shuffle that some lanes skip.
bool run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread,
              const EmulatorSettings& settings);

}  // namespace emulator
