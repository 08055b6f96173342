// The CPU back end: picks an instruction set, and shares the tiles out among threads.
#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "../step/average_job.h"
#include "../step/decide.h"
#include "../step/packed_element.h"
#include "float_mode.h"
#include "fp8.h"
#include "kernels.h"
#include "pool.h"
#include "prefetch.h"
#include "sparse.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace twinstep {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

const std::vector<InstructionSet> supported = [] {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned a, b, c, d;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", &avx512_kernels});
  }
  if (avx2) sets.push_back({"avx2", &avx2_kernels});
#endif
  sets.push_back({"portable", &portable_kernels});
  return sets;
}();

std::atomic<const InstructionSet*> chosen{&supported.front()};

// Asks for the start of the next tensor's array. A small tensor would be over before the kernel's
// own prefetches arrive.
TS_INLINE void prefetch_start(const void* array, int64_t bytes) {
  prefetch(array, 0, std::min<int64_t>(bytes, 1024));
}

// Calls body(entry index, begin, end) over all elements, in ranges that start on tile edges.
template <class Body>
void for_each_range(const Job& job, ts_context context, Body body) {
  constexpr int64_t kTasksPerThread = 8, kMostTiles = 128;
  const ts_context useful = useful_threads(job.element_count, context);
  const int64_t grain =
      std::clamp<int64_t>(job.tile_count / (useful.threads * kTasksPerThread), 1, kMostTiles);
  parallel_for(useful, (job.tile_count + grain - 1) / grain, [&](int64_t task) {
    const int64_t first = task * grain, last = first + grain;
    for (int64_t i = job.entry_of(first); i < job.entry_count; ++i) {
      const Entry& entry = job.entries[i];
      if (entry.first_tile >= last) break;
      body(i, std::max<int64_t>(first - entry.first_tile, 0) * kTile,
           std::min((last - entry.first_tile) * kTile, entry.numel));
    }
  });
}

// Combines value(0) .. value(count - 1) in the order that math/norm.h lays down.
template <class Norm, class Value>
double combine_list(Norm norm, int64_t count, Value value) {
  double columns[kListColumns];
  int used = static_cast<int>(std::min<int64_t>(count, kListColumns));
  for (int i = 0; i < used; ++i) columns[i] = value(i);
  for (int64_t i = used; i < count; ++i) {
    columns[i % kListColumns] = norm.combine(columns[i % kListColumns], value(i));
  }
  for (int half = kListColumns / 2; used > 1; half /= 2) {
    for (int i = half; i < used; ++i)
      columns[i - half] = norm.combine(columns[i - half], columns[i]);
    used = std::min(used, half);
  }
  return used ? columns[0] : 0;
}

template <class Norm>
void gather_sums(const Job& job, Norm norm) {
  std::fill_n(job.sums, job.cells, 0.0);
  for (int64_t i = 0; i < job.entry_count; ++i) {
    const Entry& entry = job.entries[i];
    const double sum = combine_list(norm, tiles_in(entry.numel), [&](int64_t tile) {
      return job.tile_sums[entry.first_tile + tile];
    });
    job.entry_sums[i] = sum;
    job.sums[job.scopes + entry.slot] = share_of_slot(entry, sum);
  }
  for (int64_t scope = 0; scope < job.scopes; ++scope) {
    job.sums[scope] = combine_list(norm, job.entry_count, [&](int64_t i) {
      return share_of_scope(job.entries[i], job.entry_sums[i], scope);
    });
  }
}

void measure(const Job& job, const Kernels& kernels, ts_context context) {
  if (!job.looks()) return void(std::fill_n(job.sums, job.cells, 0.0));
  const double inverse = inverse_scale(job.scale);
  const bool in_place = job.action == Action::kUnscale;
  for_each_range(job, context, [&](int64_t i, int64_t begin, int64_t end) {
    const Entry& entry = job.entries[i];
    if (end == entry.numel && i + 1 < job.entry_count) {
      const Entry& next = job.entries[i + 1];
      prefetch_start(next.grad, next.numel * size_of(next.format.grad));
    }
    for (; begin < end; begin += kTile) {
      const int64_t tile_end = std::min(begin + kTile, end);
      if (in_place) kernels.scale(entry, begin, tile_end, inverse);
      job.tile_sums[entry.first_tile + begin / kTile] =
          kernels.measure(entry, begin, tile_end, in_place ? 1 : inverse, job.norm_type);
    }
  });
  with_norm(job.norm_type, [&](auto norm) { gather_sums(job, norm); });
}

void apply(const Job& job, const Kernels& kernels, ts_context context) {
  for_each_range(job, context, [&](int64_t i, int64_t begin, int64_t end) {
    const Decision& decision = job.decisions[i];
    if (!decision.active) return;
    if (job.updates() && job.entries[i].kept != nullptr) {
      update_sparse(kernels, job.rule, job.entries[i], begin, end, decision);
    } else if (job.updates()) {
      if (end == job.entries[i].numel && i + 1 < job.entry_count) {
        // A tiny tensor is done before the next one's memory can arrive.
        const Entry& next = job.entries[std::min(i + (end < 128 ? 4 : 1), job.entry_count - 1)];
        prefetch_start(next.weight, next.numel * size_of(next.format.weight));
        for (const void* array : next.arrays) {
          if (array != nullptr) prefetch_start(array, next.numel * size_of(next.format.moments));
        }
      }
      kernels.update(job.rule, job.entries[i], begin, end, decision);
    } else {
      kernels.scale(job.entries[i], begin, end, decision.factor);
    }
  });
}

