// The FP8 calls as the back ends get them.
#pragma once

#include "../math/fp8.h"

namespace twinstep {

// Turns values into FP8 codes if there is a `used_scale`, and otherwise codes into values.
struct Fp8Cast {
  void* values;
  uint8_t* codes;
  const float* scale;
  float* used_scale;
  Record record;  // either cell may be null
  int64_t numel;
  int32_t dtype, format;

  TS_INLINE bool quantizes() const { return used_scale != nullptr; }
};

struct Fp8Collect {
  const Record* records;  // on the host
  int64_t count;
  float* amaxes;
};

struct Fp8Update {
  const Quantizer* quantizers;  // on the host
  int64_t count;
  const float* amaxes;  // over all ranks, for the first `reduced` quantizers
  int64_t reduced;

  TS_INLINE float latest(int64_t index, const Quantizer& q) const {
    return index < reduced ? amaxes[index] : q.history[0];
  }
};

}  // namespace twinstep
