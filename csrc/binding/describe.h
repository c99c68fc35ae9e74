// Turns a call's tensors into the pointers and strides of its problem. Python words the errors that
// users see. The checks here only keep a kernel within bounds.
#pragma once

#include "binding/calls.h"
#include "core/gemm/problem.h"
#include "core/gemm/tail_product.h"
#include "core/id_softmax.h"
#include "core/ids.h"
#include "core/input_scaling.h"
#include "core/narrowing.h"
#include "core/problem.h"
#include "cuda/kernels/round_sums.h"

namespace xent::binding {

Problem describe(const LossOnLogitsCall& call);
Problem describe(const PointwiseCall& call);
Problem describe(const SoftmaxCall& call);

IdsProblem describe(const IdsCall& call);
IdSoftmaxProblem describe(const IdSoftmaxCall& call);
SegmentProblem describe(const SegmentCall& call);

gemm::GemmProblem describe(const GemmForwardCall& call);
gemm::GemmProblem describe(const GemmBackwardCall& call);
gemm::GemmProblem describe(const GemmLogitsCall& call);
NarrowingProblem describe(const NarrowingCall& call);
InputScaling describe(const InputScalingCall& call);
cuda::Rounding describe(const RoundingCall& call);

gemm::GemmProblem describe(const TailForwardCall& call);
gemm::GemmProblem describe(const TailBackwardCall& call);
gemm::WeightOperand describe(const WeightConversionCall& call);
gemm::InputProduct describe(const InputProductCall& call);
gemm::WeightProduct describe(const WeightProductCall& call);
gemm::BiasProduct describe(const BiasProductCall& call);

SparseLogits describe(const SparseLogitsCall& call);
SparseInputGradient describe(const SparseInputCall& call);
SparseWeightGradient describe(const SparseWeightCall& call);

}  // namespace xent::binding
