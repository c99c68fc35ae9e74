"""compat.softmax_output."""

import math
from functools import partial

import pytest
import torch
from compiling import compiled, compiled_once, exported
from oracle import FLOATS, Exact, G, Subclass, X, assert_matches, assert_near, peaked, plain

from softmax_xent import check_labels
from softmax_xent.compat import softmax_output

# The options, the axes of data (6, 5, 4) that hold the classes, and the labels' shape.
MODES = {
    "flattened": ({}, (1, 2), (6,)),
    "multi_output": ({"multi_output": True}, (1,), (6, 4)),
    "preserve_shape": ({"preserve_shape": True}, (2,), (6, 5)),
}


def step(data, label, upstream=None, function=softmax_output, **options):
    leaf = data.detach().requires_grad_()
    result = function(leaf, label, **options)
    upstream = torch.full_like(result, math.nan) if upstream is None else upstream
    return result.detach(), torch.autograd.grad(result, leaf, upstream)[0]


def exact_probabilities(data, axes):
    return (data.double() - data.double().logsumexp(axes, keepdim=True)).exp()


@pytest.mark.parametrize("normalization", ["null", "batch", "valid"])
@pytest.mark.parametrize("mode", MODES)
def test_the_gradient_is_p_less_the_label(device, mode, normalization):
    options, axes, rows = MODES[mode]
    classes = 120 // math.prod(rows)
    variants = [(False, 0.0, False), (True, 0.0, True), (True, 0.2, False), (False, 0.9, True)]
    for dtype, (use_ignore, alpha, out_grad) in zip(FLOATS, variants, strict=True):
        data, label = peaked((6, 5, 4), dtype), torch.randint(classes, rows)
        label[0] = 2
        upstream = torch.randn_like(data) if out_grad else None
        shares = torch.full((*rows, classes), alpha / (classes - 1), dtype=torch.float64)
        shares.scatter_(-1, label[..., None], 1 - alpha)
        kept = ((label != 2) | (not use_ignore))[..., None].expand_as(shares)
        shares, kept = (t.movedim(-1, axes[0]).reshape(data.shape) for t in (shares, kept))
        norm = {
            "null": 4 if mode == "multi_output" else 1,
            "batch": label.numel(),
            "valid": (label != 2).sum().item(),
        }[normalization]
        p = exact_probabilities(data, axes)
        factor = kept * (upstream.double() if out_grad else 1.0) * 3 / torch.tensor(norm).double()
        for subclass in (torch.Tensor, Subclass):
            result, grad = step(
                data.as_subclass(subclass), label + 0.75, upstream,
                grad_scale=3, ignore_label=2.0, use_ignore=use_ignore, normalization=normalization,
                out_grad=out_grad, smooth_alpha=alpha, **options,
            )  # fmt: skip
            assert result.dtype == grad.dtype == dtype
            assert_matches(plain(result), Exact(p, p), dtype)
            assert_matches(
                plain(grad), Exact((p - shares) * factor, (p + shares) * factor.abs()), dtype
            )


@pytest.mark.parametrize("mode", MODES)
def test_probability_labels_skip_ignoring_normalisation_and_smoothing(planned_device, mode):
    options, axes, _ = MODES[mode]
    skipped = {"use_ignore": True, "ignore_label": 0, "normalization": "valid", "smooth_alpha": 0.5}
    for dtype in FLOATS:
        data, label = peaked((6, 5, 4), dtype), torch.rand(6, 5, 4).round(decimals=1)
        p = exact_probabilities(data, axes)
        _, grad = step(data, label, grad_scale=0.3, **options, **skipped)
        assert_matches(grad, Exact(0.3 * (p - label), p + label), dtype)


