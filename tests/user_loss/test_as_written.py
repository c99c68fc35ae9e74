"""A user's loss gives what the undecorated function gives, in the tensors' own dtypes."""

import contextlib
import types
from functools import partial

import pytest
import torch
from compiling import compiled, exported
from torch.testing import assert_close
from user_losses import by_autograd

from softmax_xent import pointwise_loss

pytestmark = pytest.mark.filterwarnings("error:softmax_xent")
BF16 = torch.bfloat16


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, returns):
        return {"itself": lambda: x, "view": lambda: x.view_as(x), "product": lambda: x * 1}[
            returns
        ]()

    @staticmethod
    def backward(ctx, upstream):
        return -upstream, None


def focal(x, t):
    with torch.no_grad():
        weight = (1 - x.sigmoid()) ** 2
        weight *= 0.25
        with torch.enable_grad():
            square = x * x
    return weight * (x - t) ** 2 + square


def edits_under_no_grad(x, t):
    doubled = 2 * x
    with torch.no_grad():
        doubled *= t
    return doubled


def edits_an_alias(x, t):
    doubled = 2 * x
    alias = doubled.detach()
    alias += t
    return doubled


def edits_what_it_detached(x, t):
    weight = (1 - x).detach()
    weight *= t
    return weight * x


def sentinels(dtype, sentinel=-999):
    return torch.tensor([sentinel, 1, sentinel, 0.5], dtype=dtype)


IDS = torch.tensor([2**24, 2**24 + 1, 2**60 + 1, 3]), torch.tensor([2**24 + 1] * 2 + [2**60, 3])
BYTES = torch.tensor([0, 1, 2, 255], dtype=torch.uint8)
BOOLS = torch.tensor([False, True, True, False]), torch.tensor([False, False, True, True])
FLOATS = torch.tensor([0.5, 2, -1, 3])

# Each row has a function, its tensors after the first, and its keywords.
IN_THE_KERNEL = {
    "no_grad": (focal, [FLOATS], {}),
    "no_grad_as_a_decorator": (lambda x: torch.no_grad()(lambda y: y.exp())(x) * x, [], {}),
    "edit_of_a_detached": (edits_what_it_detached, [FLOATS], {}),
    "sentinel": (lambda x, t: torch.where(t != -999, x * t, 0), [sentinels(BF16)], {}),
    "half_sentinel": (lambda x, t: x * (t == -9999), [sentinels(torch.float16, -9999)], {}),
    "sentinel_by_keyword": (lambda x, t, *, k: x * (t != k), [sentinels(BF16)], {"k": -999}),
    "sentinel_by_order": (lambda x, t: x * (t.abs() > 999), [sentinels(BF16)], {}),
    "computed_sentinel": (lambda x, t: x * (t + 1 == -998), [sentinels(BF16)], {}),
    "scalar_sentinel": (
        lambda x, t, s: x * (t == s),
        [sentinels(BF16), torch.tensor(-999.0)],
        {},
    ),
    "float32_beside_float64": (
        lambda x, t, u: x * (t == 0.1) * u,
        [sentinels(torch.float32, 0.1), FLOATS.double()],
        {},
    ),
    "small_id": (lambda x, t, *, k: x * (t != k) * (t != -100), IDS[:1], {"k": 3}),
    "signs": (lambda x, t: x * (2 * t - 1), [BYTES.long()], {}),
    "bytes": (lambda x, t: x * (t != 255) + t / 255, [BYTES], {}),
    "sum_of_bools": (lambda x, a, b: x * (a + b) + x * (a * b) + (a + b + 1), BOOLS, {}),
    "sum_of_conditions": (lambda x: x * ((x > 0) + (x > 1)), [], {}),
    "is_tensor": (lambda x, t: x * t if torch.is_tensor(t) else x, [FLOATS], {}),
    "type_of_a_tensor": (lambda x: 2 * x if type(x) is torch.Tensor else x, [], {}),
    "isinstance": (lambda x, *, k: x * k if isinstance(k, float) else x, [], {"k": 2.5}),
    "true": (lambda x, *, flag, k: x * k if flag is True else x, [], {"flag": True, "k": 3}),
    "false": (lambda x, *, flag, k: x * k if flag else -x / k, [], {"flag": False, "k": 3}),
}
IN_TORCH = {
    **{
        f"function_of_{returns}": (lambda x, r=returns: Reversed.apply(x, r).exp(), [], {})
        for returns in ("itself", "view", "product")
    },
    "edit_under_no_grad": (edits_under_no_grad, [FLOATS], {}),
    "edit_of_an_alias": (edits_an_alias, [FLOATS], {}),
    "bits": (lambda x, t: x * (t & 2), [BYTES.long()], {}),
    "inverted_bits": (lambda x, t: x * ~t, [BYTES.int()], {}),
    "ids": (lambda x, a, b: x * (a == b), IDS, {}),
    "difference_of_ids": (lambda x, a, b: x * (a - b), IDS, {}),
    "large_id": (lambda x, t: x * (t == 2**24), IDS[:1], {}),
    "large_keyword": (lambda x, t, *, k: x * (t == k), IDS[:1], {"k": 2**60}),
    "wrapping_bytes": (lambda x, t: x * (t - 1), [BYTES], {}),
    "number_by_type": (lambda x, *, k: x * (k if type(k) is float else 1), [], {"k": 2.5}),
    "type_of_a_keyword": (lambda x, *, k: x * k if type(k) is float else x, [], {"k": 2.5}),
}


