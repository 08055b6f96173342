// Steps a single element of any format, with all guards. That serves tensors that mix float64 with
// another dtype, and on a GPU the last few elements of a tensor.
#pragma once

#include "job.h"

namespace twinstep {

TS_INLINE bool mixes_float64(Format f) {
  return (f.weight == TS_FLOAT64) != (f.grad == TS_FLOAT64);
}

template <class Rule, class L>
TS_INLINE typename L::Real gradient_at(const Entry& e, const Decision& d, int64_t i) {
  const auto bits = load_bits<typename L::Bits>(e.grad, i, size_of(e.format.grad));
  return Stepper<Rule, L>(d).gradient(decode<L>(bits, e.format.grad));
}

template <class Rule, class L>
TS_INLINE void step_with_gradient(const Entry& e, const Decision& d, int64_t i,
                                  typename L::Real g) {
  using Bits = typename L::Bits;
  const Format f = e.format;
  const int weight = size_of(f.weight), moment = size_of(f.moments),
            master = master_bytes(f.master);
  Stored<Bits> s{
      load_bits<Bits>(e.weight, i, weight), master ? load_bits<Bits>(e.master, i, master) : 0, {}};
  for_each_array<Rule>(f.arrays, [&](int a) TS_INLINE_LAMBDA {
    s.state[a] = load_bits<Bits>(e.moment(a, moment), i, moment);
  });
  Stepper<Rule, L>(d).step(s, g, f, e.origin + static_cast<uint32_t>(i));
  store_bits(e.weight, i, weight, s.weight);
  if (master) store_bits(e.master, i, master, s.master);
  for_each_array<Rule>(f.arrays, [&](int a) TS_INLINE_LAMBDA {
    store_bits(e.moment(a, moment), i, moment, s.state[a]);
  });
}

// Neither the weight nor the gradient may be float64.
template <class Rule>
TS_INLINE void step_float_element(const Entry& e, const Decision& d, int64_t i) {
  step_with_gradient<Rule, Scalar<float>>(e, d, i, gradient_at<Rule, Scalar<float>>(e, d, i));
}

// A finite float64 gradient must not become infinite on its way to float32.
TS_INLINE float narrowed_gradient(double g) {
  return static_cast<float>(is_finite(g) ? clamp_magnitude(g, largest_finite(TS_FLOAT32)) : g);
}

// The gradient is unscaled and clipped in its own precision, and the rule runs in the weight's.
template <class Rule>
TS_INLINE void step_element(const Entry& e, const Decision& d, int64_t i) {
  const double g = e.format.grad == TS_FLOAT64 ? gradient_at<Rule, Scalar<double>>(e, d, i)
                                               : gradient_at<Rule, Scalar<float>>(e, d, i);
  if (e.format.weight == TS_FLOAT64) return step_with_gradient<Rule, Scalar<double>>(e, d, i, g);
  step_with_gradient<Rule, Scalar<float>>(e, d, i, narrowed_gradient(g));
}

}  // namespace twinstep
