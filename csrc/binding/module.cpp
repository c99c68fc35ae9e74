// The Python module `_C`. It binds no type of torch's, so one binary serves every version of torch.
#include <cmath>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "binding/controls.h"
#include "binding/describe.h"
#include "binding/describer.h"
#include "binding/keywords.h"
#include "binding/pybind.h"
#include "binding/run.h"
#include "core/problem.h"
#include "core/slice.h"
#include "core/top_k.h"
#include "cpu/run.h"
#include "cuda/gemm/run.h"
#include "cuda/host/run.h"

namespace py = pybind11;

namespace xent::binding {
namespace {

Settings make_settings(int64_t function, int64_t reduction, int64_t dim, int64_t ignore_index,
                       double smoothing, double logit_scale, double softcap, double z_loss,
                       bool from_logits, bool keeps_stats, bool gives_log_probs, double beta,
                       double teacher_logit_scale, double teacher_softcap,
                       std::vector<double> numbers, double ignored_target,
                       const std::optional<cuda::UserKernels>& user_kernels) {
  return {checked_enum("function", function, Function::kUser),
          checked_enum("reduction", reduction, Reduction::kSum),
          dim,
          ignore_index,
          smoothing,
          logit_scale,
          softcap,
          z_loss,
          from_logits,
          keeps_stats,
          gives_log_probs,
          beta,
          teacher_logit_scale,
          teacher_softcap,
          std::move(numbers),
          ignored_target,
          user_kernels};
}

void export_kernels(py::module_& module) {
  add_vectorcall<run_from_python<LossOnLogitsCall>>(module, "loss_on_logits");
  add_vectorcall<run_from_python<SoftmaxCall>>(module, "softmax");
  add_vectorcall<run_from_python<PointwiseCall>>(module, "pointwise");
  add_vectorcall<run_from_python<IdsCall>>(module, "ids");
  add_vectorcall<run_from_python<IdSoftmaxCall>>(module, "id_softmax");
  add_vectorcall<run_from_python<SegmentCall>>(module, "sum_segments");
  add_vectorcall<run_from_python<GemmLogitsCall>>(module, "gemm_logits");
  add_vectorcall<run_from_python<GemmForwardCall>>(module, "gemm_forward");
  add_vectorcall<run_from_python<GemmBackwardCall>>(module, "gemm_backward");
  add_vectorcall<run_from_python<TailForwardCall>>(module, "tail_forward");
  add_vectorcall<run_from_python<TailBackwardCall>>(module, "tail_backward");
  add_vectorcall<run_from_python<WeightConversionCall>>(module, "convert_weight");
  add_vectorcall<run_from_python<InputProductCall>>(module, "tail_times_weight");
  add_vectorcall<run_from_python<WeightProductCall>>(module, "tail_times_input");
  add_vectorcall<run_from_python<BiasProductCall>>(module, "sum_tail");
  add_vectorcall<run_from_python<SparseLogitsCall>>(module, "sparse_logits");
  add_vectorcall<run_from_python<SparseInputCall>>(module, "sparse_times_weight");
  add_vectorcall<run_from_python<SparseWeightCall>>(module, "sparse_times_input");
  add_vectorcall<run_from_python<NarrowingCall>>(module, "narrow_gradient");
  add_vectorcall<run_from_python<InputScalingCall>>(module, "scale_input");
  add_vectorcall<run_from_python<RoundingCall>>(module, "round_sums");
}

// Makes a class of plain ints, which torch.compile can trace and an operator's schema can hold.
template <class Enum>
void export_enum(py::module_& module, const char* name, const std::map<const char*, Enum>& values) {
  py::dict members;
  for (const auto& [member, value] : values) members[member] = static_cast<int>(value);
  module.attr(name) = py::module_::import("builtins").attr("type")(name, py::tuple(), members);
}

void export_enums(py::module_& module) {
  export_enum<Reduction>(
      module, "Reduction",
      {{"NONE", Reduction::kNone}, {"MEAN", Reduction::kMean}, {"SUM", Reduction::kSum}});
  export_enum<Function>(module, "Function",
                        {{"CROSS_ENTROPY", Function::kCrossEntropy},
                         {"LOGSUMEXP", Function::kLogsumexp},
                         {"SOFTMAX", Function::kSoftmax},
                         {"LOG_SOFTMAX", Function::kLogSoftmax},
                         {"SOFTMAX_BACKWARD", Function::kSoftmaxBackward},
                         {"LOG_SOFTMAX_BACKWARD", Function::kLogSoftmaxBackward},
                         {"BINARY", Function::kBinary},
                         {"HINGE", Function::kHinge},
                         {"COUNT", Function::kCount},
                         {"DIVERGENCE", Function::kDivergence},
                         {"FOCAL", Function::kFocal},
                         {"USER", Function::kUser}});
  export_enum<Pass>(module, "Pass",
                    {{"LOSS", Pass::kLoss},
                     {"LOSS_AND_GRADIENT", Pass::kLossAndGradient},
                     {"LOSS_AND_GUESS", Pass::kLossAndGuess},
                     {"GRADIENT", Pass::kGradient},
                     {"GRADIENT_UNLESS_GUESSED", Pass::kGradientUnlessGuessed}});
  export_enum<Derivative>(module, "Derivative",
                          {{"LOGITS", Derivative::kLogits},
                           {"TARGET", Derivative::kTarget},
                           {"WEIGHT_PER_ROW", Derivative::kWeightPerRow}});
  export_enum<gemm::Source>(module, "Source",
                            {{"KEPT", gemm::Source::kKept},
                             {"RECOMPUTED", gemm::Source::kRecomputed},
                             {"EXACT", gemm::Source::kExact}});
  export_enum<IdStep>(module, "IdStep",
                      {{"CHOOSE_LABELS", IdStep::kChooseLabels},
                       {"GATHER", IdStep::kGather},
                       {"LOG_PROBS", IdStep::kLogProbs},
                       {"ENTRIES", IdStep::kEntries}});
  export_enum<IdSoftmaxStep>(module, "IdSoftmaxStep",
                             {{"LOG_PROBS", IdSoftmaxStep::kLogProbs},
                              {"GRADIENT", IdSoftmaxStep::kGradient},
                              {"REST_FOR_GRADIENT", IdSoftmaxStep::kRestForGradient}});
}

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

using DeviceFields = std::tuple<int, int, int, int, bool, int>;  // those of cuda::Device, in order

void force_plan(const std::optional<std::string>& kernel, std::optional<int> threads,
                std::optional<int> lanes, std::optional<int> cluster, std::optional<int> tile_rows,
                std::optional<int> max_clusters, bool as_if_large, bool holds_pack,
                const std::optional<DeviceFields>& device) {
  const auto describe = [](auto... fields) { return cuda::Device{fields...}; };
  plan_overrides.set({kernel ? std::optional(kernel_named(*kernel)) : std::nullopt, threads, lanes,
                      cluster, tile_rows, max_clusters, as_if_large, holds_pack,
                      device ? std::optional(std::apply(describe, *device)) : std::nullopt});
}

#ifdef XENT_WITH_CUDA
using cuda::has_bad_label;
std::optional<std::string> cuda_build() { return cuda::describe_build(); }
#else
bool has_bad_label() { return false; }
std::optional<std::string> cuda_build() { return std::nullopt; }
#endif

#ifdef XENT_WITH_GEMM
constexpr bool kHasGemm = true;
using cuda::runs_gemm;
#else
constexpr bool kHasGemm = false;
bool runs_gemm(int /*device*/) { return false; }
#endif

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.attr("CUDA_BUILD") = cuda_build();
  module.attr("HAS_GEMM") = kHasGemm;
  module.attr("MAX_CLASSES") = kMaxClasses;
  module.attr("MAX_STRIDED_RANK") = RowLayout::kMaxRank + 1;
  module.attr("MAX_OPERANDS") = kMaxOperands;
  module.attr("MAX_NUMBERS") = kMaxNumbers;
  module.attr("SLICE_RECORD_VALUES") = kSliceRecordValues;
  module.attr("CACHED_BYTES") = cuda::kCachedBytes;
  module.attr("SCALE_PARTS") = kScaleParts;
  module.attr("GEMM_ALIGNMENT") = gemm::kAlignment;
  module.attr("GEMM_GROUP_CLASSES") = gemm::kGroupClasses;
  module.attr("TAIL_PITCH_MULTIPLE") = gemm::kTailPitchMultiple;
  module.attr("EXACT_SLOTS") = gemm::kExactSlots;
  module.attr("SPARSE_CHUNK") = kSparseChunk;
  module.attr("SEGMENT_CLASSES") = kSegmentClasses;
  module.attr("LARGEST_K") = kLargestK;

