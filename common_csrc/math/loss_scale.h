// Dynamic loss scaling with hysteresis.
#pragma once

#include "casts.h"

namespace twinstep {

TS_INLINE double inverse_scale(Cell scale) { return static_cast<float>(1 / scale.value_or(1)); }

// Each overflow spends one credit, and the scale backs off when none is left. Growth that would
// leave float32 does not happen. An iteration that measured no gradient changes nothing.
TS_INLINE void update_loss_scale(ts_scaler_state& s, float& scale, volatile int64_t* notice) {
  const double verdict = s.verdict;
  s.verdict = -1;
  if (verdict < 0) return;

  double next = scale;
  if (verdict > 0) {
    s.clean_steps = 0;
    s.credits_spent = at_most(s.credits_spent + 1, s.hysteresis);
    if (s.credits_spent == s.hysteresis) {
      next *= s.backoff_factor;
      if (s.refill == TS_REFILL_BACKOFF) s.credits_spent = 0;
    }
  } else {
    if (s.refill != TS_REFILL_GROWTH) s.credits_spent = 0;
    if (++s.clean_steps >= s.growth_interval) {
      const double grown = at_most(next * s.growth_factor, s.max_scale);
      if (grown <= largest_finite(TS_FLOAT32)) next = grown;
      s.clean_steps = s.credits_spent = 0;
    }
  }
  const bool above_floor = next > s.min_scale;
  const double ceiling = at_most(s.max_scale, largest_finite(TS_FLOAT32));
  scale = static_cast<float>(above_floor ? at_most(next, ceiling) : s.min_scale);
  if (verdict > 0 && !above_floor && notice != nullptr) *notice = 1;
}

}  // namespace twinstep