def without_defaults(function):
    """A default is no parameter that a loss may have."""
    return (lambda x: function(x)) if function.__defaults__ else function


@pytest.mark.parametrize("name", IN_THE_KERNEL | IN_TORCH)
@pytest.mark.parametrize("way", ["eager", "compiled", "exported"])
def test_values_and_gradients(on, name, way):
    function, others, keywords = (IN_THE_KERNEL | IN_TORCH)[name]
    if way == "exported" and name.startswith("function_of"):
        pytest.skip("torch.export drops the backward of any autograd.Function")
    tensors = [on([0.3, 1.5, -2, 4]), *map(on, others)]
    loss = pointwise_loss(without_defaults(function))

    def run(*tensors):
        return loss(*tensors, reduction="none", loss_dtype=torch.float64, **keywords)

    warns = pytest.warns(UserWarning, match="as it is written, in torch operations")
    with warns if name in IN_TORCH else contextlib.nullcontext():
        if way != "eager":
            run = compiled(run) if way == "compiled" else exported(run, *tensors)
        actual = by_autograd(run, tensors)
    expected = by_autograd(function, tensors, **keywords)
    assert_close(actual, expected, check_dtype=False, rtol=1e-5, atol=1e-6)


def test_inductor_keeps_the_rounding_of_a_sentinel(on):
    loss = pointwise_loss(lambda x, t, *, k: x * (t != k) * (t + 1 != -998))
    function = compiled(lambda x, t, k: loss(x, t, k=k, reduction="sum"), "inductor", dynamic=True)
    assert function(on([1.0] * 4), on(sentinels(BF16)), -999.0) == 2


def test_a_loss_in_torch_takes_the_calls_keywords_and_warns_once(on):
    loss = pointwise_loss(lambda x, t: x * (t & 2))
    tensors, weight = (on([[1.0], [2]]), on([1, 2, 3])), on([1.0, 1, 10])
    with pytest.warns(UserWarning, match="It uses bitwise_and on integers"):
        assert loss(*tensors) == 2
    assert loss(*tensors, weight=weight, normalizer=2) == 33


def test_a_branch_on_the_grad_mode(on):
    loss = pointwise_loss(lambda x: 2 * x if torch.is_grad_enabled() else x)
    assert loss(on([1.0])) == 2
    with torch.no_grad(), pytest.warns(UserWarning, match="on the grad mode"):
        assert loss(on([1.0])) == 1


@pytest.mark.parametrize("way", ["eager", "compiled", "dynamic"])
def test_what_it_reads_from_outside_may_change(on, way):
    state = types.SimpleNamespace(gain=2.0, power=2, is_odd=False)

    def function(x, *, k):
        return (-x if state.is_odd else x) ** state.power * (state.gain * k)

    loss, x = pointwise_loss(function), on([3.0])
    run = partial(loss, k=0.5)
    run = (
        run
        if way == "eager"
        else compiled(lambda x: loss(x, k=0.5), dynamic=way == "dynamic" or None)
    )
    for changes in {}, {"gain": 3.0}, {"gain": 4.0}, {"power": 3}, {"is_odd": True}, {"power": 5}:
        vars(state).update(changes)
        assert run(x).item() == pytest.approx(function(x, k=0.5).item())


def test_a_number_that_keeps_changing_makes_one_more_graph():
    gains = [0.0]
    loss, sources = pointwise_loss(lambda x: x * gains[0]), set()
    for gains[0] in 1.0, 2.0, 3.0, 4.0, 1.0:
        assert loss(torch.ones(3)) == gains[0]
        sources.add(loss.source())
    assert len(sources) == 2


def test_more_changing_numbers_than_there_are_keywords():
    gains = [0.0]
    loss = pointwise_loss(lambda x: sum(x * (gains[0] + n) for n in range(12)))
    for gains[0] in 1.0, 2.0, 3.0:
        assert loss(torch.ones(3)) == 12 * gains[0] + 66


def test_a_number_that_compiled_code_has_just_changed_is_refused():
    class State:
        gain = 1.0

    state = State()
    loss = pointwise_loss(lambda x: x * state.gain)

    def step(x):
        state.gain += 1
        return loss(x)

    torch.compiler.reset()
    with pytest.raises(Exception, match="pass that number as a keyword"):
        compiled(step)(torch.ones(3))
