"""`append_rest` and `support`, on logits and on a layer, against float64."""

import math

import pytest
import torch
from linear_oracle import cut_into, layer, least_limit, workspace
from log_probs_oracle import check, exact, ids_for
from oracle import FLOATS, Subclass, X, assert_matches, peaked, plain
from test_linear_log_probs import check as check_layer
from test_linear_log_probs import problem, with_logits

import softmax_xent
from softmax_xent import _C, linear_log_probs, log_probs

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:memory_limit is")


@pytest.fixture(params=["rest", "support"])
def subset(request):
    """Gives the keyword for some logits."""
    if request.param == "rest":
        return lambda logits, dim=-1: {"append_rest": True}
    return lambda logits, dim=-1: {"support": ids_for(logits, 9, dim)}


def in_torch_operations(logits, target, **options):
    return log_probs(logits.as_subclass(Subclass), target, **options)


def through_a_layer(logits, target, **options):
    return linear_log_probs(
        logits, torch.eye(logits.shape[-1], dtype=logits.dtype), target, **options
    )


@pytest.fixture(params=[log_probs, through_a_layer, in_torch_operations])
def form(request, either_gemm):
    if either_gemm and request.param is not through_a_layer:
        pytest.skip("it takes no GEMM")
    return request.param


def with_gradient(function, logits, target, upstream=None, **options):
    leaf = logits.detach().requires_grad_()
    result = plain(function(leaf, torch.as_tensor(target), **options))
    upstream = torch.ones_like(result) if upstream is None else torch.as_tensor(upstream)
    return result.detach(), plain(torch.autograd.grad(result, leaf, upstream)[0]).float()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", [2, 19, 193, 4099])
def test_on_logits(device, subset, classes, dtype):
    logits = peaked((7, classes), dtype)
    for count in None, 1, 40:
        target, temperature = ids_for(logits, count), torch.rand(7) + 0.5
        check(logits, target, **subset(logits))
        check(logits, target, True, temperature=temperature, softcap=20.0, **subset(logits))


@pytest.mark.parametrize("function", [log_probs, in_torch_operations])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_any_axis_and_strides(planned_device, subset, function, dim):
    logits = peaked((14, 9, 402), torch.float64)
    for view in logits, logits[::2, 1:, 1::2], logits.permute(2, 0, 1):
        for count in None, 3:
            options = {"dim": dim, "logit_scale": 0.7, **subset(view, dim)}
            check(view, ids_for(view, count, dim).int(), True, function, **options)


@pytest.mark.usefixtures("cut", "either_gemm")
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_on_a_layer(planned_device, subset, dtype):
    input, weight, bias, target = problem((3, 14), 24, 45, dtype, 4)
    options = subset(input.detach() @ weight.detach().T)
    check_layer(input, weight, target, **options)
    check_layer(input, weight.detach(), target, temperature=0.7, softcap=8.0, **options)
    temperature = (torch.rand(3, 14) + 0.7).to(torch.promote_types(dtype, torch.float32))
    options |= {"linear_bias": bias, "temperature": temperature.requires_grad_()}
    check_layer(input, weight, target, return_stats=True, **options)
    check_layer(input, weight, target, return_stats=True, softcap=8.0, **options)


@pytest.mark.usefixtures("either_gemm")
@pytest.mark.parametrize("hidden", [24, 301])
def test_under_autocast(planned_device, subset, hidden):
    input, weight, bias, target = problem((40,), hidden, 300, torch.float32, 4)
    options = subset(input.detach() @ weight.detach().T) | {"linear_bias": bias, "autocast": BF16}
    check_layer(input, weight, target, **options)
    with cut_into(16, None):
        check_layer(input, weight.detach(), target, **options | {"linear_bias": bias.detach()})


def test_a_tiny_rest(form):
    logits = torch.tensor([[30.0, 0, 0], [200, 0, 0], [9984, 0, 0]], dtype=BF16)
    result, grad = with_gradient(form, logits, [[0]] * 3, [[0.0, 1]] * 3, append_rest=True)
    assert result[:, 1].tolist() == pytest.approx([-29.306853, -199.306853, -9983.306853], 1e-6)
    torch.testing.assert_close(grad, torch.tensor([[-1, 0.5, 0.5]] * 3), rtol=2**-7, atol=0)


def test_a_rest_that_has_nearly_everything(form):
    result, grad = with_gradient(
        form, torch.tensor([[-20.0, 0, 0]], dtype=BF16), [[0]], [[0.0, 1]], append_rest=True
    )
    tiny = math.exp(-20) / 2
    assert result[0, 1].item() == pytest.approx(-tiny, 1e-5, 0)
    if form is not in_torch_operations:
        assert grad[0].tolist() == pytest.approx([-tiny, tiny / 2, tiny / 2], 2**-7, 0)