class CpuBackend final : public Backend {
  void run(Place place, const Job& job) const override {
    const DefaultFloatMode mode;
    const Kernels& kernels = *chosen.load()->kernels;
    if (job.runs(TS_MEASURE)) measure(job, kernels, place.context);
    if (job.runs(TS_DECIDE)) {
      with_norm(job.norm_type, [&](auto norm) {
        for (int64_t cell = 0; cell < job.cells; ++cell) store_norm(job, norm, cell);
      });
    }
    const bool skip = reach_verdict(job);
    if (job.runs(TS_APPLY)) {
      for (int64_t i = 0; i < job.entry_count; ++i) {
        const Entry& ahead = job.entries[std::min(i + 8, job.entry_count - 1)];
        for (void* count : {ahead.step, ahead.powers[0], ahead.powers[1]}) {
          if (count != nullptr) __builtin_prefetch(count, 1);
        }
        decide_entry(job, job.rows[job.entries[i].row], i, skip);
      }
      if (!skip || job.clips_always) apply(job, kernels, place.context);
    }
  }

  void update_scale(Place, const ScaleUpdate& update) const override {
    const DefaultFloatMode mode;
    update_loss_scale(*update.state, *update.scale, update.notice);
  }

  void write(Place, const Write& w) const override {
    for (int64_t row = 0; row < w.rows; ++row) {
      memmove(w.target + row * w.pitch, w.values + row * w.width, w.width * 8);
    }
  }

  void repack(Place place, const Repack& job) const override {
    const DefaultFloatMode mode;
    const ts_context threads = useful_threads(job.numel, place.context);
    twinstep::for_each_range(job.numel, 32 * kTile, threads, [&](int64_t begin, int64_t end) {
      Rules::visit_loops(job.rule, [&](auto rule) {
        for (int64_t i = begin; i < end; i += kPackedBlock) {
          repack_from<decltype(rule), InThread<kPackedBlock>>(job, i);
        }
      });
    });
  }

  void average(Place place, const Average& average) const override {
    const DefaultFloatMode mode;
    count_update(average, [&](int64_t place) { return average.decays[place]; });
    const Job& job = average.job;
    const double rate = average.state->rate;
    const Kernels& kernels = *chosen.load()->kernels;
    if (rate == 0) return;
    for_each_range(job, place.context, [&](int64_t i, int64_t begin, int64_t end) {
      if (end == job.entries[i].numel && i + 1 < job.entry_count) {
        const Entry& next = job.entries[i + 1];
        prefetch_start(next.weight, next.numel * size_of(next.format.weight));
        prefetch_start(next.arrays[0], next.numel * size_of(next.format.moments));
      }
      kernels.average(job.entries[i], begin, end, rate);
    });
  }

  void narrow(Place place, const Narrowing& job) const override {
    const DefaultFloatMode mode;
    const ts_context threads = useful_threads(job.numel, place.context);
    twinstep::for_each_range(job.numel, 32 * kTile, threads, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) job.round(i);
    });
  }

  void merge(Place place, const Merge& merge) const override {
    const DefaultFloatMode mode;
    run_merge(place.context, merge);
  }

  void mix(Place place, const Mix& job) const override {
    const DefaultFloatMode mode;
    const Kernels& kernels = *chosen.load()->kernels;
    const int64_t rows = job.batch * job.rows, strips = (job.columns + kStrip - 1) / kStrip;
    const ts_context threads = useful_threads(rows * job.columns, place.context);
    const int64_t grain = 8 * kTile / job.columns + 1;
    twinstep::for_each_range(rows, grain, threads, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) kernels.mix_row(job, row);
    });
    if (job.by_columns.codes == nullptr) return;
    parallel_for(threads, job.batch * strips, [&](int64_t strip) {
      kernels.round_columns(job, strip / strips, strip % strips * kStrip);
    });
  }

  const PinnedMemory* pinned_memory() const override { return nullptr; }

  void fp8_cast(Place place, const Fp8Cast& cast) const override {
    run_fp8_cast(chosen.load()->kernels->fp8, place.context, cast);
  }

  void fp8_collect(Place, const Fp8Collect& collect) const override { run_fp8_collect(collect); }

  void fp8_update(Place place, const Fp8Update& update) const override {
    run_fp8_update(chosen.load()->kernels->fp8, place.context, update);
  }
};

}  // namespace

const Backend& cpu_backend() {
  static const CpuBackend backend;
  return backend;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported) names.push_back(set.name);
  return names;
}

std::string instruction_set() { return chosen.load()->name; }

void set_instruction_set(const std::string& name) {
  std::string names;
  for (const InstructionSet& set : supported) {
    if (name == set.name) return chosen.store(&set);
    names += std::string(names.empty() ? "" : ", ") + set.name;
  }
  throw std::invalid_argument("instruction set '" + name + "' is not one of this CPU's: " + names);
}

}  // namespace twinstep
