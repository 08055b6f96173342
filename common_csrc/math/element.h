// One element's way through a step: stored bits in, stored bits out. A back end only moves bits.
#pragma once

#include <type_traits>

#include "adam.h"
#include "casts.h"
#include "random.h"

namespace twinstep {

// How one tensor and its state are stored.
struct Format {
  uint8_t weight, grad, moments;  // ts_dtype
  uint8_t master : 7;             // ts_master
  uint8_t amsgrad : 1;
};

// A Format that the compiler knows.
template <int Weight, int Master, int Moments, int Grad = Weight>
struct KnownFormat {
  static constexpr int weight = Weight, grad = Grad, moments = Moments, master = Master;
  static constexpr bool amsgrad = false;

  static TS_INLINE bool matches(Format f) {
    return f.weight == weight && f.grad == grad && f.moments == moments && f.master == master &&
           !f.amsgrad;
  }
};

// Some formats that get loops of their own, without branches.
template <class... Known>
struct FormatSet {
  static TS_INLINE bool contains(Format format) { return (Known::matches(format) || ...); }

  // Calls `visitor` with the KnownFormat that matches, and returns whether one did.
  template <class Visitor>
  static TS_INLINE bool visit(Format format, Visitor visitor) {
    return ((Known::matches(format) && (visitor(Known{}), true)) || ...);
  }
};

using PlainFloat32 = KnownFormat<TS_FLOAT32, TS_NO_MASTER, TS_FLOAT32>;
using CommonFormats = FormatSet<PlainFloat32, KnownFormat<TS_BFLOAT16, TS_FULL_MASTER, TS_FLOAT32>,
                                KnownFormat<TS_FLOAT16, TS_FULL_MASTER, TS_FLOAT32>,
                                KnownFormat<TS_BFLOAT16, TS_REMAINDER, TS_FLOAT32>,
                                KnownFormat<TS_BFLOAT16, TS_REMAINDER, TS_BFLOAT16>,
                                KnownFormat<TS_BFLOAT16, TS_STOCHASTIC, TS_BFLOAT16>>;

template <int Dtype>
struct KnownDtype {
  static constexpr int value = Dtype, bytes = size_of(Dtype);
  template <template <class> class Lanes>
  using Choose = std::conditional_t<Dtype == TS_FLOAT64, Lanes<double>, Lanes<float>>;
};

template <class Visitor>
TS_INLINE auto visit_dtype(int dtype, Visitor visit) {
  if (dtype == TS_FLOAT32) return visit(KnownDtype<TS_FLOAT32>{});
  if (dtype == TS_BFLOAT16) return visit(KnownDtype<TS_BFLOAT16>{});
  if (dtype == TS_FLOAT16) return visit(KnownDtype<TS_FLOAT16>{});
  return visit(KnownDtype<TS_FLOAT64>{});
}

// 0 if there is no master array.
TS_INLINE constexpr int master_bytes(int master) {
  return master == TS_FULL_MASTER ? 4 : master == TS_REMAINDER ? 2 : 0;
}

// What was decided for one tensor between the two passes.
struct Decision {
  AdamTerms<double> terms;
  double inverse_scale;
  double factor;  // the clip factor, negated to maximize
  uint64_t random_key;
  int64_t active;  // 0 if the second pass leaves the tensor alone
};

template <class Real>
TS_INLINE Real unscaled(Real grad, Real inverse_scale) {
  return grad * inverse_scale;
}

template <class L>
TS_INLINE typename L::Bits scaled_bits(typename L::Bits grad, int dtype, typename L::Real factor) {
  return encode<L>(decode<L>(grad, dtype) * factor, dtype);
}

template <class Bits>
struct Stored {
  Bits weight, master, m, v, v_max;
};

TS_INLINE bool has_l2(const Decision& d) { return bit_cast<uint64_t>(d.terms.l2) << 1 != 0; }

// No guard acts on an element whose risk (see Stepper::step) is below this. Why that is enough:
// - A gradient or an old v that would saturate leaves v above 2^72, since 1 - beta2 >= 2^-53.
// - A NaN anywhere, a zero denominator or an infinite weight leaves the next weight not finite.
// - A remainder that is not its weight's own makes the joined weight NaN or huge.
TS_INLINE constexpr float harmless_risk(int weight_dtype) {
  return weight_dtype == TS_FLOAT16 ? 0x1p31f : 0x1p63f;
}

// A Decision, rounded for lanes of type L.
template <class L>
struct Stepper {
  using Real = typename L::Real;
  using Bits = typename L::Bits;