@pytest.mark.usefixtures("cut")
@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
def test_no_rest(form, softcap, dtype):
    logits, ids = peaked((12, 9), dtype), torch.rand(12, 9).argsort()
    upstream = torch.randn(12, 10)
    result, grad = with_gradient(form, logits, ids, upstream, append_rest=True, softcap=softcap)
    assert result[:, -1].isneginf().all()
    expected = with_gradient(
        log_probs, logits.double(), ids, upstream[:, :-1].double(), softcap=softcap
    )
    torch.testing.assert_close((result[:, :-1].double(), grad), expected, rtol=0.01, atol=1e-4)


@pytest.mark.usefixtures("cut", "either_gemm")
def test_a_rest_of_masked_classes(planned_device):
    input, weight, bias, _ = layer((12,), 8, 20, BF16)
    bias.detach()[3:], ids = -math.inf, torch.arange(3).expand(12, 3)
    outcomes = []
    for rest in True, False:
        result, stats = linear_log_probs(
            input, weight, ids, linear_bias=bias, append_rest=rest, return_stats=True
        )
        assert result[:, 3:].isneginf().all()
        total = result[:, 0].sum() + stats.entropy.sum()
        outcomes.append([result[:, :3], *torch.autograd.grad(total, (input, weight, bias))])
    torch.testing.assert_close(*outcomes, rtol=0.02, atol=0.02)


@pytest.mark.usefixtures("either_gemm")
def test_a_float16_rest_that_lies_where_the_cap_is_flat(planned_device):
    logits = torch.tensor([[9.0, -60, -60]], dtype=torch.float16)
    call = [[0]], [[0.0, 1]]
    _, grad = with_gradient(through_a_layer, logits, *call, append_rest=True, softcap=5.0)
    expected = exact(
        logits, torch.tensor(call[0]), [torch.tensor(call[1])], append_rest=True, softcap=5.0
    )
    torch.testing.assert_close(grad, expected[3].value.float(), rtol=2e-3, atol=1e-7)


def test_a_known_support(form):
    support = torch.tensor([[0, 0, -100]])
    result, grad = with_gradient(form, torch.tensor(X[:1]), [2], support=support)
    assert result.item() == pytest.approx(-0.126928, abs=1e-6)
    assert grad[0].tolist() == pytest.approx([-0.119203, 0, 0.119203], abs=1e-6)


@pytest.mark.parametrize("width", [0, 3])
def test_an_empty_support(form, width):
    support = torch.full((2, width), -100)
    result, grad = with_gradient(form, torch.tensor(X), [2, -100], support=support, softcap=5.0)
    assert not result.any()
    assert not grad.any()


def test_a_confident_target_within_a_support(form):
    support = torch.tensor([[0, 1]])
    result, grad = with_gradient(form, torch.tensor([[18.0, 0, 20]]), [0], support=support)
    tiny = math.exp(-18)
    assert [result.item(), *grad[0].tolist()] == pytest.approx([-tiny, tiny, -tiny, 0], 1e-5, 0)


def test_a_confident_id_that_repeats(planned_device, subset):
    """Its upstream gradients cancel in its own entry, in whatever order a kernel adds them."""
    logits = torch.tensor([[25.0, 0, 1]]).repeat(64, 1)
    check(logits, torch.zeros(64, 40, dtype=torch.int64), **subset(logits))


def test_what_lies_outside_a_support_is_not_read(planned_device):
    input, weight, bias, _ = layer((6,), 8, 20, BF16)
    target, support = torch.tensor([0, -100, 2, 3, 4, 5]), torch.randint(10, (6, 4))
    weight.detach()[10:] = bias.detach()[10:] = input.detach()[1] = math.nan
    support[1] = 99  # its row has no target
    result = linear_log_probs(input, weight, target, support=support, linear_bias=bias, softcap=9.0)
    grads = torch.autograd.grad(result.sum(), (input, weight, bias))
    logits = (input @ weight.T + bias).detach()
    for function in log_probs, in_torch_operations:
        grads += with_gradient(function, logits, target, support=support, softcap=9.0)
    assert all(each.isfinite().all() for each in (result, *grads))
    assert not grads[1][10:].any()
    softmax_xent.check_labels()


