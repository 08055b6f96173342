// Stands in for CUDA's header: `cvt.rn.satfinite` from two floats to two FP8 codes.
//
// It shares no arithmetic with math/fp8.h. Like the instruction, it saturates an infinity.
#pragma once

#include <math.h>

#include "cuda_runtime.h"

enum __nv_saturation_t { __NV_SATFINITE = 1 };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

namespace emulator {

inline unsigned saturating_fp8(float x, __nv_fp8_interpretation_t format) {
  if (isnan(x)) return 0x7f;
  const int mantissa = format == __NV_E4M3 ? 3 : 2, least = format == __NV_E4M3 ? -6 : -14;
  const float size = fminf(fabsf(x), format == __NV_E4M3 ? 448 : 57344);
  const int exponent = size < ldexpf(1, least) ? least : ilogbf(size);
  const unsigned steps = nearbyintf(ldexpf(size, mantissa - exponent));
  return (signbit(x) ? 0x80 : 0) | (((exponent - least) << mantissa) + steps);
}

}  // namespace emulator

inline uint16_t __nv_cvt_float2_to_fp8x2(float2 pair, __nv_saturation_t,
                                         __nv_fp8_interpretation_t format) {
  return emulator::saturating_fp8(pair.x, format) | emulator::saturating_fp8(pair.y, format) << 8;
}
