"""The divergences and their gradients in float64, from their definitions."""

import math

import torch
from oracle import Exact, assert_matches, plain, softmax_of, without_a_guess

import softmax_xent

BETAS = [0.0, 1.0, 0.5, 0.1]


def exact(
    input, teacher, upstreams, *, beta=0.0, temperature=1.0, mask=None, reduction="mean",
    normalizer=None, dim=-1, **_,
):  # fmt: skip
    """Returns the loss, the logsumexp, the entropy and the gradient. `upstreams` are for the first
    one or three."""
    x, y = (logits.detach().double().movedim(dim, -1) for logits in (input, teacher))
    kept = torch.ones_like(x[..., :1], dtype=torch.bool) if mask is None else mask[..., None]
    log_s, _, logsumexp, entropy = softmax_of(x, 1 / temperature, None)
    log_t = softmax_of(y, 1 / temperature, None).log_p
    s = log_s.exp()

    def kl(log_p, log_q):
        """Returns the divergence, and each class's log ratio."""
        log_ratios = (log_p - log_q).where(log_p != -torch.inf, 0)
        return (log_p.exp() * log_ratios).sum(-1, keepdim=True), log_ratios

    if beta == 0:
        rows, grad, terms = kl(log_t, log_s)[0], s - log_t.exp(), s + log_t.exp()
    else:
        log_m, share, rows = log_t, 1, 0
        if beta < 1:
            log_m = torch.logaddexp(log_t + math.log(beta), log_s + math.log1p(-beta))
            share, rows = 1 - beta, beta * kl(log_t, log_m)[0]
        own, log_ratios = kl(log_s, log_m)
        rows, grad = rows + share * own, share * s * (log_ratios - own)
        terms = share * s * (log_ratios.abs() + own + 1)

    count = {"none": 1, "sum": 1, "mean": kept.sum() if normalizer is None else normalizer}[
        reduction
    ]
    scale = upstreams[0].double()[..., None] / count
    grad, terms = grad * scale, terms * scale.abs()
    if upstreams[1:]:
        of_logsumexp, of_entropy = (u.double()[..., None] for u in upstreams[1:])
        finite = log_s.where(s > 0, 0)
        grad = grad + s * (of_logsumexp - of_entropy * (finite + entropy))
        terms = terms + s * (of_logsumexp.abs() + of_entropy.abs() * (entropy - finite))

    def of_rows(pair):
        return Exact(*(part.where(kept, 0)[..., 0] for part in pair))

    # This formula's own terms are of order 1, and cancel to a small loss.
    loss = of_rows((rows, rows + (1.0 if input.dtype == torch.float64 else 1e-3)))
    return (
        loss if reduction == "none" else Exact(*(part.sum() / count for part in loss)),
        of_rows(logsumexp),
        of_rows((entropy, entropy)),
        Exact(*((part / temperature).where(kept, 0).movedim(-1, dim) for part in (grad, terms))),
    )


def check(input, teacher, stats=False, function=softmax_xent.distillation_loss, **options):
    """Checks the loss alone, two passes and a guess, which must all give the same bits."""
    leaf = input.detach().requires_grad_()

    def results_of():
        result = function(leaf, teacher, return_stats=stats, **options)
        return [result[0], result[1].logsumexp, result[1].entropy] if stats else [result]

    with torch.no_grad():
        alone = results_of()
    upstreams = [torch.randn_like(r) if r.dim() else torch.full_like(r, 0.75) for r in alone]
    *expected, expected_grad = exact(input, teacher, list(map(plain, upstreams)), **options)
    assert alone[0].dtype == torch.promote_types(input.dtype, torch.float32)
    for actual, wanted in zip(alone, expected, strict=False):
        assert_matches(plain(actual), wanted, input.dtype)

    def step():
        results = results_of()
        return [
            plain(t.detach()) for t in (*results, *torch.autograd.grad(results, leaf, upstreams))
        ]

    with without_a_guess():
        first = step()
    assert first[-1].dtype == input.dtype
    assert_matches(first[0], expected[0], input.dtype)
    assert_matches(first[-1], expected_grad, input.dtype)
    for _ in range(2):  # the second guess is right, whatever the first was
        torch.testing.assert_close(step(), first, rtol=0, atol=0, equal_nan=True)


def in_torch(
    logits, teacher, *, beta=0.0, temperature=1.0, mask=None, reduction="mean", normalizer=None,
    logit_scale=1.0, softcap=None, teacher_logit_scale=1.0, teacher_softcap=None, **_,
):  # fmt: skip
    """Returns the loss, the logsumexp and the entropy, as a user would write them."""

    def tempered(z, scale, cap):
        z = z.to(torch.promote_types(logits.dtype, torch.float32)) * scale
        return (z if cap is None else cap * torch.tanh(z / cap)) / temperature

    z = tempered(logits, logit_scale, softcap)
    log_s = z.log_softmax(-1)
    log_t = tempered(teacher.detach(), teacher_logit_scale, teacher_softcap).log_softmax(-1)
    if beta in (0, 1):
        log_p, log_q = (log_s, log_t) if beta else (log_t, log_s)
        terms = log_p.exp() * (log_p - log_q)
    else:
        log_m = torch.logaddexp(log_t + math.log(beta), log_s + math.log1p(-beta))
        terms = beta * log_t.exp() * (log_t - log_m) + (1 - beta) * log_s.exp() * (log_s - log_m)
    mask = torch.ones_like(z[..., 0], dtype=torch.bool) if mask is None else mask
    loss = terms.sum(-1) * mask
    if reduction != "none":
        loss = loss.sum() / ((normalizer or mask.sum()) if reduction == "mean" else 1)
    return loss, z.logsumexp(-1) * mask, -(log_s.exp() * log_s).sum(-1) * mask
