// Adam on a single element of any format: for the ends of tensors on a GPU, and for tensors that
// mix float64 with another dtype.
#pragma once

#include "job.h"

namespace twinstep {

TS_INLINE bool mixes_float64(Format f) {
  return (f.weight == TS_FLOAT64) != (f.grad == TS_FLOAT64);
}

template <class L>
TS_INLINE double gradient_at(const Entry& e, const Decision& d, int64_t i) {
  const auto bits = load_bits<typename L::Bits>(e.grad, i, size_of(e.format.grad));
  return Stepper<L>(d).gradient(decode<L>(bits, e.format.grad));
}

template <class L>
TS_INLINE void step_with_gradient(const Entry& e, const Decision& d, int64_t i, double g) {
  using Bits = typename L::Bits;
  const Format f = e.format;
  const int weight = size_of(f.weight), moment = size_of(f.moments),
            master = master_bytes(f.master);
  Stored<Bits> s{load_bits<Bits>(e.weight, i, weight),
                 master ? load_bits<Bits>(e.master, i, master) : 0,
                 load_bits<Bits>(e.moment(0, moment), i, moment),
                 load_bits<Bits>(e.moment(1, moment), i, moment),
                 f.amsgrad ? load_bits<Bits>(e.moment(2, moment), i, moment) : 0};
  // A finite float64 gradient must not become infinite on its way to float32.
  if (is_finite(g)) g = clamp_magnitude(g, largest_finite(kIsDouble<L> ? TS_FLOAT64 : TS_FLOAT32));
  Stepper<L>(d).step(s, static_cast<typename L::Real>(g), f, e.origin + static_cast<uint32_t>(i));
  store_bits(e.weight, i, weight, s.weight);
  if (master) store_bits(e.master, i, master, s.master);
  store_bits(e.moment(0, moment), i, moment, s.m);
  store_bits(e.moment(1, moment), i, moment, s.v);
  if (f.amsgrad) store_bits(e.moment(2, moment), i, moment, s.v_max);
}

// The gradient is unscaled and clipped in its own precision, and Adam runs in the weight's.
TS_INLINE void step_element(const Entry& e, const Decision& d, int64_t i) {
  const double g = e.format.grad == TS_FLOAT64 ? gradient_at<Scalar<double>>(e, d, i)
                                               : gradient_at<Scalar<float>>(e, d, i);
  if (e.format.weight == TS_FLOAT64) {
    step_with_gradient<Scalar<double>>(e, d, i, g);
  } else {
    step_with_gradient<Scalar<float>>(e, d, i, g);
  }
}

}  // namespace twinstep