def test_gradcheck_as_the_gradient_of_a_loss(planned_device):
    """The layer's gradient is not its own, but that of −Σ log p[label]."""

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, data):
            ctx.save_for_backward(data)
            return -softmax_output(data, label)[torch.arange(3), label].log().sum()

        @staticmethod
        def backward(ctx, upstream):
            with torch.enable_grad():
                return upstream * gradient(*ctx.saved_tensors)

    def gradient(data):
        return torch.autograd.grad(softmax_output(data, label).sum(), data, create_graph=True)[0]

    data, label = peaked((3, 4), torch.float64).requires_grad_(), torch.tensor([0, 3, 1])
    assert torch.autograd.gradcheck(Loss.apply, data)
    assert torch.autograd.gradcheck(gradient, data)
    torch.testing.assert_close(gradient(data), step(data, label)[1])


def test_a_confident_row_keeps_its_gradient(planned_device):
    _, grad = step(torch.tensor([[20.0, 0, 0]]), torch.tensor([0.0]))
    assert_near(grad * 1e9, [[-4.1223, 2.0612, 2.0612]], 1e-4)


def test_no_valid_label_gives_no_gradient(planned_device):
    _, grad = step(torch.tensor(X), -torch.ones(2), use_ignore=True, normalization="valid")
    assert not grad.any()


def test_label_shapes_that_mxnet_infers(planned_device):
    data, label = peaked((2, 3, 4, 5)), torch.randint(3, (2, 4, 5))
    grads = [
        step(data, own, multi_output=True)[1] for own in (label, label[:, None], label.flatten(1))
    ]
    assert all(grad.equal(grads[0]) for grad in grads)
    with pytest.raises(ValueError, match=r"needs class indices of shape \[2, 4, 5\]"):
        softmax_output(data, label.mT, multi_output=True)


@pytest.mark.parametrize("label", [3.0, -1.0, math.nan])
def test_a_bad_label_is_reported(planned_device, label):
    tensors = torch.tensor(X), torch.tensor([2, label])
    with pytest.raises(IndexError, match="Target"):
        softmax_output(*tensors), check_labels()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"data": X}, TypeError, "data must be a Tensor"),
        ({"data": torch.ones(2), "multi_output": True}, ValueError, "lacks the class axis"),
        ({"label": torch.ones(2).bool()}, TypeError, "label must hold floats or integers"),
        ({"label": torch.ones(3)}, ValueError, r"label has shape \[3\]"),
        ({"normalization": "mean"}, ValueError, "normalization must be one of"),
        ({"smooth_alpha": 1.5}, ValueError, "smooth_alpha must be between"),
        ({"ignore_label": math.nan}, ValueError, "ignore_label must fit"),
        ({"grad_scale": "1"}, TypeError, "grad_scale must be a number"),
        ({"use_ignore": "no"}, TypeError, "use_ignore must be a bool"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        softmax_output(**{"data": torch.tensor(X), "label": torch.ones(2)} | change)


def test_per_sample_gradients(planned_device):
    def total(row, label):
        return softmax_output(row[None], label[None]).sum()

    assert_near(torch.func.vmap(torch.func.grad(total))(torch.tensor(X), torch.tensor([2.0, 1])), G)


LAYER = partial(softmax_output, use_ignore=True, normalization="valid", smooth_alpha=0.1)


@pytest.mark.parametrize("way", ["aot_eager", "inductor", "exported"])
def test_traced_calls_keep_the_layers_gradient(on, way):
    for label in (on([2.0, -1]), on(torch.rand(2, 3))):
        function = exported(LAYER, on(X), label) if way == "exported" else compiled(LAYER, way)
        torch.testing.assert_close(*(step(on(X), label, function=f) for f in (function, LAYER)))


def test_compiled_once_for_all_shapes(on):
    layer = partial(softmax_output, multi_output=True, normalization="batch")
    function = compiled_once(layer)
    for shape in [(4, 9, 3), (7, 30, 5)]:
        tensors = on(peaked(shape)), on(torch.randint(9, shape[::2]))
        torch.testing.assert_close(*(step(*tensors, function=f) for f in (function, layer)))
