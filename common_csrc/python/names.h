// The names by which Python chooses a rule, and fills the rows of the settings and the plan.
#pragma once

#include <pybind11/pybind11.h>
#include <stddef.h>

#include "../math/rules/all.h"
#include "../twinstep_average.h"

namespace twinstep {

namespace py = pybind11;

template <size_t N>
py::tuple tuple_of(const char* const (&names)[N]) {
  py::tuple tuple(N);
  for (size_t i = 0; i < N; ++i) tuple[i] = names[i];
  return tuple;
}

inline py::dict describe_rules() {
  py::dict rules;
  for (int code = 0; code < Rules::kCount; ++code) {
    Rules::visit(code, [&](auto rule) {
      using Rule = decltype(rule);
      rules[Rule::kName] =
          py::dict(py::arg("code") = code, py::arg("settings") = tuple_of(Rule::kSettings),
                   py::arg("arrays") = tuple_of(Rule::kArrays),
                   py::arg("fewest_arrays") = Rule::kFewestArrays);
    });
  }
  return rules;
}

struct Field {
  const char* name;
  size_t offset;
};

// Returns the names of a struct's 8-byte fields, each at the column that its offset gives it.
template <class Struct, size_t N>
py::tuple columns_of(const Field (&fields)[N]) {
  static_assert(sizeof(Struct) == 8 * N, "every field needs a name");
  const char* names[N] = {};
  for (const Field& field : fields) names[field.offset / 8] = field.name;
  return tuple_of(names);
}

#define TS_FIELD(name) \
  Field { #name, offsetof(Struct, name) }

inline py::tuple settings_fields() {
  using Struct = ts_settings;
  return columns_of<Struct>({TS_FIELD(lr), TS_FIELD(own[0]), TS_FIELD(own[1]), TS_FIELD(own[2]),
                             TS_FIELD(decay), TS_FIELD(l2), TS_FIELD(sign), TS_FIELD(clip_limit),
                             TS_FIELD(clip_eps)});
}

inline py::tuple plan_fields() {
  using Struct = ts_plan_row;
  return columns_of<Struct>({TS_FIELD(slot),        TS_FIELD(row),          TS_FIELD(scope),
                             TS_FIELD(numel),       TS_FIELD(weight_dtype), TS_FIELD(grad_dtype),
                             TS_FIELD(master),      TS_FIELD(arrays),       TS_FIELD(array_at[0]),
                             TS_FIELD(array_at[1]), TS_FIELD(array_at[2]),  TS_FIELD(master_at),
                             TS_FIELD(step_at),     TS_FIELD(step_offset),  TS_FIELD(power_at[0]),
                             TS_FIELD(power_at[1]), TS_FIELD(replay_at),    TS_FIELD(replay_offset),
                             TS_FIELD(clip_at),     TS_FIELD(clip_offset),  TS_FIELD(origin),
                             TS_FIELD(counted),     TS_FIELD(l1),           TS_FIELD(shape),
                             TS_FIELD(clip),        TS_FIELD(written),      TS_FIELD(master_wins),
                             TS_FIELD(sparse)});
}

inline py::tuple clip_state_fields() {
  using Struct = ts_clip_state;
  return columns_of<Struct>({TS_FIELD(running_norm), TS_FIELD(norms_seen), TS_FIELD(factor),
                             TS_FIELD(inverse_scale), TS_FIELD(ratio), TS_FIELD(beta),
                             TS_FIELD(warmup_steps)});
}

inline py::tuple counter_fields() {
  using Struct = ts_counters;
  return columns_of<Struct>({TS_FIELD(outcome), TS_FIELD(skipped), TS_FIELD(stamp),
                             TS_FIELD(spikes), TS_FIELD(sigmas), TS_FIELD(norms_recorded)});
}

inline py::tuple average_fields() {
  using Struct = ts_average_state;
  return columns_of<Struct>({TS_FIELD(updates), TS_FIELD(left_out), TS_FIELD(total_weight),
                             TS_FIELD(decay), TS_FIELD(rate)});
}

#undef TS_FIELD

}  // namespace twinstep
