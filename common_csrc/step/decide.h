// What happens between the two passes. Each function handles one cell or entry, so a back end may
// spread the calls over threads, as long as it finishes one function before it starts the next.
#pragma once

#include "../math/loss_scale.h"
#include "../math/spikes.h"
#include "job.h"

namespace twinstep {

// What an entry adds to a cell where it does not count: nothing, unless it has overflowed.
TS_INLINE double only_overflow(double sum) { return is_finite(sum) ? 0 : sum; }

TS_INLINE double share_of_slot(const Entry& entry, double entry_sum) {
  return entry.counted != TS_NOWHERE ? entry_sum : only_overflow(entry_sum);
}

TS_INLINE bool is_present(const Job& job, int64_t cell) {
  return job.present == nullptr || job.present[cell] > 0;
}

// An entry counts towards scope 0, which is all gradients, and towards the scope of its clip.
TS_INLINE double share_of_scope(const Entry& entry, double entry_sum, int64_t scope) {
  if (scope != 0 && entry.scope != scope) return 0;
  return entry.counted == TS_EVERYWHERE ? entry_sum : only_overflow(entry_sum);
}

TS_INLINE double norm_at(const Job& job, int64_t cell) {
  return job.double_norms ? static_cast<const double*>(job.norms)[cell]
                          : static_cast<const float*>(job.norms)[cell];
}

// An overflow that someone else found makes the total NaN, so that the total alone decides.
template <class Norm>
TS_INLINE void store_norm(const Job& job, Norm kind, int64_t cell) {
  double norm = kind.finish(job.sums[cell]);
  if (cell == 0 && is_finite(norm) && !(job.found_inf.value_or(0) <= 0)) {
    norm = bit_cast<double>(uint64_t{0x7ff8} << 48);
  }
  if (job.double_norms) {
    static_cast<double*>(job.norms)[cell] = norm;
  } else {
    static_cast<float*>(job.norms)[cell] = static_cast<float>(norm);
  }
}

// Returns whether to skip, and records that. One thread calls it, once.
TS_INLINE bool reach_verdict(const Job& job) {
  const bool decides = job.runs(TS_DECIDE);
  const bool overflow = decides && !is_finite(norm_at(job, 0));
  const bool saw_gradients = (job.entry_count > 0 || !job.runs(TS_MEASURE)) && is_present(job, 0);
  if (job.verdict != nullptr && decides && (overflow || saw_gradients)) {
    *job.verdict = at_least(*job.verdict, overflow ? 1.0 : 0.0);
  }
  if (job.counters == nullptr || !job.runs(TS_APPLY)) return overflow;

  ts_counters& c = *job.counters;
  const bool spike =
      decides && !overflow && job.window != 0 && RecentNorms{c, job.window}.record(norm_at(job, 0));
  c.outcome = overflow ? TS_OVERFLOW : spike ? TS_SPIKE : TS_STEPPED;
  c.skipped += overflow || spike;
  c.overflows_in_a_row = overflow ? c.overflows_in_a_row + 1 : 0;
  if (spike) ++c.spikes;
  if (c.overflows_in_a_row >= TS_SKIP_STREAK && job.notice != nullptr) {
    *static_cast<volatile int64_t*>(job.notice) = 1;
  }
  return overflow || spike;
}

TS_INLINE double factor_for(const Job& job, int64_t cell, const ts_settings& s) {
  return clip_factor(norm_at(job, cell), s.clip_limit, s.clip_eps);
}

// The factor by which a step clips an entry.
TS_INLINE double factor_in_step(const Job& job, const Entry& entry, const ts_settings& s) {
  if (entry.clip == TS_AS_PREPARED) return entry.tally->factor;
  if (entry.scope == 0) return 1;
  const int64_t own = job.scopes + entry.slot;
  const double factor = factor_for(job, entry.clip == TS_BY_OWN_NORM ? own : entry.scope, s);
  if (entry.clip != TS_ADAPTIVE) return factor;
  return adaptive_factor(*entry.tally, norm_at(job, own), factor);
}

TS_INLINE void decide_entry(const Job& job, const Row& row, int64_t index, bool skip) {
  const Entry& entry = job.entries[index];
  Decision& decision = job.decisions[index];
  if (job.action == Action::kClip) {
    decision.factor = factor_for(job, entry.scope, row.settings);
    decision.active = !skip && decision.factor != 1;
    return;
  }
  // A replayed graph brings the settings and stamp of its capture, and loses to anything newer.
  Header& header = *entry.header;
  if (job.stamp >= header.stamp) {
    header.stamp = job.stamp;
    header.settings = row.settings;
  }
  decision.active = !skip && is_present(job, job.scopes + entry.slot);
  if (!decision.active) return;
  const ts_settings& s = header.settings;
  const int64_t step = ++header.step;
  const double factor = factor_in_step(job, entry, s);
  decision.inverse_scale =
      entry.clip == TS_AS_PREPARED ? entry.tally->inverse_scale : inverse_scale(job.scale);
  if (job.rule == TS_PREPARE) {
    entry.tally->factor = factor;
    entry.tally->inverse_scale = decision.inverse_scale;
    decision.factor = decision.inverse_scale * factor;
    decision.active = entry.written && decision.factor != 1;
    return;
  }
  const double lr = s.lr * row.rate_cell().value_or(1);
  Rules::visit(job.rule, [&](auto rule) { rule.terms(decision.terms, s.own, lr, step); });
  decision.decay = lr * s.decay;
  decision.l2 = s.l2;
  decision.l1 = entry.l1;
  decision.factor = s.sign * factor;
  decision.random_key = random_key(job.seed, step, entry.slot);
}

}  // namespace twinstep