  export_enums(module);

  py::class_<cuda::UserKernels>(module, "UserKernels", py::module_local())
      .def(py::init(&load_user_kernels), py::arg("cubin"), py::arg("device"));
  py::class_<Settings>(module, "Settings", py::module_local())
      .def(py::init(&make_settings), py::kw_only(), py::arg("function"), py::arg("reduction") = 0,
           py::arg("dim") = 0, py::arg("ignore_index") = -100, py::arg("smoothing") = 0.0,
           py::arg("logit_scale") = 1.0, py::arg("softcap") = 0.0, py::arg("z_loss") = 0.0,
           py::arg("from_logits") = true, py::arg("keeps_stats") = false,
           py::arg("gives_log_probs") = false, py::arg("beta") = 0.0,
           py::arg("teacher_logit_scale") = 1.0, py::arg("teacher_softcap") = 0.0,
           py::arg("numbers") = py::tuple(), py::arg("ignored_target") = NAN,
           py::arg("user_kernels") = py::none())
      .def_readonly("softcap", &Settings::softcap)
      .def_readonly("smoothing", &Settings::smoothing);
  module.def("connect", &connect, py::arg("handle_of"), py::arg("has_storage"),
             py::arg("plain_types"), py::arg("run_on_copies"));
  add_vectorcall<have_storage>(module, "have_storage", 0);
  export_kernels(module);
  module.def("state_doubles", &state_doubles, py::arg("rows"));
  module.def("runs_gemm", &runs_gemm, py::arg("device"));
  module.def("gemm_scratch_floats", &gemm::scratch_floats, py::arg("rows"), py::arg("classes"),
             py::arg("values"));
  module.def("gemm_partial_values", &gemm::partial_values, py::arg("smoothed"),
             py::arg("counts_peaks"), py::arg("keeps_stats"));
  module.def("segment_values", &segment_values, py::arg("keeps_stats"));
  module.def("tail_exponents", &gemm::tail_exponents, py::arg("rows"), py::arg("classes"));
  module.def("converted_weight_bytes", &gemm::converted_weight_bytes, py::arg("classes"),
             py::arg("hidden"));
  module.def("input_product_bytes", &gemm::scratch_bytes<gemm::InputProduct>, py::arg("rows"),
             py::arg("classes"), py::arg("hidden"));
  module.def("weight_product_bytes", &gemm::scratch_bytes<gemm::WeightProduct>, py::arg("rows"),
             py::arg("classes"), py::arg("hidden"));

  module.def("has_bad_label", &has_bad_label);
  module.def("raise_bad_label", &raise_bad_label, py::arg("synchronize"),
             py::call_guard<py::gil_scoped_release>());

  // For tests and for tuning.
  module.def("instruction_sets", &instruction_sets);
  module.def("force_instruction_set", &force_instruction_set, py::arg("name") = py::none());
  module.def("force_plan", &force_plan, py::kw_only(), py::arg("kernel") = py::none(),
             py::arg("threads") = py::none(), py::arg("lanes") = py::none(),
             py::arg("cluster") = py::none(), py::arg("tile_rows") = py::none(),
             py::arg("max_clusters") = py::none(), py::arg("as_if_large") = false,
             py::arg("holds_pack") = false, py::arg("device") = py::none());
  module.def("last_plan", [] { return cuda::to_string(last_plan.get()); });
  module.def("last_gemm_plan", [] { return cuda::to_string(last_gemm_plan.get()); });
}

}  // namespace xent::binding