  AdamTerms<Real> terms;
  Real inverse_scale, factor;
  uint64_t key;
  bool has_l2;

  TS_INLINE explicit Stepper(const Decision& d)
      : terms(round_terms<L>(d.terms)),
        inverse_scale(splat<L>(d.inverse_scale)),
        factor(splat<L>(d.factor)),
        key(d.random_key),
        has_l2(twinstep::has_l2(d)) {}

  TS_INLINE Real gradient(Real scaled) const { return unscaled(scaled, inverse_scale) * factor; }

  // `index` is the low 32 bits of the element's index. Returns the risk: the new v plus the square
  // of the new weight, and with a remainder that of the old weight too.
  template <class F>
  TS_INLINE Real step(Stored<Bits>& s, Real g, F format, Bits index) const {
    const Real weight = read_weight(s, format);
    const Moments<Real> old{decode<L>(s.m, format.moments), decode<L>(s.v, format.moments),
                            decode<L>(s.v_max, format.moments)};
    const Moments<Real> moments = next_moments<L>(old, g, weight, has_l2, terms);
    const Real update =
        adam_update<L>(moments.m, format.amsgrad ? moments.v_max : moments.v, terms);
    const Real next =
        next_weight<L>(weight, update, splat<L>(largest_finite(format.weight)), terms);
    write_moments(s, moments, format, index);
    write_weight(s, next, format, index);
    const Real risk = moments.v + next * next;
    return format.master == TS_REMAINDER ? risk + weight * weight : risk;
  }

 private:
  template <class F>
  TS_INLINE Real read_weight(const Stored<Bits>& s, F format) const {
    const Real visible = decode<L>(s.weight, format.weight);
    if constexpr (!kIsDouble<L>) {
      if (format.master == TS_REMAINDER) return join_remainder<L>(s.weight, s.master);
      if (format.master == TS_FULL_MASTER) {
        // A weight that is not its rounded master was written by someone else, and wins.
        const Real master = bit_cast<Real>(s.master);
        return encode<L>(master, format.weight) == s.weight ? master : visible;
      }
    }
    return visible;
  }

  template <class F>
  TS_INLINE void write_moments(Stored<Bits>& s, Moments<Real> next, [[maybe_unused]] F format,
                               [[maybe_unused]] Bits index) const {
    s.m = bit_cast<Bits>(next.m);
    s.v = bit_cast<Bits>(next.v);
    s.v_max = bit_cast<Bits>(next.v_max);
    if constexpr (!kIsDouble<L>) {
      if (format.moments == TS_BFLOAT16) {
        const Bits random = random_bits(index, static_cast<uint32_t>(key));
        s.m = to_bfloat16<L>(next.m, random & 0xffffu);
        // v_max shares v's bits, so that rounding keeps v <= v_max.
        s.v = to_bfloat16<L>(next.v, random >> 16);
        s.v_max = to_bfloat16<L>(next.v_max, random >> 16);
      }
    }
  }

  template <class F>
  TS_INLINE void write_weight(Stored<Bits>& s, Real next, F format,
                              [[maybe_unused]] Bits index) const {
    if constexpr (!kIsDouble<L>) {
      if (format.master == TS_REMAINDER) return split_remainder<L>(next, s.weight, s.master);
      if (format.master == TS_STOCHASTIC) {
        s.weight = to_bfloat16<L>(next, random_bits(index, static_cast<uint32_t>(key >> 32)) >> 16);
        return;
      }
    }
    s.weight = encode<L>(next, format.weight);
    s.master = bit_cast<Bits>(next);
  }
};

}  // namespace twinstep
