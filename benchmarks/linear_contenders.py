"""The implementations of a linear layer with its loss, and the objectives that they compute."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import softmax_xent
from benchmarks.cases import LinearCase
from benchmarks.contenders import OURS, Unsupported, compile_for_each_shape, prepare_trl
from benchmarks.post_training import divergence_in_torch, gather_in_torch

_SOFTCAP, _Z_LOSS, _SMOOTHING, _CLIP, _ENTROPY_BONUS = 30.0, 1e-4, 0.1, 0.2, 0.01
OURS_IN_FP8 = f"{OURS}, FP8"
_TRL_CHUNK = 32768  # as its trainers have it
_LIGER_TILE_ROWS, _LIGER_TILE_CLASSES = 128, 256  # its Hopper kernel takes only whole tiles


class Inputs(NamedTuple):
    input: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    # For a policy objective.
    old_log_probs: Tensor
    advantages: Tensor
    teacher: tuple[Tensor, ...] = ()  # its hidden states and its weight


Objective = Callable[[Inputs], Tensor]


def _policy_loss(case: LinearCase, inputs: Inputs, log_probs: Tensor, entropy: Any) -> Tensor:
    """PPO's clipped objective, whose upstream gradient differs from token to token."""
    ratios, advantages = (log_probs - inputs.old_log_probs).exp(), inputs.advantages
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - _CLIP, 1 + _CLIP) * advantages)
    if case.objective == "policy+entropy":
        gains = gains + _ENTROPY_BONUS * entropy
    return -gains.mean()


def ids_of(case: LinearCase, labels: Tensor) -> dict[str, Any]:
    """Returns the keywords that give our log-probabilities their ids."""
    if case.subset == "support":
        return {"target": labels[:, 0], "support": labels}
    return {"target": labels, "append_rest": case.subset == "rest"}


def _of_ours(
    case: LinearCase, inputs: Inputs, functions: Any, *operands: Tensor, **more: Any
) -> Tensor:
    """`functions` are a cross-entropy, log-probabilities and a divergence that take `operands`."""
    cross_entropy, log_probs, divergence = functions
    loss: Tensor
    if case.objective == "distill":
        if case.option == "softcap":
            more |= {"softcap": _SOFTCAP, "teacher_softcap": _SOFTCAP}
        loss = divergence(*operands, *inputs.teacher, beta=case.beta, **more)
    elif case.objective == "mean":
        result = cross_entropy(
            *operands, inputs.labels, softcap=_SOFTCAP if case.option == "softcap" else None,
            z_loss=_Z_LOSS if case.option == "z_loss" else 0.0, return_stats=case.option == "stats",
            label_smoothing=_SMOOTHING if case.option == "smoothing" else 0.0,
            loss_dtype=torch.promote_types(case.dtype, torch.float32), **more,
        )  # fmt: skip
        loss = result[0] if case.option == "stats" else result
    elif case.objective == "policy":
        chosen = log_probs(*operands, **ids_of(case, inputs.labels), **more)
        loss = _policy_loss(case, inputs, chosen, None)
    else:
        chosen, stats = log_probs(*operands, inputs.labels, return_stats=True, **more)
        loss = _policy_loss(case, inputs, chosen, stats.entropy)
    return loss


def ours(case: LinearCase, **keywords: Any) -> Objective:
    functions = (
        softmax_xent.linear_cross_entropy,
        softmax_xent.linear_log_probs,
        softmax_xent.linear_distillation_loss,
    )
    return lambda inputs: _of_ours(
        case, inputs, functions, *inputs[:2], linear_bias=inputs.bias, **keywords
    )


def _our_loss_on_logits(case: LinearCase) -> Objective:
    if case.objective == "distill" and case.option:
        raise Unsupported

    def divergence(logits: Tensor, hidden: Tensor, weight: Tensor, beta: float) -> Tensor:
        return softmax_xent.distillation_loss(logits, functional.linear(hidden, weight), beta=beta)

    functions = softmax_xent.cross_entropy, softmax_xent.log_probs, divergence
    return lambda inputs: _of_ours(case, inputs, functions, functional.linear(*inputs[:3]))


def in_torch(case: LinearCase) -> Objective:
    def logits_of(*layer: Any) -> Tensor:
        logits = functional.linear(*layer)
        logits = logits if logits.dtype == torch.float64 else logits.float()
        return _SOFTCAP * torch.tanh(logits / _SOFTCAP) if case.option == "softcap" else logits

    def objective(inputs: Inputs) -> Tensor:
        logits = logits_of(*inputs[:3])
        if case.objective == "distill":
            return divergence_in_torch(logits, logits_of(*inputs.teacher), case.beta)
        if case.objective == "mean":
            smoothing = _SMOOTHING if case.option == "smoothing" else 0.0
            loss = functional.cross_entropy(logits, inputs.labels, label_smoothing=smoothing)
            if case.option == "z_loss":
                loss = loss + _Z_LOSS * logits.logsumexp(1).square().mean()
            return loss
        ids = inputs.labels.view(len(logits), -1)
        if case.subset == "support":
            mask = torch.full_like(logits, -torch.inf).scatter(1, ids, 0)
            logits, ids = logits + mask, ids[:, :1]
        every, entropy = logits.log_softmax(1), None
        if case.objective == "policy+entropy":
            entropy = -(every.exp() * every).sum(1)
        chosen = gather_in_torch(every, ids, case.subset == "rest").view(inputs.advantages.shape)
        return _policy_loss(case, inputs, chosen, entropy)

    return objective


