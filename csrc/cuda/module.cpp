// aelfast._cuda. Calls only queue work, so they keep the GIL.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "api.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace aelfast;
  const auto define = [&](const char* name, void (*function)(const Arguments&)) {
    module.def(name, [function](std::map<std::string, int64_t> values) { function({std::move(values)}); });
  };
  define("scan_forward", scan_forward);
  define("scan_backward", scan_backward);
  define("rollout_forward", rollout_forward);
  define("rollout_backward", rollout_backward);
  define("hopper_sweep", hopper_sweep);
  module.def("packed_bytes", packed_bytes);
  module.def("rollout_bytes", rollout_bytes);
  module.def("cached_graphs", cached_graphs);
}
