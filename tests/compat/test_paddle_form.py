"""compat.softmax_with_cross_entropy."""

import itertools
import math
from functools import partial

import pytest
import torch
from compiling import assert_same_when_compiled, compiled_once, exported
from oracle import (
    FLOATS,
    Exact,
    Subclass,
    X,
    assert_matches,
    assert_near,
    exact,
    labels_for,
    peaked,
    plain,
    probabilities_for,
    softmax_of,
)

from softmax_xent import _C, check_labels
from softmax_xent._cross_entropy import kernels
from softmax_xent.compat import softmax_with_cross_entropy as paddle_form


def label_for(logits, axis, soft):
    return probabilities_for(logits, axis) if soft else labels_for(logits, axis).unsqueeze(axis)


@pytest.mark.parametrize("soft", [False, True], ids=["indices", "soft"])
@pytest.mark.parametrize("shape", [(131, 19), (9, 4099), (3, 19, 7, 23)], ids=str)
def test_values(device, shape, soft):
    for dtype, return_softmax in itertools.product(FLOATS, [False, True]):
        logits = peaked(shape, dtype).requires_grad_()
        label = label_for(logits.detach(), 1, soft)
        loss = paddle_form(logits, label, soft, return_softmax=return_softmax, axis=1)
        if return_softmax:
            loss, softmax = loss
            p = softmax_of(logits.detach().double().movedim(1, -1), 1.0, None).log_p.exp()
            assert_matches(softmax.movedim(1, -1), Exact(p, p), dtype)
        assert (loss.shape, loss.dtype) == ((shape[0], 1, *shape[2:]), dtype)
        loss, target = loss.squeeze(1), label if soft else label.squeeze(1)
        upstream = torch.rand_like(loss)
        expected = exact(logits, target, reduction="none", upstream=upstream)
        assert_matches(loss, expected[0], dtype)
        assert_matches(torch.autograd.grad(loss, logits, upstream)[0], expected[1], dtype)


@pytest.mark.parametrize("ignored", [-100, 0, 1, 255])
def test_an_ignored_row_still_has_its_softmax(device, ignored):
    logits = torch.tensor([*X, [0, -math.inf, 0], [math.nan] * 3], requires_grad=True)
    label = torch.tensor([[2], [ignored], [ignored], [ignored]], dtype=torch.int32)
    loss, softmax = paddle_form(logits, label, ignore_index=ignored, return_softmax=True)
    assert_near(loss, [[0.407606], [0], [0], [0]])
    assert_near(softmax, logits.softmax(1))
    assert not torch.autograd.grad(loss.sum(), logits)[0][1:].any()


def test_the_softmax_comes_from_the_same_pass(planned_device, monkeypatch):
    def run_and_note(*arguments, run=_C.loss_on_logits, **keywords):
        inputs.append(keywords["input"])
        run(*arguments, **keywords)

    monkeypatch.setattr(_C, "loss_on_logits", run_and_note)
    monkeypatch.setattr(kernels, "prepare", kernels.prepare.__wrapped__)  # it caches the function
    logits, inputs = peaked((4, 4096)), []
    paddle_form(logits, label_for(logits, 1, False), return_softmax=True)
    assert [input is logits for input in inputs] == [True]


def test_log_probabilities_have_no_floor(planned_device):
    for return_softmax in (False, True):
        result = paddle_form(
            torch.tensor([0.0, 200]), torch.tensor([0]), return_softmax=return_softmax
        )
        assert (result[0] if return_softmax else result).tolist() == [200]


@pytest.mark.parametrize("use_softmax", [False, True])
@pytest.mark.parametrize("soft", [False, True], ids=["indices", "soft"])
def test_gradcheck_through_both_results(planned_device, soft, use_softmax):
    logits = (torch.rand(3, 4, 2, dtype=torch.float64) + 0.5).requires_grad_()
    tensors = logits, label_for(logits.detach(), 1, soft).requires_grad_(soft)
    both = partial(
        paddle_form, soft_label=soft, return_softmax=True, axis=-2, use_softmax=use_softmax
    )
    for function in both, lambda *tensors: torch.mul(*both(*tensors)):
        assert torch.autograd.gradcheck(
            function, tensors, check_forward_ad=True, check_batched_grad=True
        )
        assert torch.autograd.gradgradcheck(function, tensors)
    by_reference = both(logits.as_subclass(Subclass), tensors[1])
    torch.testing.assert_close([plain(result) for result in by_reference], both(*tensors))