def _compiled(case: LinearCase) -> Objective:
    return compile_for_each_shape(in_torch(case))


def _plain(case: LinearCase, function: Callable[..., Tensor], **keywords: Any) -> Objective:
    """For the peers that are timed only on a mean loss with no options."""
    if case.objective != "mean" or case.option:
        raise Unsupported
    return lambda inputs: function(inputs.input, inputs.weight, inputs.labels, **keywords)


def _torchs_chunked(case: LinearCase) -> Objective:
    options = vars(torch.nn)["LinearCrossEntropyOptions"]()
    return _plain(case, vars(functional)["linear_cross_entropy"], options=options)


def _liger(case: LinearCase) -> Objective:
    from liger_kernel.transformers.functional import (
        liger_fused_linear_cross_entropy,
        liger_fused_linear_jsd,
    )

    if case.objective == "distill" and not case.option:
        return lambda inputs: liger_fused_linear_jsd(*inputs[:2], *inputs.teacher, None, case.beta)
    return _plain(case, liger_fused_linear_cross_entropy)


def _liger_on_hopper(case: LinearCase) -> Objective:
    if torch.cuda.get_device_capability() != (9, 0) or not find_spec("cutlass"):
        raise Unsupported
    if case.dtype != torch.bfloat16 or case.autocast or case.ids > 1 or case.objective == "distill":
        raise Unsupported
    from liger_kernel.ops import fused_linear_scaled_cross_entropy as scaled
    from liger_kernel.ops.cutedsl.ops import fused_linear_cross_entropy_sm90 as sm90

    if case.objective == "mean":
        if case.tokens % _LIGER_TILE_ROWS or case.classes % _LIGER_TILE_CLASSES:
            raise Unsupported
        return _plain(case, sm90.liger_fused_linear_cross_entropy_sm90)

    def objective(inputs: Inputs) -> Tensor:
        has_entropy = case.objective == "policy+entropy"
        results = scaled.LigerFusedLinearScaledCrossEntropyFunction.apply(
            *inputs[:2], inputs.labels, return_entropy=has_entropy
        )
        losses, entropy = results if has_entropy else (results, None)
        return _policy_loss(case, inputs, -losses, entropy)

    return objective


def _cce(case: LinearCase) -> Objective:
    from cut_cross_entropy import linear_cross_entropy

    return _plain(case, linear_cross_entropy, filter_eps=None)


def _quack(case: LinearCase) -> Objective:
    # On the recommender's chunk of 2³² logits it makes an illegal access, which ends the process.
    if min(case.quack_chunk, case.tokens) * case.classes > 2**31:
        raise Unsupported
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    return _plain(case, chunked_linear_cross_entropy, chunk_size=case.quack_chunk, tuned=False)


def _trl(case: LinearCase) -> Objective:
    if case.option or case.ignored or case.ids > 1:
        raise Unsupported
    prepare_trl()
    from trl.kernels import ChunkedLogProbFunction
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    if case.objective == "distill":
        return lambda inputs: ChunkedDivergenceFunction.apply(
            *inputs[:3], *inputs.teacher, None, case.beta
        )[0].mean()

    outputs = ("entropy",) if case.objective == "policy+entropy" else ()

    def objective(inputs: Inputs) -> Tensor:
        call = *inputs[:4], 1.0, _TRL_CHUNK, None, 1.0, outputs
        log_probs, entropy, *_ = ChunkedLogProbFunction.apply(*call)
        if case.objective == "mean":
            return -log_probs.mean()  # type: ignore[no-any-return]
        return _policy_loss(case, inputs, log_probs, entropy)

    return objective


GPU_PEERS = {
    "Liger": ("liger_kernel", _liger),
    "Liger-sm90": ("liger_kernel", _liger_on_hopper),
    "CCE": ("cut_cross_entropy", _cce),
    "quack": ("quack", _quack),
    "TRL": ("trl", _trl),
}


def installed() -> dict[str, Callable[[LinearCase], Objective]]:
    contenders: dict[str, Callable[[LinearCase], Objective]] = {
        OURS: ours,
        "unfused": _our_loss_on_logits,
        "torch": in_torch,
        "torch.compile": _compiled,
    }
    if hasattr(functional, "linear_cross_entropy"):
        contenders["F.linear_cross_entropy"] = _torchs_chunked
    return contenders | {name: make for name, (of, make) in GPU_PEERS.items() if find_spec(of)}


def our_variants(case: LinearCase) -> dict[str, Callable[[LinearCase], Objective]]:
    variants: dict[str, Callable[[LinearCase], Objective]] = {
        f"{OURS}, {mib} MiB": partial(ours, memory_limit=mib << 20) for mib in case.limits_mib
    }
    if case.fp8:
        variants[OURS_IN_FP8] = partial(ours, fp8_backward=True)
        variants[f"{OURS_IN_FP8}, one tile"] = partial(
            ours, fp8_backward=True, memory_limit=1 << 36
        )
    return variants
