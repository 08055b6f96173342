// Adam and AdamW. Every operation is one correctly rounded IEEE operation, in the order written.
#pragma once

#include "../twinstep.h"
#include "lanes.h"

namespace twinstep {

// What the formula needs for one tensor in one step. They are worked out in double, and rounded
// once to the type that the tensor computes in.
template <class T>
struct AdamTerms {
  T rate1, rate2;  // 1 - beta
  T step_size;     // lr / (1 - beta1^step)
  T unbias2;       // 1 / sqrt(1 - beta2^step)
  T eps;
  T decay;  // lr * weight decay
  T l2;
};

// By squaring, since libraries disagree on the last bit of pow.
TS_INLINE double integer_power(double base, int64_t exponent) {
  double power = 1;
  for (; exponent > 0; exponent >>= 1, base *= base) {
    if (exponent & 1) power *= base;
  }
  return power;
}

TS_INLINE AdamTerms<double> adam_terms(const ts_settings& s, double lr, int64_t step) {
  return {1 - s.beta1,
          1 - s.beta2,
          lr / (1 - integer_power(s.beta1, step)),
          1 / sqrt(1 - integer_power(s.beta2, step)),
          s.eps,
          lr * s.decay,
          s.l2};
}

template <class L>
TS_INLINE AdamTerms<typename L::Real> round_terms(const AdamTerms<double>& t) {
  return {splat<L>(t.rate1), splat<L>(t.rate2), splat<L>(t.step_size), splat<L>(t.unbias2),
          splat<L>(t.eps),   splat<L>(t.decay), splat<L>(t.l2)};
}

// The largest gradient that Adam takes at face value: its square is still finite.
template <class L>
constexpr double kLargestGradient = kIsDouble<L> ? 0x1p511 : 0x1p63;

template <class T>
struct Moments {
  T m, v, v_max;
};

// The formula is these three functions in turn.
//
// Guards keep finite values finite: the gradient, v and the weight saturate, and x/0 updates by 0.

// `g` is unscaled and clipped. If it is not finite, the moments become NaN, so that a step without
// an overflow check cannot hide it.
// m - rate*m has no rounded beta in it: float32(0.999) would put v off by 1.3e-5.
template <class L, class T = typename L::Real>
TS_INLINE Moments<T> next_moments(Moments<T> old, T g, T weight, bool has_l2,
                                  const AdamTerms<T>& t) {
  const T largest = splat<L>(kLargestGradient<L>), nan_unless_finite = g - g;
  if (has_l2) g = g + t.l2 * weight;
  if constexpr (kGuarded<L>) {
    g = L::at_least(L::at_most(g, largest), -largest) + nan_unless_finite;
    old.v = L::at_most(old.v, largest * largest);
  }
  const T m = (old.m - t.rate1 * old.m) + t.rate1 * g;
  const T v = (old.v - t.rate2 * old.v) + t.rate2 * (g * g);
  return {m, v, L::at_least(v, old.v_max)};
}

template <class L, class T = typename L::Real>
TS_INLINE T adam_update(T m, T v, const AdamTerms<T>& t) {
  const T denominator = L::root(v) * t.unbias2 + t.eps;
  const T update = t.step_size * m / denominator;
  return !kGuarded<L> ? update : denominator == T{} ? T{} : update;
}

// Decay and update leave the weight in one rounding, or a small decay would round away.
// A weight that is not finite (a mask of -inf, say) stays as it is.
template <class L, class T = typename L::Real>
TS_INLINE T next_weight(T weight, T update, T largest, const AdamTerms<T>& t) {
  const T next = weight - (t.decay * weight + update);
  if (!kGuarded<L>) return next;
  return weight - weight == T{} ? L::at_least(L::at_most(next, largest), -largest) : weight;
}

}  // namespace twinstep
