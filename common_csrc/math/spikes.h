// Two guards against a gradient that is finite but far too large.
//
// The adaptive clip has AdaGC's idea and defaults, and departs from that paper in three ways:
//
// - Its warm-up takes the smallest norm so far. One tiny norm would pin that, and in LoRA one
//   factor's gradient starts near 0. Ours is a fading peak throughout.
// - It then keeps a running mean. That grows by at most 0.04% a step, and lies below half of all
//   clean gradients. Ours rises to a larger norm at once.
// - Its global clip ends with the warm-up. Ours stays, and bounds how far the running norm can
//   rise.
#pragma once

#include "../twinstep.h"
#include "norm.h"

namespace twinstep {

// The adaptive clip: returns a tensor's factor, and advances its running norm.
//
// The running norm rises to the clipped norm at once, and falls as a running mean does. So it
// follows a lasting rise by `ratio` in each step, and a few bad steps hardly move it. The global
// factor always holds too, or nothing would bound that rise. A norm of 0 says nothing of the usual
// size, so such a step is left out, of the warm-up's count too.
TS_INLINE double adaptive_factor(ts_clip_state& t, double norm, double global_factor) {
  const bool warms_up = t.norms_seen < t.warmup_steps || t.running_norm == 0;
  const double own_factor = warms_up ? 1 : clip_factor(norm, t.ratio * t.running_norm, 0);
  const double factor = at_most(own_factor, global_factor);
  if (const double clipped = norm * factor; clipped > 0) {
    t.running_norm = at_least(t.beta * t.running_norm + (1 - t.beta) * clipped, clipped);
    t.norms_seen += 1;
  }
  return factor;
}

// The norms of the latest steps, in a ring of `size` doubles behind the counters.
struct RecentNorms {
  ts_counters& counters;
  uint32_t size;

  // The norm above which a step is a spike. There is none until half of the window is filled.
  // The deviation counts as at least 1% of the mean, or steady norms would make a spike of nothing.
  TS_INLINE double threshold() const {
    const uint64_t recorded = counters.norms_recorded;
    const uint32_t count = at_most<uint64_t>(recorded, size);
    if (count < 2 || 2 * uint64_t{count} < size) return bit_cast<double>(uint64_t{0x7ff0} << 48);
    const uint32_t oldest = recorded > size ? recorded % size : 0;
    const auto sum_of = [&](auto term) {
      double sum = 0;
      for (uint32_t i = oldest; i < count; ++i) sum += term(ring()[i]);
      for (uint32_t i = 0; i < oldest; ++i) sum += term(ring()[i]);
      return sum;
    };
    const double mean = sum_of([](double x) { return x; }) / count;
    const double squares = sum_of([&](double x) { return (x - mean) * (x - mean); });
    return mean + counters.sigmas * at_least(sqrt(squares / (count - 1)), mean / 100);
  }

  // Returns whether the norm is a spike. A spike is recorded too, so that a lasting rise soon lifts
  // the threshold above itself. But it counts as at most twice the threshold, so that one huge
  // spike does not hide the next ones. A norm of 0 says nothing of the usual size, and is left out.
  TS_INLINE bool record(double norm) const {
    if (norm == 0) return false;
    const double limit = threshold();
    ring()[static_cast<uint64_t>(counters.norms_recorded++) % size] = at_most(norm, 2 * limit);
    return norm > limit;
  }

 private:
  TS_INLINE double* ring() const { return reinterpret_cast<double*>(&counters + 1); }
};

}  // namespace twinstep
