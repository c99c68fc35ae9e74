"""Log-probabilities and their gradients in float64, worked out by hand."""

import torch
from oracle import Exact, assert_matches, plain, softmax_of

import softmax_xent

TRANSFORM = {"temperature", "logit_scale", "softcap"}


def ids_for(input, count=None, dim=-1):
    """Some are ignored and some repeat. Row 1 is ignored altogether, and row 0 has its argmax."""
    rows = input.movedim(dim, -1)
    ids = torch.randint(input.shape[dim], (*rows.shape[:-1], 1 if count is None else count))
    ids.masked_fill_(torch.rand(ids.shape) < 0.2, -100)
    ids[..., 2:3] = ids[..., :1]
    flat = ids.view(-1, ids.shape[-1])
    flat[1:2], flat[0, -1] = -100, rows.reshape(-1, rows.shape[-1])[0].argmax()
    return ids[..., 0] if count is None else ids.movedim(-1, dim)


def named_by(classes, *lists, ignore_index=-100):
    """Marks the classes that any of the lists names. Each list has its ids on the last axis."""
    ids = torch.cat([each.long() for each in lists], -1)
    counted = ids != ignore_index
    marks = ids.new_zeros(*ids.shape[:-1], classes)
    return marks.scatter_add(-1, ids.where(counted, 0), counted.long()) > 0


def within_support(logits, target, support, dim=-1, ignore_index=-100):
    """Returns the logits with −inf outside the support. A row without a target stays whole."""
    if support is None:
        return logits
    ids = target.movedim(dim, -1) if target.dim() == logits.dim() else target[..., None]
    lists = ids, support.movedim(dim, -1)
    counts = named_by(logits.shape[dim], *lists, ignore_index=ignore_index)
    counts |= (ids == ignore_index).all(-1, keepdim=True)
    return logits.where(counts.movedim(-1, dim), -torch.inf)


def _rest(log_p, named, entropy, upstream):
    """Returns the rest's log-probability, and its parts of the gradients of z and of log T."""
    others, of_ids = log_p.masked_fill(named, -torch.inf), (log_p.exp() * named).sum(-1, True)
    total = others.logsumexp(-1, keepdim=True)
    value = torch.where(of_ids < 0.5, (-of_ids).log1p(), total)
    upstream = upstream.where(total != -torch.inf, 0)
    shares = (others - total).exp().nan_to_num(0)
    grad = upstream * torch.where(named, -log_p.exp(), shares * of_ids)
    mean = (shares * log_p.where(shares > 0, 0)).sum(-1, keepdim=True)
    return value, grad, Exact(upstream * (mean + entropy), upstream.abs() * (entropy - mean))


def exact(
    input, target, upstreams, *, dim=-1, temperature=1.0, ignore_index=-100, logit_scale=1.0,
    softcap=None, append_rest=False, support=None, **_,
):  # fmt: skip
    """Returns the log-probabilities, logsumexp and entropy, and the gradients of the logits and of
    each row's temperature. `upstreams` are for the first one or three results."""
    x, has_ids = input.detach().double().movedim(dim, -1), target.dim() == input.dim()
    if append_rest and not has_ids:
        target, has_ids = target.unsqueeze(dim), True

    def ids_last(tensor):
        return tensor.movedim(dim, -1) if has_ids else tensor[..., None]

    ids = ids_last(target.long())
    counted = ids != ignore_index
    kept, ids = counted.any(-1, keepdim=True), ids.where(counted, 0)
    temperature = torch.as_tensor(temperature, dtype=torch.float64).detach()[..., None]
    z, slope = x * logit_scale, logit_scale / temperature
    if softcap is not None:
        z, slope = softcap * (z / softcap).tanh(), slope / (z / softcap).cosh() ** 2
    z = within_support(z.movedim(-1, dim), target, support, dim, ignore_index).movedim(dim, -1)
    slope = torch.where(z == -torch.inf, 1, slope) if support is not None else slope
    top = z.amax(-1, keepdim=True)
    log_p, _, logsumexp, entropy = softmax_of((z - top) / temperature, 1.0, None)
    logsumexp = Exact(
        logsumexp.value + top / temperature, logsumexp.terms + top.abs() / temperature
    )
    p, chosen = log_p.exp(), log_p.gather(-1, ids).where(counted, 0)

    of_ids = ids_last(upstreams[0].double())[..., : ids.shape[-1]].where(counted, 0)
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
    if append_rest:
        named = named_by(x.shape[-1], ids_last(target), ignore_index=ignore_index)
        of_rest = ids_last(upstreams[0].double())[..., -1:]
        rest, its_grad, its_slope = _rest(log_p, named, entropy, of_rest)
        chosen = torch.cat([chosen, rest], -1).where(kept, 0)
        grad, terms = grad + its_grad, terms + its_grad.abs()
        slopes, sizes = slopes + its_slope.value, sizes + its_slope.terms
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
    logits = within_support(input, target, options.get("support"), dim)
    assert torch.equal(plain(stats.argmax), logits.argmax(dim).where(kept, -1))
    with torch.no_grad():
        assert_matches(plain(function(input, target, **options)), expected[0], input.dtype)


def in_torch(
    logits,
    target,
    *,
    temperature=1.0,
    logit_scale=1.0,
    softcap=None,
    append_rest=False,
    support=None,
    **_,
):
    """Returns the log-probabilities, logsumexp and entropy, as a user would write them."""
    z = logits.to(torch.promote_types(logits.dtype, torch.float32)) * logit_scale
    z = z if softcap is None else softcap * torch.tanh(z / softcap)
    z = z / (temperature[..., None] if isinstance(temperature, torch.Tensor) else temperature)
    ids = target if target.dim() == z.dim() else target[..., None]
    z = within_support(z, target, support)
    every, kept = z.log_softmax(-1), (ids != -100).any(-1)
    chosen = every.gather(-1, ids.clamp(min=0)).where(ids != -100, 0).view(target.shape)
    if append_rest:
        rest = every.masked_fill(named_by(z.shape[-1], ids), -torch.inf).logsumexp(-1, True)
        chosen = torch.cat([chosen.view(ids.shape), rest * kept[..., None]], -1)
    entropy = -(every.exp() * every.masked_fill(every == -torch.inf, 0)).sum(-1)
    return chosen, z.logsumexp(-1) * kept, entropy * kept


def exact_top(logits, k, *, dim=-1, num_classes=None, append_rest=False, **options):
    """Returns the values as an `Exact`, and the indices."""
    logits = logits.detach().double().movedim(dim, -1)[..., :num_classes]
    indices = logits.sort(descending=True, stable=True).indices[..., :k]
    upstream = logits.new_zeros(*indices.shape[:-1], k + append_rest)
    options = {name: options[name] for name in options.keys() & TRANSFORM}
    values = exact(logits, indices, [upstream], append_rest=append_rest, **options)[0]
    return Exact(*(part.movedim(-1, dim) for part in values)), indices.movedim(-1, dim)
