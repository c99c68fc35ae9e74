// The Python module: facts about the build, bad-label reports, and the controls that tests use.
// It binds no torch type, so it does not depend on torch's version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "binding/bad_label.h"
#include "binding/controls.h"
#include "core/problem.h"
#include "core/slice.h"
#include "cpu/run.h"
#include "cuda/run.h"

namespace py = pybind11;

namespace xent::binding {
namespace {

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto set : cpu::instruction_sets()) names.emplace_back(cpu::name_of(set));
  return names;
}

void force_instruction_set(const std::optional<std::string>& name) {
  if (!name) return forced_instruction_set.set(std::nullopt);
  for (const auto set : cpu::instruction_sets()) {
    if (*name == cpu::name_of(set)) return forced_instruction_set.set(set);
  }
  throw std::invalid_argument("this CPU has no instruction set " + *name);
}

cuda::Kernel kernel_named(const std::string& name) {
  for (size_t index = 0; index < std::size(cuda::kKernelNames); ++index) {
    if (name == cuda::kKernelNames[index]) return static_cast<cuda::Kernel>(index);
  }
  throw std::invalid_argument("there is no kernel " + name);
}

void force_plan(const std::optional<std::string>& kernel, std::optional<int> threads,
                std::optional<int> lanes, std::optional<int> cluster, std::optional<int> tile_rows,
                std::optional<int> max_clusters, bool before_hopper, bool as_if_large) {
  plan_overrides.set({kernel ? std::optional(kernel_named(*kernel)) : std::nullopt, threads, lanes,
                      cluster, tile_rows, max_clusters, before_hopper, as_if_large});
}

#ifdef XENT_WITH_CUDA
using cuda::has_bad_label;

void raise_bad_label(bool synchronize) {
  const py::gil_scoped_release unlocked;
  if (const auto bad = cuda::take_bad_label(synchronize)) {
    throw bad_label_error(*bad, " This comes from an earlier call on the GPU, whose loss was NaN.");
  }
}

std::optional<std::string> cuda_build() { return cuda::describe_build(); }
#else
bool has_bad_label() { return false; }
void raise_bad_label(bool /*synchronize*/) {}
std::optional<std::string> cuda_build() { return std::nullopt; }
#endif

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("CUDA_BUILD") = cuda_build();
  module.attr("MAX_CLASSES") = kMaxClasses;
  module.attr("ROWS_OF_LARGEST_STATE") = kMaxPartials - kSparePartials;
  module.attr("MAX_STRIDED_RANK") = RowLayout::kMaxRank + 1;
  module.attr("STATE_DOUBLES") = state_doubles(0);
  module.attr("CARRY_VALUES") = kCarryValues;
  module.attr("CACHED_BYTES") = cuda::kCachedBytes;

  module.def("has_bad_label", &has_bad_label);
  module.def("raise_bad_label", &raise_bad_label, py::arg("synchronize"));

  module.def("instruction_sets", &instruction_sets);
  module.def("force_instruction_set", &force_instruction_set, py::arg("name") = py::none());
  module.def("force_plan", &force_plan, py::kw_only(), py::arg("kernel") = py::none(),
             py::arg("threads") = py::none(), py::arg("lanes") = py::none(),
             py::arg("cluster") = py::none(), py::arg("tile_rows") = py::none(),
             py::arg("max_clusters") = py::none(), py::arg("before_hopper") = false,
             py::arg("as_if_large") = false);
  module.def("last_plan", [] { return cuda::to_string(last_plan.get()); });
}

}  // namespace xent::binding