def test_one_class_for_every_token(planned_device):
    tokens = 65_536 if planned_device == "cuda" else 4 * _C.SPARSE_CHUNK + 5
    input, weight, bias, _ = layer((tokens,), 16, 50, BF16)
    target, support = torch.full((tokens,), 7), torch.randint(50, (tokens, 3))
    check_layer(input, weight, target, linear_bias=bias, support=support)


@pytest.mark.usefixtures("either_gemm")
def test_an_ignore_index_that_is_the_number_of_classes(planned_device, subset):
    input, weight, _, target = problem((9,), 8, 20, BF16, 3)
    options = subset(input.detach() @ weight.detach().T)
    outcomes = []
    for ignored in -100, 20:
        own = {k: v.where(v >= 0, ignored) if k == "support" else v for k, v in options.items()}
        own |= {"target": target.where(target >= 0, ignored), "ignore_index": ignored}
        result = linear_log_probs(input, weight, **own) + log_probs(input @ weight.T, **own)
        outcomes.append([result, *torch.autograd.grad(result.sum(), (input, weight))])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("classes", [19, 1001, 50_257])
def test_a_rows_bits_depend_on_neither_the_batch_nor_its_padding(planned_device, classes, dtype):
    logits = peaked((9, classes), dtype)
    ids, padding = torch.randint(classes, (9, 40)), torch.full((50,), -100)
    with_rest, _ = log_probs(logits, ids, append_rest=True, return_stats=True)
    within, _ = log_probs(logits, ids[:, 0], support=ids, return_stats=True)
    for row, own in enumerate(ids):
        alone, padded = logits[row].clone().requires_grad_(), torch.cat([padding, own])
        assert torch.equal(log_probs(alone, padded, append_rest=True)[50:], with_rest[row])
        assert torch.equal(log_probs(alone, own[0], support=padded.flip(0)), within[row])


def test_so_they_do_on_our_own_gemm(own_gemm, subset):
    input, weight, bias, target = problem((7,), 16, 2 * _C.GEMM_GROUP_CLASSES + 5, BF16, 5)
    options = subset(input.detach() @ weight.detach().T) | {"linear_bias": bias}
    whole = linear_log_probs(input, weight, target, **options)
    with cut_into(3, _C.GEMM_GROUP_CLASSES), torch.no_grad():
        assert torch.equal(linear_log_probs(input, weight, target, **options), whole)
    if "support" in options:
        options["support"] = options["support"][4]
    alone, _ = linear_log_probs(input[4], weight, target[4], return_stats=True, **options)
    assert torch.equal(alone, whole[4])


