"""Log-probabilities and their gradients in float64, worked out by hand."""

import torch
from oracle import Exact, assert_matches, plain, softmax_of

import softmax_xent


def ids_for(input, count=None, dim=-1):
    """Some are ignored and some repeat. Row 1 is ignored altogether, and row 0 has its argmax."""
    rows = input.movedim(dim, -1)
    ids = torch.randint(input.shape[dim], (*rows.shape[:-1], 1 if count is None else count))
    ids.masked_fill_(torch.rand(ids.shape) < 0.2, -100)
    ids[..., 2:3] = ids[..., :1]
    flat = ids.view(-1, ids.shape[-1])
    flat[1:2], flat[0, -1] = -100, rows.reshape(-1, rows.shape[-1])[0].argmax()
    return ids[..., 0] if count is None else ids.movedim(-1, dim)


def exact(
    input, target, upstreams, *, dim=-1, temperature=1.0, ignore_index=-100, logit_scale=1.0,
    softcap=None, **_,
):  # fmt: skip
    """Returns the log-probabilities, logsumexp and entropy, and the gradients of the logits and of
    each row's temperature. `upstreams` are for the first one or three results."""
    x, has_ids = input.detach().double().movedim(dim, -1), target.dim() == input.dim()

    def ids_last(tensor):
        return tensor.movedim(dim, -1) if has_ids else tensor[..., None]

    ids = ids_last(target.long())
    counted = ids != ignore_index
    kept, ids = counted.any(-1, keepdim=True), ids.where(counted, 0)
    temperature = torch.as_tensor(temperature, dtype=torch.float64).detach()[..., None]
    z, slope = x * logit_scale, logit_scale / temperature
    if softcap is not None:
        z, slope = softcap * (z / softcap).tanh(), slope / (z / softcap).cosh() ** 2
    top = z.amax(-1, keepdim=True)
    log_p, _, logsumexp, entropy = softmax_of((z - top) / temperature, 1.0, None)
    logsumexp = Exact(
        logsumexp.value + top / temperature, logsumexp.terms + top.abs() / temperature
    )
    p, chosen = log_p.exp(), log_p.gather(-1, ids).where(counted, 0)

    of_ids = ids_last(upstreams[0].double()).where(counted, 0)
    zeros = torch.zeros_like(entropy)
    of_logsumexp, of_entropy = [u.double()[..., None] for u in upstreams[1:]] or (zeros, zeros)
    own = torch.zeros_like(x).scatter_add(-1, ids, of_ids)
    size = torch.zeros_like(x).scatter_add(-1, ids, of_ids.abs())
    # For the best class, the others' upstream gradients are summed and not subtracted.
    best = torch.zeros_like(x, dtype=torch.bool).scatter(-1, log_p.argmax(-1, keepdim=True), True)
    others, others_size = (
        torch.where(best, t.where(~best, 0).sum(-1, keepdim=True), t.sum(-1, keepdim=True) - t)
        for t in (own, size)
    )
    finite = log_p.where(p > 0, 0)
    grad = -own * log_p.expm1() - p * others + p * (of_logsumexp - of_entropy * (finite + entropy))
    terms = -size * log_p.expm1() + p * others_size
    terms = terms + p * (of_logsumexp.abs() + of_entropy.abs() * (entropy - finite))

    variance = (p * (finite + entropy) ** 2).sum(-1, keepdim=True)
    counts = counted & (chosen != -torch.inf)
    slopes = (of_ids * (chosen + entropy)).where(counts, 0).sum(-1, keepdim=True)
    sizes = (of_ids.abs() * (entropy - chosen)).where(counts, 0).sum(-1, keepdim=True)
    by_temperature = Exact(
        (of_entropy * variance - slopes - of_logsumexp * (logsumexp.value - entropy)) / temperature,
        (sizes + (of_logsumexp.abs() + of_entropy.abs()) * (logsumexp.terms + entropy + variance))
        / temperature,
    )

    def of_rows(pair):
        return Exact(*(part.where(kept, 0)[..., 0] for part in pair))

    chosen = chosen.movedim(-1, dim) if has_ids else chosen[..., 0]
    return (
        Exact(chosen, chosen.abs()),
        of_rows(logsumexp),
        of_rows((entropy, entropy)),
        Exact(*((part * slope).where(kept, 0).movedim(-1, dim) for part in (grad, terms))),
        of_rows(by_temperature),
    )


def check(input, target, through_stats=False, function=softmax_xent.log_probs, **options):
    """Compares every element of every result and gradient."""
    leaves = [input.detach().requires_grad_()]
    if isinstance(options.get("temperature"), torch.Tensor):
        leaves.append(options["temperature"].requires_grad_())
    result, stats = function(leaves[0], target, return_stats=True, **options)
    results = [result, stats.logsumexp, stats.entropy]
    upstreams = [torch.randn_like(each) for each in results[: 3 if through_stats else 1]]
    grads = torch.autograd.grad(results[: len(upstreams)], leaves, upstreams)
    assert result.dtype == torch.promote_types(input.dtype, torch.float32)
    assert grads[0].dtype == input.dtype
    expected = exact(input, target, list(map(plain, upstreams)), **options)
    for actual, wanted in zip([*results, *grads], expected, strict=False):
        assert_matches(plain(actual), wanted, input.dtype)

    dim = options.get("dim", -1)
    counted = target != options.get("ignore_index", -100)
    kept = counted.any(dim) if target.dim() == input.dim() else counted
    assert torch.equal(plain(stats.argmax), input.argmax(dim).where(kept, -1))
    with torch.no_grad():
        assert_matches(plain(function(input, target, **options)), expected[0], input.dtype)


def in_torch(logits, target, *, temperature=1.0, logit_scale=1.0, softcap=None, **_):
    """Returns the log-probabilities, logsumexp and entropy, as a user would write them."""
    z = logits.to(torch.promote_types(logits.dtype, torch.float32)) * logit_scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    z = z / (temperature[..., None] if isinstance(temperature, torch.Tensor) else temperature)
    ids = target if target.dim() == z.dim() else target[..., None]
    every, kept = z.log_softmax(-1), (ids != -100).any(-1)
    chosen = every.gather(-1, ids.clamp(min=0)).where(ids != -100, 0).view(target.shape)
    return chosen, z.logsumexp(-1) * kept, -(every.exp() * every).sum(-1) * kept