@pytest.mark.parametrize("shape", [(0, 3), (4, 1), (2,) * 9], ids=str)
def test_odd_shapes(planned_device, shape):
    logits, label = peaked(shape), torch.zeros(shape[:-1], dtype=torch.uint8)
    loss, softmax = paddle_form(logits, label, return_softmax=True)
    torch.testing.assert_close(
        (loss, softmax), (-logits.log_softmax(-1)[..., :1], logits.softmax(-1))
    )


@pytest.mark.parametrize("return_softmax", [False, True])
def test_a_bad_label_is_reported(planned_device, return_softmax):
    tensors = torch.tensor(X), torch.tensor([[2], [3]])
    with pytest.raises(IndexError, match="Target 3"):
        paddle_form(*tensors, return_softmax=return_softmax), check_labels()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": X}, TypeError, "logits must be a Tensor"),
        ({"logits": torch.ones(2, 3).long()}, NotImplementedError, "logits must be float16"),
        ({"label": torch.ones(2, 1)}, TypeError, "soft_label=False, label must hold class"),
        ({"soft_label": True}, TypeError, "soft_label=True, label must hold probabilities"),
        ({"label": torch.ones(2, 3).long()}, ValueError, r"must have shape \[2, 1\]"),
        ({"label": torch.ones(2), "soft_label": True}, ValueError, r"must have shape \[2, 3\]"),
        ({"axis": 2}, IndexError, "axis must be in"),
        ({"return_softmax": "yes"}, TypeError, "return_softmax must be a bool"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        paddle_form(**{"logits": torch.tensor(X), "label": torch.tensor([[2], [1]])} | change)


def every_way(logits, label):
    loss, softmax = paddle_form(logits, label, return_softmax=True)
    soft, _ = paddle_form(logits.T, softmax.T.square(), True, return_softmax=True, axis=0)
    return (
        (loss * softmax.square()).sum()
        + soft.sum()
        + paddle_form(softmax, label, use_softmax=False).sum()
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(on, backend):
    function = partial(every_way, label=on([[2], [-100]]))
    assert_same_when_compiled(function, [on(X).requires_grad_()], backend)


def test_compiled_once_for_all_shapes(on):
    function = compiled_once(every_way)
    for logits in (peaked((4, 9)), peaked((7, 300))):
        tensors = on(logits).requires_grad_(), on(label_for(logits, 1, False))
        torch.testing.assert_close(
            *(torch.autograd.grad(f(*tensors), tensors[0]) for f in (function, every_way))
        )


def test_an_exported_program_keeps_its_gradient(on):
    logits, label = on(X).double(), on([[2], [-100]])
    assert torch.autograd.gradcheck(
        exported(every_way, logits, label), (logits.requires_grad_(), label)
    )


@pytest.mark.parametrize("use_softmax", [True, False])
@pytest.mark.parametrize("soft", [False, True], ids=["indices", "soft"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_against_paddle(axis, soft, use_softmax):
    paddle = pytest.importorskip("paddle")
    logits = torch.randn(4, 7, 5, dtype=torch.float64)
    logits = (logits if use_softmax else logits.softmax(axis)).requires_grad_()
    # Paddle's gradient is p − label, which is the derivative only where a label sums to 1.
    label = torch.rand_like(logits).softmax(axis) if soft else label_for(logits, axis % 3, False)
    label = label.masked_fill(label == -100, 2)
    loss, softmax = paddle_form(logits, label, soft, 2, True, True, axis, use_softmax)
    upstream = torch.rand_like(loss)
    ours = loss, softmax, *torch.autograd.grad(loss, logits, upstream)

    own_logits, own_label, own_upstream = (
        paddle.to_tensor(tensor.detach().numpy(), place="cpu")
        for tensor in (logits, label, upstream)
    )
    own_logits.stop_gradient = False
    if use_softmax:
        theirs = paddle.nn.functional.softmax_with_cross_entropy(
            own_logits, own_label, soft, 2, True, True, axis
        )
    else:  # only the operator itself has this argument
        theirs = paddle._C_ops.cross_entropy_with_softmax(
            own_logits, own_label, soft, False, True, 2, axis
        )[::-1]
    theirs = *theirs, *paddle.grad(theirs[0], own_logits, own_upstream)
    torch.testing.assert_close(ours, [torch.from_numpy(tensor.numpy()) for tensor in theirs])
