// Turns a call's tensors into the pointers and strides of a Problem.
#pragma once

#include "binding/call.h"
#include "core/gemm/problem.h"
#include "core/prescale.h"
#include "core/problem.h"
#include "cuda/kernels/round_sums.h"

namespace xent::binding {

// Python words the errors that users see. The checks here only keep a kernel within bounds.
Problem describe(const Settings& settings, const Call& call);

// The same for a call that has a `linear_weight`.
gemm::GemmProblem describe_gemm(const Settings& settings, const Call& call);

// The same for a call that has `ids`.
IdsProblem describe_ids(const Settings& settings, const Call& call);

// The same for a call that has `factors`.
PrescaleProblem describe_prescale(const Settings& settings, const Call& call);

// The values of `places` must be rows of `result`.
cuda::Rounding describe_rounding(const Tensor& sums, const Tensor& scales,
                                 const std::optional<Tensor>& places, const Tensor& result);

}  // namespace xent::binding
