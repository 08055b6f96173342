// The Python module that carries the shared source. No tensor's memory passes through here: that
// reaches the C ABI through each framework's operators.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../cpu/kernels.h"
#include "../step/job.h"
#include "../twinstep_average.h"
#include "../twinstep_matrix.h"
#include "floor.h"
#include "lists.h"
#include "names.h"
#include "watch.h"

namespace py = pybind11;

namespace {

void check(ts_status status) {
  if (status != TS_OK) throw std::runtime_error(std::string("twinstep: ") + ts_last_error());
}

uintptr_t pin(int device, int64_t bytes) {
  void* memory = nullptr;
  check(ts_pin(device, bytes, &memory));
  return reinterpret_cast<uintptr_t>(memory);
}

}  // namespace

PYBIND11_MODULE(_core, m) {
#ifdef TS_WITH_CUDA
  m.attr("CUDA_BUILD") = TS_WITH_CUDA;
#else
  m.attr("CUDA_BUILD") = py::none();
#endif
  using Codes = std::map<std::string, int>;
  m.attr("FLOAT_DTYPES") = Codes{{"float16", TS_FLOAT16},
                                 {"bfloat16", TS_BFLOAT16},
                                 {"float32", TS_FLOAT32},
                                 {"float64", TS_FLOAT64}};
  m.attr("MASTERS") = Codes{{"none", TS_NO_MASTER},
                            {"full", TS_FULL_MASTER},
                            {"remainder", TS_REMAINDER},
                            {"stochastic", TS_STOCHASTIC}};
  m.attr("REFILLS") = Codes{
      {"clean", TS_REFILL_CLEAN}, {"growth", TS_REFILL_GROWTH}, {"backoff", TS_REFILL_BACKOFF}};
  m.attr("FP8_FORMATS") = Codes{{"e4m3", TS_E4M3}, {"e5m2", TS_E5M2}};
  m.attr("FP8_MAX_MARGIN") = int{TS_FP8_MAX_MARGIN};
  m.attr("MEASURE") = int{TS_MEASURE};
  m.attr("DECIDE") = int{TS_DECIDE};
  m.attr("APPLY") = int{TS_APPLY};
  m.attr("EACH") = int{TS_EACH};
  m.attr("HOST") = int{TS_HOST};
  m.attr("STATE_DTYPES") = Codes{{"int16", TS_INT16}, {"int64", TS_INT64}, {"uint8", TS_UINT8}};
  m.attr("NONE") = int{TS_NONE};
  m.attr("IN_POWERS") = int{TS_IN_POWERS};
  m.attr("SKIP_RING") = int{TS_SKIP_RING};
  m.attr("SKIP_SLOT_BITS") = int{TS_SKIP_SLOT_BITS};
  m.attr("RULES") = twinstep::describe_rules();
  m.attr("SETTINGS_FIELDS") = twinstep::settings_fields();
  m.attr("PLAN_FIELDS") = twinstep::plan_fields();
  m.attr("CLIP_STATE_FIELDS") = twinstep::clip_state_fields();
  m.attr("COUNTER_FIELDS") = twinstep::counter_fields();
  m.attr("CLIP_KINDS") = Codes{{"scope", TS_BY_SCOPE},
                               {"own", TS_BY_OWN_NORM},
                               {"adaptive", TS_ADAPTIVE},
                               {"prepared", TS_AS_PREPARED}};
  m.attr("COUNTED") =
      Codes{{"nowhere", TS_NOWHERE}, {"everywhere", TS_EVERYWHERE}, {"in slot", TS_IN_SLOT}};
  m.attr("SPARSE_KINDS") =
      Codes{{"all rows", TS_ALL_ROWS}, {"own rows", TS_OWN_ROWS}, {"refused", TS_ONLY_DENSE}};
  m.attr("OVERFLOW") = int{TS_OVERFLOW};
  m.attr("PREPARE") = int{TS_PREPARE};
  m.attr("FINISH") = int{TS_FINISH};
  m.attr("AVERAGE_FIELDS") = twinstep::average_fields();
  m.attr("MOST_DECAYS") = int{TS_MOST_DECAYS};
  m.attr("LONGEST_LINE") = int{TS_LONGEST_LINE};

  m.def("same_objects", twinstep::same_objects);
  m.def("are_present", twinstep::are_present);
  m.def("attributes", twinstep::attributes);
  m.def("are_plain", twinstep::are_plain);
  m.def("contents", twinstep::contents);
  m.def("hash_of_entries", twinstep::hash_of_entries);
  m.def("hash_of_objects", twinstep::hash_of_objects);
  m.def("hash_of_list", twinstep::hash_of_list);
  m.def("all_hold", twinstep::all_hold);
  using twinstep::Check;
  m.attr("CHECKS") = Codes{{"contents", int(Check::kContents)},
                           {"attribute", int(Check::kAttribute)},
                           {"attributes", int(Check::kAttributes)},
                           {"results", int(Check::kResults)}};

  m.def("workspace_words", ts_workspace_words);
  m.def("integer_power", twinstep::integer_power);
  m.def("packed_bytes", ts_packed_bytes);
  const py::call_guard<py::gil_scoped_release> may_take_long;
  m.def("pin", pin, may_take_long);
  m.def(
      "unpin",
      [](int device, uintptr_t address) {
        check(ts_unpin(device, reinterpret_cast<void*>(address)));
      },
      may_take_long);
  m.def("wait", [](int device) { check(ts_wait(device)); }, may_take_long);
  m.def("shape_code", [](const std::vector<int64_t>& shape) {
    return ts_shape_code(shape.data(), shape.size());
  });
  m.def("instruction_sets", twinstep::instruction_sets);
  m.def("instruction_set", twinstep::instruction_set);
  m.def("set_instruction_set", twinstep::set_instruction_set);
  m.def("move_bytes_of_a_step", twinstep::move_bytes_of_a_step);
  m.def("set_host_backend", [](uintptr_t address) {
    twinstep::set_host_backend(reinterpret_cast<const twinstep::Backend*>(address));
  });
}