@pytest.mark.usefixtures("cut", "either_gemm")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_second_backward_gives_the_same_bits(planned_device, subset, is_frozen):
    input, weight, _, target = problem((12,), 8, 20, BF16, 3)
    options = subset(input.detach() @ weight.detach().T) | {"softcap": 5.0}
    leaves = [input] if is_frozen else [input, weight]
    total = (
        linear_log_probs(input, weight.requires_grad_(not is_frozen), target, **options).exp().sum()
    )
    first, second = (torch.autograd.grad(total, leaves, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_first_and_second_derivatives(planned_device, subset):
    input, weight, bias, target = problem((4,), 3, 12, torch.float64, 3)
    temperature = torch.tensor(0.8, dtype=torch.float64, requires_grad=True)
    options = subset(input.detach() @ weight.detach().T) | {"softcap": 5.0, "return_stats": True}

    def function(input, weight, bias, temperature):
        own = options | {"temperature": temperature}
        fused = linear_log_probs(input, weight, target, linear_bias=bias, **own)
        pairs = fused, log_probs(input @ weight.T + bias, target, **own)
        return tuple(t for result, stats in pairs for t in (result, stats.logsumexp, stats.entropy))

    assert torch.autograd.gradcheck(function, (input, weight, bias, temperature))
    assert torch.autograd.gradgradcheck(function, (input, weight, bias, temperature))
    frozen = input.detach(), weight.detach(), bias.detach()
    assert torch.autograd.gradcheck(lambda alone: function(*frozen, alone), temperature)


def test_backward_may_overwrite_the_logits(planned_device, subset):
    leaf = peaked((5, 300)).requires_grad_()
    logits, target, options = leaf * 1, ids_for(leaf, 3), subset(leaf)
    result = log_probs(logits, target, inplace_backward=True, **options)
    upstream = torch.randn_like(result)
    result.backward(upstream)
    assert torch.equal(logits.detach(), leaf.grad)
    assert_matches(leaf.grad, exact(leaf, target, [upstream], **options)[3], torch.float32)


@pytest.mark.usefixtures("either_gemm")
@pytest.mark.parametrize("is_frozen", [False, True])
def test_memory_limit(planned_device, subset, is_frozen):
    rows = 2048 if planned_device == "cuda" else 48
    input, weight, _, target = problem((rows,), 16, 13_000, BF16, 40)
    options = subset(input.detach() @ weight.detach().T) | {"function": linear_log_probs}
    weight.requires_grad_(not is_frozen)
    least = least_limit(input, weight, target, **options)
    for limit in least + rows * 2000 * ("append_rest" in options), least + rows * 15_000:
        assert workspace(input, weight, target, memory_limit=limit, **options) <= limit


def test_a_support_holds_no_rows_of_the_weight(planned_device):
    input, weight, _, labels = layer((256,), 512, 1000, BF16)
    options = {"function": linear_log_probs, "support": torch.randint(1000, (256, 64))}
    assert workspace(input, weight, labels, **options) < 256 * 64 * 512 * 2 / 8


@pytest.mark.parametrize("bad", [20, -1, 2**40])
def test_an_id_out_of_range(form, subset, bad):
    logits, target = peaked((4, 20), BF16), torch.randint(20, (4, 3))
    options = subset(logits)
    options.get("support", target)[2, -1] = bad
    with pytest.raises(IndexError, match=str(bad)):  # noqa: PT012, since a GPU raises later
        result = form(logits, target, **options)
        assert result.isnan().all(1).tolist() == [False, False, True, False]
        softmax_xent.check_labels()


@pytest.mark.parametrize(("rows", "ids"), [((0,), (3,)), ((2,), (0,)), ((), (3,)), ((), ())])
def test_no_rows_no_ids_and_a_lone_row(form, rows, ids):
    logits, target = peaked((*rows, 5), BF16), torch.ones((*rows, *ids), dtype=torch.int64)
    for options in {"append_rest": True}, {"support": torch.zeros(*rows, 2, dtype=torch.int64)}:
        result, grad = with_gradient(form, logits, target, **options)
        expected = exact(logits, target, [torch.ones_like(result)], **options)
        torch.testing.assert_close(result, expected[0].value.float())
        torch.testing.assert_close(grad, expected[3].value.float(), rtol=0.02, atol=1e-3)


def test_fp8_backward_says_that_a_support_passes_it_by():
    logits, weight = with_logits(torch.tensor(X))
    with pytest.warns(UserWarning, match="a support takes no GEMM"):
        linear_log_probs(
            logits,
            weight,
            torch.tensor([0, 1]),
            support=torch.tensor([[2], [2]]),
            fp8_backward=True,
        )


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        (
            {"support": torch.zeros(2, 1).long(), "append_rest": True},
            ValueError,
            "append_rest cannot",
        ),
        ({"support": torch.zeros(2).long()}, ValueError, r"support has shape \[2\].* \[2, K\]"),
        ({"support": torch.zeros(3, 2).long()}, ValueError, "support has shape"),
        ({"support": torch.zeros(2, 3).bool()}, TypeError, "support holds class ids"),
        ({"support": [[0], [1]]}, TypeError, "support must be a Tensor"),
        ({"support": torch.zeros(2, 1, device="meta").long()}, RuntimeError, "support is on meta"),
        ({"append_rest": None}, TypeError, "append_rest must be a bool"),
    ],
)
def test_bad_arguments(options, kind, message):
    for function in log_probs, through_a_layer:
        with pytest.raises(kind, match=message):
            function(torch.tensor(X), torch.tensor([0, 1]), **options)


def test_inductor_gets_the_strides_that_it_was_promised(on, subset):
    input, weight, _, target = (on(t.detach()) for t in problem((3, 4), 8, 20, torch.float32, 2))
    options = {k: on(v) if k == "support" else v for k, v in subset(torch.randn(3, 4, 20)).items()}
    leaves = [t.requires_grad_() for t in (input, weight, on(torch.rand(4, 3) + 0.5).T)]

    def function(input, weight, temperature):
        own = options | {"temperature": temperature, "return_stats": True}
        logits = (weight @ input.mT).mT
        pairs = linear_log_probs(input, weight, target, **own), log_probs(logits, target, **own)
        top = softmax_xent.top_log_probs(logits, 2, dim=1).values
        return sum(result.exp().sum() + stats.entropy.sum() for result, stats in pairs) + top.sum()

    totals = [each(*leaves) for each in (torch.compile(function, fullgraph=True), function)]
    torch.testing.assert_close(*([total, *torch.autograd.grad(total, leaves)] for total in totals))
