// Vector loops over math/fp8.h.
#pragma once

#include "fp8_kernels.h"
#include "vector.h"

namespace twinstep {
namespace {

TS_INLINE float amax_of_lanes(Floats lanes) {
  float amax = 0;
  for (int i = 0; i < kFloatLanes; ++i) amax = at_least(amax, lanes[i]);
  return amax;
}

template <class Dtype, class F>
float fp8_cast_range(const Fp8Cast cast, int64_t begin, int64_t end) {
  using L = Vector<float>;
  const Floats scale = splat<L>(*cast.scale);
  Floats amax{};
  if (cast.quantizes()) {
    for_each_vector<L>(begin, end, [&](int64_t i, int count) TS_INLINE_LAMBDA {
      const Floats x = L::load_values(cast.values, i, Dtype::value, count);
      amax = raise_amax<L>(amax, x);
      L::store_bytes(cast.codes + i, count, to_fp8<L, F>(x, scale));
    });
  } else {
    for_each_vector<L>(begin, end, [&](int64_t i, int count) TS_INLINE_LAMBDA {
      const Floats x = from_fp8<L, F>(L::load_bytes(cast.codes + i, count), scale);
      L::store(cast.values, i, Dtype::bytes, count, encode<L>(x, Dtype::value));
    });
  }
  return amax_of_lanes(amax);
}

float fp8_cast(const Fp8Cast& cast, int64_t begin, int64_t end) {
  return visit_fp8(cast.dtype, cast.format, [&](auto dtype, auto format) {
    return fp8_cast_range<decltype(dtype), decltype(format)>(cast, begin, end);
  });
}

float roll_history(float* history, int64_t length) {
  using L = Vector<float>;
  Floats amax{};
  for_each_vector<L>(1, length, [&](int64_t i, int count) TS_INLINE_LAMBDA {
    const Words rows = L::load(history, i, 4, count);
    amax = raise_amax<L>(amax, bit_cast<Floats>(rows));
    L::store(history, i - 1, 4, count, rows);
  });
  return amax_of_lanes(amax);
}

constexpr Fp8Kernels kFp8Kernels = {fp8_cast, roll_history};

}  // namespace
}  // namespace twinstep
