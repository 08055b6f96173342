// The FP8 loops of one instruction set.
#pragma once

#include "../step/fp8_job.h"

namespace twinstep {

struct Fp8Kernels {
  // Returns the amax of the range if it quantizes.
  float (*fp8_cast)(const Fp8Cast&, int64_t begin, int64_t end);
  // Moves rows 1 and up down by one, and returns their amax.
  float (*roll_history)(float* history, int64_t length);
};

}  // namespace twinstep
